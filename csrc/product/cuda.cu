// One launch runs the steps of one level. They are bound by latency, so a block takes a small tile
// of one result, and loads a long stretch of the inner dimension at once.
#include "cuda/warp.cuh"
#include "product/math.h"

namespace hk::cuda {
namespace {

constexpr int tile_size = 16, stage_depth = 128, max_steps = 6;

struct Level {
  ProgramStep steps[max_steps];
  int tile_ends[max_steps];  // running totals of the steps' tiles, for one set of matrices
  int tile_count;
};

// Rows of the left operand, or columns of the right one. The padding avoids bank conflicts.
template <class T>
struct Stage {
  static constexpr int loads_per_thread = tile_size * stage_depth / block_size;
  alignas(16) T element[tile_size][stage_depth + widest_pack<T>];

  // Consecutive threads take consecutive addresses.
  static __device__ void locate(int load, bool is_depth_contiguous, int& index, int& depth) {
    const int position = load * block_size + threadIdx.x;
    index = is_depth_contiguous ? position / stage_depth : position % tile_size;
    depth = is_depth_contiguous ? position % stage_depth : position / tile_size;
  }
};

template <class T>
__device__ void compute_tile(const MatrixProgram& a, const ProgramStep& step, int batch, int tile) {
  constexpr int load_count = Stage<T>::loads_per_thread;
  auto& stages = shared<Stage<T>[2]>();
  const int tile_columns = ceil_div(step.width, tile_size);
  const int offsets[2] = {tile / tile_columns * tile_size, tile % tile_columns * tile_size};
  const int tile_row = threadIdx.x / tile_size, tile_column = threadIdx.x % tile_size;
  const int row = offsets[0] + tile_row, column = offsets[1] + tile_column;
  const bool is_inside = row < step.rows && column < step.width;
  const auto read = [&](Operand operand, T value) {
    if (!operand || !is_inside) return value;
    visit_operand(a, operand, batch, [&](auto* data) {
      value = widen(data[row * operand.row_step + column * operand.column_step]);
    });
    return value;
  };
  const T addend = read(step.addend, 0), gate = read(step.gate, 1);
  const T residual = read(step.residual, 0);

  T product = 0;
  for (int begin = 0; begin < step.depth; begin += stage_depth) {
    T values[2][load_count];
    int index, depth;
    HK_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Operand operand = side ? step.right : step.left;
      const int index_step = side ? operand.column_step : operand.row_step;
      const int depth_step = side ? operand.row_step : operand.column_step;
      visit_operand(a, operand, batch, [&](auto* data) {
        HK_UNROLL
        for (int load = 0; load < load_count; ++load) {
          Stage<T>::locate(load, depth_step == 1, index, depth);
          index += offsets[side], depth += begin;
          const bool is_valid = index < (side ? step.width : step.rows) && depth < step.depth;
          values[side][load] = is_valid ? widen(data[index * index_step + depth * depth_step]) : 0;
        }
      });
    }
    if (begin > 0) __syncthreads();
    HK_UNROLL
    for (int load = 0; load < 2 * load_count; ++load) {
      const int side = load / load_count;
      Stage<T>::locate(load % load_count, (side ? step.right.row_step : step.left.column_step) == 1,
                       index, depth);
      stages[side].element[index][depth] = values[side][load % load_count];
    }
    __syncthreads();
    T sums[4] = {};
    HK_UNROLL_4
    for (depth = 0; depth < minimum(stage_depth, step.depth - begin); depth += 4) {
      const auto left = Pack<T, 4>::load(&stages[0].element[tile_row][depth]);
      const auto right = Pack<T, 4>::load(&stages[1].element[tile_column][depth]);
      HK_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += left[i] * right[i];
    }
    product += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  if (!is_inside) return;
  const T result = finish_element<T>(step, row, column, product, addend, gate, residual, a.slope);
  visit_operand(a, step.out, batch, [&](auto* data) {
    using S = std::remove_reference_t<decltype(*data)>;
    data[row * step.out.row_step + column] = narrow<S>(result);
  });
}

__global__ void HK_BLOCK_BOUNDS run_level(const __grid_constant__ MatrixProgram a,
                                          const __grid_constant__ Level level) {
  const int batch = blockIdx.x / level.tile_count, tile = blockIdx.x % level.tile_count;
  int index = 0, first_tile = 0;
  while (tile >= level.tile_ends[index]) first_tile = level.tile_ends[index++];
  if (level.steps[index].is_double) {
    compute_tile<double>(a, level.steps[index], batch, tile - first_tile);
  } else {
    compute_tile<float>(a, level.steps[index], batch, tile - first_tile);
  }
}

}  // namespace

void execute(const MatrixProgram& a, const Context& context) {
  const ProgramStep* end = a.steps + a.step_count;
  for (const ProgramStep* step = a.steps; step < end;) {
    Level level{};
    for (int index = 0, number = step->level;
         index < max_steps && step < end && step->level == number; ++index, ++step) {
      level.steps[index] = *step;
      level.tile_count += ceil_div(step->rows, tile_size) * ceil_div(step->width, tile_size);
      level.tile_ends[index] = level.tile_count;
    }
    launch(run_level, context, a.batch * level.tile_count, block_size, sizeof(Stage<double>[2]), a,
           level);
  }
}

}  // namespace hk::cuda

HK_EXPORT(MatrixProgram)
