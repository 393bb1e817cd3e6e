// Moves a tile of consecutive rows between a matrix and shared memory, with one warp. The rows of
// a contiguous matrix are one range, so they move 16 bytes at a time whatever their width.
#pragma once

#include "cuda/warp.cuh"

namespace hk::cuda {

// Calls on_pack or on_element with (index in the tile, address in the matrix) over the whole tile.
template <class S, class OnPack, class OnElement>
__device__ void visit_tile(Matrix<S> matrix, int row_count, int width, OnPack on_pack,
                           OnElement on_element) {
  constexpr int pack_size = widest_pack<S>;
  const int size = row_count * width;
  if ((matrix.stride == width || row_count == 1) &&
      reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0) {
    const int packed_size = size / pack_size * pack_size, tail = packed_size + lane_index();
    HK_UNROLL_4
    for (int index = lane_index() * pack_size; index < packed_size;
         index += warp_size * pack_size) {
      on_pack(index, matrix.data + index);
    }
    if (tail < size) on_element(tail, matrix.data + tail);
    return;
  }
  const int row_step = warp_size / width, column_step = warp_size % width;
  int row = lane_index() / width, column = lane_index() % width;
#pragma unroll 2
  for (int index = lane_index(); index < size; index += warp_size) {
    on_element(index, matrix[row] + column);
    row += row_step, column += column_step;
    if (column >= width) column -= width, ++row;
  }
}

// To be awaited like copy_async.
template <class S>
__device__ void load_tile_async(S* tile, Matrix<const S> matrix, int row_count, int width) {
  visit_tile(
      matrix, row_count, width,
      [&](int index, const S* from) { copy_async<16>(tile + index, from); },
      [&](int index, const S* from) {
        if constexpr (is_half<S>) {
          tile[index] = *from;
        } else {
          copy_async<sizeof(S)>(tile + index, from);
        }
      });
}

template <class S>
__device__ void store_tile(Matrix<S> matrix, const S* tile, int row_count, int width) {
  visit_tile(
      matrix, row_count, width,
      [&](int index, S* to) { store_global(to, Pack<S, widest_pack<S>>::load(tile + index)); },
      [&](int index, S* to) { *to = tile[index]; });
}

}  // namespace hk::cuda
