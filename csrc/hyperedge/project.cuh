// Project on tensor cores. A block splits one panel of one head's weights into shared memory, in
// fragment order. Its warps then take 16 rows at a time with no barrier, and load the next slice
// of the tables while they multiply the current one.
//
// The inner dimension and the output columns are both permuted, so that a lane loads its own
// fragments, and stores its own results, 16 bytes at a time.
#pragma once

#include "cuda/fragments.cuh"
#include "hyperedge/kernel.h"

namespace hk::cuda {

constexpr int project_warp_count = 8;

// A slice is `Size` columns of a table, and a panel `Size` columns of the output.
template <class S, int Size>
struct ProjectShape {
  static constexpr int pack_size = widest_pack<S>;
  static constexpr int chunk_size =
      4 * pack_size;  // the columns that a quad holds in one pack each
  static constexpr int chunk_count = Size / chunk_size, tile_count = Size / 8;
  static constexpr int slice_fragments = 2 * chunk_count * tile_count * warp_size;

  static HK_INLINE int count_slices(const Project<S>& a) {
    return maximum<int>(ceil_div(a.depth, Size), 1);
  }
};

struct alignas(16) WeightFragment {
  uint32_t high[2], low[2];
};

// The power of two that brings the block's largest `magnitude` just inside float16's range.
__device__ inline float get_float16_scale(float magnitude) {
  auto& warp_exponents = shared<uint32_t[project_warp_count]>();
  const uint32_t exponent = butterfly(__builtin_bit_cast(uint32_t, magnitude) >> 23, 1, warp_size,
                                      [](uint32_t a, uint32_t b) { return maximum(a, b); });
  if (lane_index() == 0) warp_exponents[threadIdx.x / warp_size] = exponent;
  __syncthreads();
  uint32_t largest = 15;
  for (const uint32_t other : warp_exponents) largest = maximum(largest, other);
  __syncthreads();
  return __builtin_bit_cast(float, (2 * 127 + 14 - largest) << 23);
}

// Fills shared memory with [term][slice][step][tile][lane], and returns the weights' scale.
template <class S, int Size>
__device__ float stage_weights(const Project<S>& a, int64_t head, int64_t column_offset) {
  using Shape = ProjectShape<S, Size>;
  constexpr int pack_size = Shape::pack_size, tiles_per_chunk = pack_size / 2;
  const int term_fragments = Shape::count_slices(a) * Shape::slice_fragments;
  const auto for_each_fragment = [&](auto body) {
    HK_UNROLL_4
    for (int index = threadIdx.x; index < a.count_terms() * term_fragments; index += blockDim.x) {
      const bool is_second = index >= term_fragments;
      const Strided<float> weights = is_second ? a.weights[1] : a.weights[0];
      const int position = (index - is_second * term_fragments) / warp_size;
      const int step = position / Shape::tile_count, tile = position % Shape::tile_count;
      const int depth =
          step / 2 * Shape::chunk_size + get_quad_member() * pack_size + step % 2 * pack_size / 2;
      const int64_t column = column_offset + tile / tiles_per_chunk * Shape::chunk_size +
                             get_quad_index() / 2 * pack_size + tile % tiles_per_chunk * 2 +
                             get_quad_index() % 2;
      float values[pack_size / 2];
      HK_UNROLL
      for (int i = 0; i < pack_size / 2; ++i) {
        values[i] = depth + i < a.depth && column < a.width ? weights(head, depth + i, column) : 0;
      }
      body(index, values);
    }
  };

  float scale = 1;
  if constexpr (std::is_same_v<S, Float16>) {
    float magnitude = 0;
    for_each_fragment([&](int, const auto& values) {
      for (const float value : values) magnitude = maximum(magnitude, std::fabs(value));
    });
    scale = get_float16_scale(magnitude);
  }
  for_each_fragment([&](int index, const auto& values) {
    SplitWord words[2];
    HK_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (is_half<S>) {
        words[i] = split_halves<S>(scale * values[2 * i], scale * values[2 * i + 1]);
      } else {
        words[i] = split_tf32(values[i]);
      }
    }
    (&shared<WeightFragment>())[index] = {{words[0].high, words[1].high},
                                          {words[0].low, words[1].low}};
  });
  __syncthreads();
  return scale;
}

