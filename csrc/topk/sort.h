// A stable sort of scored items on the CPU, best first, without unpredictable branches.
#pragma once

#include "cpu/vector_math.h"

namespace hk::HK_BACKEND {

template <class T>
struct ScoredItems {
  T* scores;  // padded by one vector
  int32_t* items;
};

// Each entry's position is the number of entries that precede it.
template <class T>
HK_INLINE void sort_by_counting(ScoredItems<T> from, ScoredItems<T> to, int count) {
  using Integer = typename Format<T>::Integer;
  for (int first = 0; first < count; first += lanes<T>) {
    const Vector<T> scores = load(from.scores + first);
    const int end = minimum(first + lanes<T>, count);
    Vector<Integer> positions{};
    for (int i = 0; i < first; ++i) positions -= from.scores[i] >= scores;
    for (int i = first; i < end; ++i) {
      positions -=
          lane_indices<T>() > i - first ? from.scores[i] >= scores : from.scores[i] > scores;
    }
    for (int i = end; i < count; ++i) positions -= from.scores[i] > scores;
    for (int i = first; i < end; ++i) {
      const Integer position = positions[i - first];
      to.scores[position] = from.scores[i], to.items[position] = from.items[i];
    }
  }
}

// A radix sort, whose even number of passes leaves the result in `list`.
template <class T>
HK_INLINE void sort_by_bytes(ScoredItems<T> list, ScoredItems<T> scratch, int64_t count) {
  using Integer = typename Format<T>::Integer;
  const auto get_byte = [](T score, int byte) {
    const auto bits = __builtin_bit_cast(Integer, score);
    const Integer flipped = ~(bits >> (8 * sizeof(T) - 1)) & std::numeric_limits<Integer>::max();
    return uint8_t((bits ^ flipped) >> 8 * byte);
  };
  uint32_t starts[sizeof(T)][256] = {}, totals[sizeof(T)] = {};
  for (int64_t i = 0; i < count; ++i) {
    HK_UNROLL
    for (unsigned byte = 0; byte < sizeof(T); ++byte)
      ++starts[byte][get_byte(list.scores[i], byte)];
  }
  for (int value = 0; value < 256; ++value) {
    HK_UNROLL
    for (unsigned byte = 0; byte < sizeof(T); ++byte) {
      totals[byte] += std::exchange(starts[byte][value], totals[byte]);
    }
  }
  for (unsigned byte = 0; byte < sizeof(T); ++byte) {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t position = starts[byte][get_byte(list.scores[i], byte)]++;
      scratch.scores[position] = list.scores[i], scratch.items[position] = list.items[i];
    }
    scratch = std::exchange(list, scratch);
  }
}

// Returns whichever of the two lists holds the result. No score may be NaN or -0.
template <class T>
ScoredItems<T> sort_descending(ScoredItems<T> list, ScoredItems<T> scratch, int64_t count) {
  if (count <= 32 * lanes<T>) return sort_by_counting(list, scratch, count), scratch;
  return sort_by_bytes(list, scratch, count), list;
}

}  // namespace hk::HK_BACKEND
