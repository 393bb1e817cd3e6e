// The CPU's 8-bit rows and their products. One instruction multiplies bytes and adds them in pairs,
// and rows are scaled so that the pairs of 64 columns can be summed in int16 without overflow. That
// takes a quarter of the instructions of a float32 product.
//
// A word holds four columns of one row. Its low and its high half have separate int16 sums, and
// the columns of a chunk that share such a sum form a group.
#pragma once

#include "cpu/tile.h"
#include "cpu/vector_math.h"

namespace hk::HK_BACKEND {

constexpr int chunk_width = 64, chunk_words = chunk_width / 4;
constexpr int block_items = 16;   // the items whose words are interleaved in one cache line
constexpr int item_offset = 128;  // added to an item's bytes, since one operand must be unsigned

// A unit row is `axial` times the axis (axis.h), plus a residual of norm at most `residual_norm`.
// The codes, divided by `scale`, differ from that residual by a vector of norm `error`.
struct Quantization {
  float scale, error, axial, residual_norm;
};

// Rounds the residual of `row / norm` to signed bytes. `unit_row` is scratch memory. It, `codes`
// and the optional `axis` are padded to whole chunks.
template <bool IsUser, class S>
HK_INLINE Quantization quantize_row(const S* row, int64_t width, Real<S> norm, const float* axis,
                                    float* unit_row, uint32_t* codes) {
  using T = Real<S>;
  const T inverse_norm = 1 / norm;
  for_each_vector<lanes<T>>(width, [&](int64_t column, auto size) {
    store(unit_row + column, __builtin_convertvector(load(row + column, size) * inverse_norm,
                                                     Vector<float, 4 * lanes<T>>));
  });
  float axial = 0, residual_norm = 1;
  if (axis) {
    Floats products{}, squares{};
    for (int64_t column = 0; column < width; column += lanes<float>) {
      products += load(unit_row + column) * load(axis + column);
    }
    axial = sum(products);
    for (int64_t column = 0; column < width; column += lanes<float>) {
      const Floats x = load(unit_row + column) - axial * load(axis + column);
      squares += x * x, store(unit_row + column, x);
    }
    // The screen's slack needs |axial| + residual_norm ≥ 1, also for a row below the norm's floor.
    // A positive result keeps an infinite margin infinite.
    residual_norm = maximum(std::sqrt(sum(squares)), 1 - std::abs(axial)) + 0x1p-20f;
  }
  const auto compute_max = [](Floats v) {
    return reduce_lanes(v, [](Floats a, Floats b) { return maximum(a, b); });
  };
  const auto is_high = (lane_indices<float>() & 2) != 0;
  Floats peaks{};
  float group_square = 0;
  for (int64_t first = 0; first < width; first += chunk_width) {
    Floats squares{};
    HK_UNROLL
    for (int column = 0; column < chunk_width; column += lanes<float>) {
      const Floats x = load(unit_row + first + column);
      squares += x * x, peaks = maximum(peaks, maximum(x, -x));
    }
    group_square = maximum(group_square, maximum(sum(is_high ? squares : Floats{}),
                                                 sum(is_high ? Floats{} : squares)));
  }
  float peak = compute_max(peaks);
  // A pair's sum saturates unless the user's two bytes have magnitudes that sum to at most 128.
  for (int64_t column = 0; IsUser && column < width; column += 2) {
    peak = maximum(peak, std::abs(unit_row[column]) + std::abs(unit_row[column + 1]));
  }
  // Rounding adds at most √32 / 2 to the norm of a group, and 181² < 2^15. The last limit keeps the
  // sum of all groups within int32.
  const float scale = 1 / maximum(maximum(peak / 127, std::sqrt(group_square) / 178), 0x1p-15f);
  Floats errors{};
  for (int64_t column = 0; column < round_up(width, chunk_width); column += lanes<float>) {
    const Floats x = load(unit_row + column) * scale, shifted = x + Format<float>::rounder;
    const Floats error = x - (shifted - Format<float>::rounder);
    errors += error * error;
    const auto bytes =
        __builtin_convertvector(Vector<uint32_t>(shifted), Vector<uint8_t, lanes<float>>);
    store(codes + column / 4, bytes);
  }
  return {scale, std::sqrt(sum(errors)) / scale, axial, residual_norm};
}

// A user's operand has a header word before each chunk: the initial int16 sums, which cancel
// `item_offset` modulo 2^16.
HK_INLINE int64_t count_operand_words(int64_t width) {
  return ceil_div(width, chunk_width) * (chunk_words + 1);
}

HK_INLINE void write_user_operand(const uint32_t* codes, int64_t width, uint32_t* operand) {
  for (int64_t first = 0; 4 * first < width; first += chunk_words, operand += chunk_words + 1) {
    int sums[2] = {};
    for (int word = 0; word < chunk_words; ++word) {
      const uint32_t code = operand[1 + word] = codes[first + word];
      for (int byte = 0; byte < 4; ++byte) sums[byte / 2] += std::int8_t(code >> 8 * byte);
    }
    operand[0] = uint16_t(-item_offset * sums[0]) | uint32_t(-item_offset * sums[1]) << 16;
  }
}

// The index of an item's first word in a table of `depth` words a row. Its next word is
// `block_items` further.
HK_INLINE int64_t get_code_index(uint64_t item, int64_t depth) {
  return item / block_items * depth * block_items + item % block_items;
}

using PairSums = Vector<uint16_t>;

HK_INLINE PairSums multiply_bytes(PairSums unsigned_bytes, PairSums signed_bytes) {
#if defined(__AVX512F__)
  return PairSums(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
#elif defined(__AVX2__)
  return PairSums(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
#else
  const auto get_high_bytes = [](PairSums x) { return PairSums(Vector<int16_t>(x) >> 8); };
  return (unsigned_bytes & 0xff) * get_high_bytes(signed_bytes << 8) +
         (unsigned_bytes >> 8) * get_high_bytes(signed_bytes);
#endif
}

constexpr int max_tile_users = 6;

// out[u][i] is the product of user u and item i, for `item_count` items rounded up to whole tiles.
// `users` and `items` point to one chunk of `word_count` words. Later chunks add to `out`.
template <int Users, bool IsFirstChunk>
__attribute__((noinline)) void multiply_chunk(Matrix<const uint32_t> users, const uint32_t* items,
                                              int64_t depth, int word_count, int item_count,
                                              Matrix<int32_t> out) {
  constexpr int vector_items = lanes<int32_t>;
  for (int first = 0; first < item_count; first += tile_vectors * vector_items) {
    PairSums sums[Users][tile_vectors];
    HK_UNROLL
    for (int u = 0; u < Users; ++u) {
      HK_UNROLL
      for (int j = 0; j < tile_vectors; ++j) sums[u][j] = PairSums(broadcast(users[u][0]));
    }
    const uint32_t* tile = items + get_code_index(first, depth);
    HK_UNROLL_4
    for (int word = 0; word < word_count; ++word) {
      PairSums codes[tile_vectors];
      HK_UNROLL
      for (int j = 0; j < tile_vectors; ++j) {
        codes[j] =
            PairSums(load(tile + get_code_index(j * vector_items, depth) + word * block_items));
      }
      HK_UNROLL
      for (int u = 0; u < Users; ++u) {
        const auto user_codes = PairSums(broadcast(users[u][1 + word]));
        HK_UNROLL
        for (int j = 0; j < tile_vectors; ++j) sums[u][j] += multiply_bytes(codes[j], user_codes);
      }
    }
    HK_UNROLL
    for (int u = 0; u < Users; ++u) {
      HK_UNROLL
      for (int j = 0; j < tile_vectors; ++j) {
        int32_t* to = out[u] + first + j * vector_items;
        const auto total = multiply_pairs(Vector<int32_t>(sums[u][j]), broadcast<int32_t>(0x10001));
        store(to, IsFirstChunk ? total : total + load(to));
      }
    }
  }
}

inline void multiply_codes(Matrix<const uint32_t> users, int user_count, const uint32_t* items,
                           int item_count, int64_t width, Matrix<int32_t> out) {
  const int64_t depth = ceil_div(width, 4);
  dispatch_constant<max_tile_users>(user_count, [&](auto count) {
    for (int64_t first = 0; first < depth; first += chunk_words) {
      const auto multiply = first ? multiply_chunk<count, false> : multiply_chunk<count, true>;
      multiply(users.from(0, first + first / chunk_words), items + first * block_items, depth,
               minimum<int64_t>(depth - first, chunk_words), item_count, out);
    }
  });
}

}  // namespace hk::HK_BACKEND
