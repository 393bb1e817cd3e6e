// float32 on tensor cores, in split TF32. Each warp holds 16 own rows in registers, and the block
// streams tiles of the other table through two buffers of shared memory.
//
// A tile's score gradients stay in registers: the accumulators of the first product are the left
// operand of the second, with its inner dimension permuted. Columns are permuted too, so that a
// lane reads 16 bytes at a time, with no bank conflict in either product.
//
// Rows wider than `Size` are multiplied one slice of `Size` columns at a time. The backward pass
// then has a block for each slice of the gradient.
#pragma once

#include "cuda/fragments.cuh"
#include "logsumexp/rows.cuh"

namespace hk::cuda {

constexpr int tile_threads = 128, own_row_count = tile_threads / warp_size * 16;
constexpr int other_row_count = 32, fragment_count = other_row_count / 8;

using Quad = Pack<float, 4>;

template <int Size>
struct TileBuffer {
  alignas(16) float rows[other_row_count][Size + 4];
  RowState<float> states[other_row_count];
};

template <int Size>
struct TileStorage {
  TileBuffer<Size> buffers[2];
  // These are here only to save registers.
  RowState<float> own_states[own_row_count];
  Task<float> task;
};

// The first of the four columns in a lane's pack `index`, of an own row or of its gradient.
__device__ inline int get_pack_column(int index) {
  return index / 2 * 32 + get_quad_member() * 8 + index % 2 * 4;
}

// The dot products of the own rows with a tile's, as accumulator fragments. The two mixed products
// are summed apart, so that the result does not depend on which table is the own one.
struct DotProducts {
  float main[fragment_count][4] = {}, mixed[2][fragment_count][4] = {};

  // `own` holds the columns from `first_column` of the tile on.
  template <int Size, int PackCount>
  __device__ void add_columns(const Quad (&own)[2][PackCount], const TileBuffer<Size>& tile,
                              int first_column) {
    HK_UNROLL
    for (int pack = 0; pack < PackCount; ++pack) {
      uint32_t high[2][4], low[2][4];
      HK_UNROLL
      for (int i = 0; i < 8; ++i) {
        const SplitWord word = split_tf32(own[i % 2][pack][i / 2]);
        high[i / 4][i % 4] = word.high, low[i / 4][i % 4] = word.low;
      }
      const int column = first_column + get_pack_column(pack);
      HK_UNROLL
      for (int n = 0; n < fragment_count; ++n) {
        const Quad right = Quad::load(&tile.rows[n * 8 + get_quad_index()][column]);
        HK_UNROLL
        for (int step = 0; step < 2; ++step) {
          const SplitWord first = split_tf32(right[2 * step]);
          const SplitWord second = split_tf32(right[2 * step + 1]);
          multiply_fragments<float>(main[n], high[step], first.high, second.high);
          multiply_fragments<float>(mixed[0][n], low[step], first.high, second.high);
          multiply_fragments<float>(mixed[1][n], high[step], first.low, second.low);
        }
      }
    }
  }