template <class S>
__device__ SplitWord get_table_word(const Pack<S, widest_pack<S>>& pack, int word) {
  if constexpr (is_half<S>) {
    return {pack_halves(pack.element[2 * word], pack.element[2 * word + 1]), 0};
  } else {
    return split_tf32(pack.element[word]);
  }
}

// `is_packed`: every row of every head is aligned to 16 bytes, and is a multiple of that long.
// `IsPlain`: so it is, and there is no bias or activation.
template <class S, int Size, bool IsPlain>
__global__ void __launch_bounds__(project_warp_count* warp_size, Size == 32 && IsPlain ? 2 : 1)
    project_rows(Project<S> a, bool is_packed) {
  using Shape = ProjectShape<S, Size>;
  using Packed = Pack<S, Shape::pack_size>;
  constexpr int chunk_count = Shape::chunk_count, tile_count = Shape::tile_count;
  const int panel_count = ceil_div(a.width, Size), task_count = a.batch * a.heads * panel_count;
  const int matrix = blockIdx.x % task_count / panel_count, head = matrix % int(a.heads);
  const int64_t row_begin = matrix / int(a.heads) * a.rows, row_end = row_begin + a.rows;
  const int column_offset = blockIdx.x % panel_count * Size;
  const int lane_column = get_quad_member() * Shape::pack_size;
  const int term_slices = Shape::count_slices(a), slice_count = a.count_terms() * term_slices;

  Packed next[2][chunk_count];
  const auto prefetch = [&](int64_t first_row, int slice) {
    const bool is_second = slice >= term_slices;
    const Matrix<const S> table = is_second ? a.tables[1] : a.tables[0];
    const int column = (slice - is_second * term_slices) * Size + lane_column;
    const S* source = table[first_row] + (head * int(a.depth) + column);
    HK_UNROLL
    for (int half = 0; half < 2; ++half, source += 8 * table.stride) {
      const int count = first_row + half * 8 < row_end ? int(a.depth) - column : 0;
      HK_UNROLL
      for (int chunk = 0; chunk < chunk_count; ++chunk) {
        const int offset = chunk * Shape::chunk_size;
        next[half][chunk] = Packed::load(source + offset, count - offset, IsPlain || is_packed);
      }
    }
  };
  const int row_step = gridDim.x / task_count * project_warp_count * 16;
  int64_t row = row_begin +
                (blockIdx.x / task_count * project_warp_count + threadIdx.x / warp_size) * 16 +
                get_quad_index();
  prefetch(row, 0);
  const float inverse_scale = 1 / stage_weights<S, Size>(a, matrix, column_offset);

#pragma unroll 1
  for (; row - get_quad_index() < row_end; row += row_step) {
    float main[tile_count][4] = {}, correction[tile_count][4] = {};
#pragma unroll 1
    for (int slice = 0; slice < slice_count; ++slice) {
      Packed packs[2][chunk_count];
      HK_UNROLL
      for (int i = 0; i < 2 * chunk_count; ++i) packs[i % 2][i / 2] = next[i % 2][i / 2];
      const bool is_last = slice + 1 == slice_count;
      prefetch(is_last ? row + row_step : row, is_last ? 0 : slice + 1);
      const WeightFragment* weights =
          &shared<WeightFragment>() + slice * Shape::slice_fragments + lane_index();
      HK_UNROLL
      for (int step = 0; step < 2 * chunk_count; ++step) {
        SplitWord fragment[4];
        HK_UNROLL
        for (int i = 0; i < 4; ++i) {
          fragment[i] = get_table_word(packs[i % 2][step / 2], step % 2 * 2 + i / 2);
        }
        HK_UNROLL
        for (int tile = 0; tile < tile_count; ++tile) {
          const WeightFragment w = weights[(step * tile_count + tile) * warp_size];
          multiply_split<S>(main[tile], correction[tile], fragment, {w.high[0], w.low[0]},
                            {w.high[1], w.low[1]});
        }
      }
    }

    HK_UNROLL
    for (int index = 0; index < 2 * chunk_count; ++index) {
      const int half = index / chunk_count, chunk = index % chunk_count;
      const int column = column_offset + chunk * Shape::chunk_size + lane_column;
      const int count = row + half * 8 < row_end ? int(a.width) - column : 0;
      const int offset = head * int(a.width) + column;
      float sums[Shape::pack_size];
      HK_UNROLL
      for (int i = 0; i < Shape::pack_size; ++i) {
        const int tile = (chunk * Shape::pack_size + i) / 2, k = half * 2 + i % 2;
        sums[i] = (main[tile][k] + correction[tile][k]) * inverse_scale;
      }
      if constexpr (!IsPlain) {
        const Packed gate =
            a.gate ? Packed::load(a.gate[row + half * 8] + offset, count, IsPlain || is_packed)
                   : Packed{};
        HK_UNROLL
        for (int i = 0; i < Shape::pack_size; ++i) {
          if (a.biased && i < count) sums[i] += a.weights[0](matrix, a.depth, column + i);
          sums[i] *= leaky_relu_slope(a.gate ? gate[i] : sums[i], float(a.slope));
        }
      }
      Packed result;
      HK_UNROLL
      for (int i = 0; i < Shape::pack_size; ++i) result.set(i, sums[i]);
      result.store(a.out[row + half * 8] + offset, count, IsPlain || is_packed);
    }
  }
}