  __device__ void add_to(float (&sums)[fragment_count][4]) const {
    HK_UNROLL
    for (int n = 0; n < fragment_count; ++n) {
      HK_UNROLL
      for (int i = 0; i < 4; ++i) sums[n][i] += main[n][i] + (mixed[0][n][i] + mixed[1][n][i]);
    }
  }
};

// gradient += weights · tile, where `weights` are accumulator fragments.
template <int Size>
__device__ void add_weighted_rows(Quad (&gradient)[2][Size / 16],
                                  const float (&weights)[fragment_count][4],
                                  const TileBuffer<Size>& tile, int column_count) {
  HK_UNROLL
  for (int chunk = 0; chunk < Size / 32; ++chunk) {
    if (chunk * 32 >= column_count) break;
    float main[4][4] = {}, correction[4][4] = {};
    HK_UNROLL
    for (int n = 0; n < fragment_count; ++n) {
      const SplitWord left[4] = {split_tf32(weights[n][0]), split_tf32(weights[n][2]),
                                 split_tf32(weights[n][1]), split_tf32(weights[n][3])};
      const int row = n * 8 + 2 * get_quad_member(), column = chunk * 32 + 4 * get_quad_index();
      const Quad first = Quad::load(&tile.rows[row][column]);
      const Quad second = Quad::load(&tile.rows[row + 1][column]);
      HK_UNROLL
      for (int j = 0; j < 4; ++j) {
        multiply_split<float>(main[j], correction[j], left, split_tf32(first[j]),
                              split_tf32(second[j]));
      }
    }
    HK_UNROLL
    for (int index = 0; index < 16; ++index) {
      const int j = index / 4, i = index % 4;
      gradient[i / 2][2 * chunk + i % 2].element[j] += main[j][i] + correction[j][i];
    }
  }
}

// `is_packed`: every row of both tables is aligned to 16 bytes, and is a multiple of that long.
template <int Size, bool IsBackward>
__global__ void __launch_bounds__(tile_threads, Size >= (IsBackward ? 64 : 128) ? 2 : 3)
    visit_tiles(const __grid_constant__ MatmulLogSumExp<float> a, bool is_packed) {
  // 128 columns of the own rows do not fit in registers beside their gradient.
  constexpr int own_size = IsBackward && Size == 128 ? 64 : Size, pack_count = own_size / 16;
  const int width = a.width, slice_count = Size < 128 ? 1 : (width + Size - 1) / Size;
  const int gradient_slices = IsBackward ? slice_count : 1;
  const int gradient_column = blockIdx.x % gradient_slices * Size;
  // With several slices, a last step loads the gradient's slice of the tile again.
  const int step_count = slice_count + (gradient_slices > 1);
  const bool keeps_own_rows = own_size == Size && slice_count == 1;
  Task<float>& task = shared<TileStorage<Size>>().task;
  if (threadIdx.x == 0) task = Task<float>(a, blockIdx.x / gradient_slices, own_row_count);
  __syncthreads();
  const float logit_scale = get_logit_scale(a);
  const int first_row = task.own_begin + threadIdx.x / warp_size * 16 + get_quad_index();
  auto& buffers = shared<TileStorage<Size>>().buffers;
  RowState<float>* own_states =
      shared<TileStorage<Size>>().own_states + (first_row - task.own_begin);

  const auto start_tile_copy = [&](TileBuffer<Size>& tile, int first_other, int step) {
    const int tile_column = threadIdx.x % (Size / 4) * 4;
    const int column = (step < slice_count ? step * Size : gradient_column) + tile_column;
    constexpr int row_step = tile_threads * 4 / Size;
    const int row = threadIdx.x / (Size / 4), row_count = task.other.end - first_other;
    const float* source = task.other.rows[first_other + row] + column;
#pragma unroll 2
    for (int i = 0; i < other_row_count;
         i += row_step, source += row_step * task.other.rows.stride) {
      copy_pack_async(aligned<Quad>(&tile.rows[row + i][tile_column]), source,
                      row + i < row_count ? width - column : 0, is_packed);
    }
    commit_copies();
  };
  const auto load_other_state = [&](int first_other) {
    return threadIdx.x < other_row_count
               ? task.other.load_state(a, first_other + threadIdx.x, logit_scale)
               : RowState<float>{};
  };
  Quad own[2][pack_count];
  const auto load_own_rows = [&](int first_column) {
    const int column = first_column + get_pack_column(0);
    HK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* source = task.own.rows[first_row + half * 8] + column;
      const int count = first_row + half * 8 < task.own.end ? width - column : 0;
      HK_UNROLL
      for (int pack = 0; pack < pack_count; ++pack) {
        const int offset = get_pack_column(pack) - get_pack_column(0);
        own[half][pack] = Quad::load(source + offset, count - offset, is_packed);
      }
    }
  };

  start_tile_copy(buffers[0], task.other_begin, 0);
  RowState<float> next_state = load_other_state(task.other_begin);
  if (keeps_own_rows) load_own_rows(0);
  if (const int row = get_quad_member() * 8; row < 16) {
    own_states[row] = task.own.load_state(a, first_row + row, logit_scale);
  }
  Normalizer<float> normalizers[2] = {make_empty_normalizer<float>(),
                                      make_empty_normalizer<float>()};
  RowSums<float> row_sums[2] = {};
  Quad gradient[2][Size / 16] = {};