template <class S, int Size>
size_t count_weight_bytes(const Project<S>& a) {
  using Shape = ProjectShape<S, Size>;
  return a.count_terms() * Shape::count_slices(a) * Shape::slice_fragments * sizeof(WeightFragment);
}

template <class S, int Size, bool IsPlain>
void launch_project_rows(const Project<S>& a, const Context& context, bool is_packed) {
  const auto kernel = project_rows<S, Size, IsPlain>;
  constexpr int threads = project_warp_count * warp_size;
  const size_t shared_bytes = count_weight_bytes<S, Size>(a);
  const int64_t task_count = a.batch * a.heads * ceil_div(a.width, Size);
  const int64_t blocks_per_task = maximum<int64_t>(
      count_resident_blocks(kernel, context, threads, shared_bytes) / task_count, 1);
  launch(kernel, context,
         task_count * minimum(blocks_per_task, ceil_div(a.rows, project_warp_count * 16)), threads,
         shared_bytes, a, is_packed);
}

template <class S>
void launch_project(const Project<S>& a, const Context& context) {
  if (a.batch * a.heads * a.width == 0) return;
  const bool is_packed = is_packable<widest_pack<S>>(a.depth, a.tables[0], a.tables[1]) &&
                         is_packable<widest_pack<S>>(a.width, a.out, a.gate);
  if (!is_packed || a.biased || a.slope != 1) {
    return launch_project_rows<S, 32, false>(a, context, is_packed);
  }
  // Wide panels read the tables fewer times, unless their padding or their weights are too large.
  const bool is_wide = 3 * round_up(a.depth, 64) * round_up(a.width, 64) <=
                           4 * round_up(a.depth, 32) * round_up(a.width, 32) &&
                       count_weight_bytes<S, 64>(a) <= size_t(get_shared_memory_limit(context));
  (is_wide ? launch_project_rows<S, 64, true> : launch_project_rows<S, 32, true>)(a, context, true);
}

}  // namespace hk::cuda