  int buffer_index = 1;
#pragma unroll 1
  for (int first_other = task.other_begin; first_other < task.other.end;
       first_other += other_row_count) {
    float values[fragment_count][4] = {};
#pragma unroll 1
    for (int step = 0; step < step_count; ++step) {
      const bool is_last = step + 1 == step_count;
      buffer_index ^= 1;
      if (is_last && threadIdx.x < other_row_count) {
        buffers[buffer_index].states[threadIdx.x] = next_state;
      }
      wait_for_copies();
      __syncthreads();
      start_tile_copy(buffers[buffer_index ^ 1], first_other + is_last * other_row_count,
                      is_last ? 0 : step + 1);
      if (is_last) next_state = load_other_state(first_other + other_row_count);
      if (step == slice_count) break;
      DotProducts products;
#pragma unroll 1
      for (int column = 0; column < Size; column += own_size) {
        if (!keeps_own_rows) load_own_rows(step * Size + column);
        products.add_columns(own, buffers[buffer_index], column);
      }
      products.add_to(values);
    }

    const TileBuffer<Size>& tile = buffers[buffer_index];
    const auto transform_values = [&]<bool IsLorentz>(std::bool_constant<IsLorentz>) {
      HK_UNROLL
      for (int index = 0; index < 4 * fragment_count; ++index) {
        const int n = index / 4, half = index % 2, column = index / 2 % 2;
        const RowState<float>& other = tile.states[n * 8 + 2 * get_quad_member() + column];
        float& value = values[n][2 * half + column];
        if constexpr (IsBackward) {
          value = compute_pair_gradient<IsLorentz>(a.score, value, own_states[half * 8], other,
                                                   logit_scale, row_sums[half]);
        } else {
          value = compute_score<IsLorentz>(a.score, value, own_states[half * 8], other);
          if (other.weight == 0) value = -infinity<float>;
        }
      }
    };
    a.score == Score::dot ? transform_values(std::false_type{})
                          : transform_values(std::true_type{});
    if constexpr (IsBackward) {
      add_weighted_rows(gradient, values, tile, width - gradient_column);
    } else {
      HK_UNROLL
      for (int half = 0; half < 2; ++half) {
        float max_score = -infinity<float>, sum = 0;
        HK_UNROLL
        for (int i = 0; i < 2 * fragment_count; ++i) {
          max_score = maximum(max_score, values[i / 2][2 * half + i % 2]);
        }
        raise_maximum(normalizers[half], max_score, logit_scale);
        HK_UNROLL
        for (int i = 0; i < 2 * fragment_count; ++i) {
          sum += compute_softmax_term(values[i / 2][2 * half + i % 2], normalizers[half].max_score,
                                      logit_scale);
        }
        normalizers[half].sum += sum;
      }
    }
  }
  wait_for_copies();

  float radial_sums[2];
  HK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + half * 8;
    if constexpr (IsBackward) {
      radial_sums[half] = task.finish_sums(a, row, row_sums[half], 4, gradient_column == 0);
    } else {
      task.store_normalizer(a, row, normalizers[half], 4, logit_scale);
    }
  }
  if constexpr (IsBackward) {
    HK_UNROLL
    for (int index = 0; index < Size / 8; ++index) {
      const int half = index % 2, pack = index / 2;
      const int row = first_row + half * 8, column = gradient_column + get_pack_column(pack);
      if (!keeps_own_rows && index % (2 * pack_count) == 0)
        load_own_rows(gradient_column + pack * 16);
      Quad result;
      HK_UNROLL
      for (int i = 0; i < 4; ++i) {
        result.set(i,
                   gradient[half][pack][i] + radial_sums[half] * own[half][pack % pack_count][i]);
      }
      result.store(task.get_gradient(a, row) + column, row < task.own.end ? width - column : 0,
                   is_packed);
    }
  }
}

template <int Size>
void launch_tiles(const MatmulLogSumExp<float>& a, const Context& context) {
  const bool is_packed = is_packable<4>(a.width, a.queries.get_matrix(0), a.keys.get_matrix(0)) &&
                         a.queries.rows.batch_step % 4 == 0 && a.keys.rows.batch_step % 4 == 0;
  const int64_t gradient_slices = a.backward && a.width > Size ? ceil_div(a.width, Size) : 1;
  launch(a.backward ? visit_tiles<Size, true> : visit_tiles<Size, false>, context,
         count_tasks(a, own_row_count) * gradient_slices, tile_threads, sizeof(TileStorage<Size>),
         a, is_packed);
}

}  // namespace hk::cuda
