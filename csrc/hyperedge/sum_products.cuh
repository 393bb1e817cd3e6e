// KeyValue on tensor cores. A warp sums one tile of the result over one slab of rows.
//
// The order of the columns within a fragment is arbitrary, so it is chosen to give each lane four
// consecutive columns of a row. A lane copies exactly the elements that it multiplies, through its
// own part of a ring buffer, and the main loop has no barrier.
#pragma once

#include "cuda/fragments.cuh"
#include "hyperedge/math.h"

namespace hk::cuda {

constexpr int sum_warp_count = 4;
constexpr int ring_bytes = 12 << 10;
constexpr int max_slab_rows = 8192;  // bounds the float32 error of a slab's products
constexpr int steps_per_run = 16;    // steps whose column sums are added in float32

// A quad holds one column of the tile in each of its register slots.
__device__ inline int get_slot_column(int slot, int quad) {
  return slot / 4 * 32 + quad * 4 + slot % 4;
}
__device__ inline int get_column_slot(int column) { return column / 32 * 4 + column % 4; }
__device__ inline int get_column_quad(int column) { return column % 32 / 4; }

// Heads narrower than a tile are multiplied in groups, and the products across heads are dropped.
struct SumTiling {
  int heads_per_group, tile_rows, tile_columns, tiles_per_slab;
};

struct WarpSumStorage {
  union {
    alignas(16) unsigned char ring[ring_bytes];
    float products[80][warp_size + 1];  // the accumulators of the largest tile
  };
  Shifted columns[2][64];
};

// `Slots` × 8 columns of a table, as one lane reads them.
template <class S, int Slots>
struct SumOperand {
  static constexpr int lane_rows = 8 / sizeof(S), step_rows = 4 * lane_rows;
  static constexpr int pack_count = Slots / 4 * lane_rows;
  using Packed = Pack<S, 4>;

  Matrix<const S> source;  // this lane's first element of the next step to copy
  int lane_columns;        // the valid columns from that element on
  float shifts[Slots], run_sums[Slots] = {};
  double sums[Slots / 4] = {};  // member m of a quad holds the slots m and m + 4
  SplitWord words[2][Slots];

  // Products of 16-bit numbers are exact and shifted ones would not be, so only float is shifted.
  __device__ SumOperand(Matrix<const S> tile, int column_count, int row_count, Shifted* columns)
      : source(tile.from(get_quad_member(), get_quad_index() * 4)),
        lane_columns(column_count - get_quad_index() * 4) {
    for (int column = lane_index(); column < Slots * 8; column += warp_size) {
      const bool is_shifted = !is_half<S> && column < column_count;
      columns[column].shift = is_shifted ? compute_shift(tile, column, 0, row_count) : 0;
    }
    __syncwarp();
    HK_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      shifts[slot] = is_half<S> ? 0 : columns[get_slot_column(slot, get_quad_index())].shift;
    }
  }

  __device__ void copy_step(Packed* stage, int remaining_rows, bool is_packed) {
    HK_UNROLL
    for (int index = 0; index < pack_count; ++index) {
      const int row = index % lane_rows * 4, column = index / lane_rows * 32;
      const int count = row + get_quad_member() < remaining_rows ? lane_columns - column : 0;
      copy_pack_async(stage + index * warp_size, source[row] + column, count, is_packed);
    }
    source = source.from(step_rows, 0);
  }

  __device__ void read_step(const Packed* stage, int remaining_rows) {
    HK_UNROLL
    for (int group = 0; group < Slots / 4; ++group) {
      Packed rows[lane_rows];
      HK_UNROLL
      for (int i = 0; i < lane_rows; ++i) rows[i] = stage[(group * lane_rows + i) * warp_size];
      HK_UNROLL
      for (int index = 0; index < 8; ++index) {
        const int half = index / 4, column = index % 4, slot = group * 4 + column;
        if constexpr (is_half<S>) {
          const Packed &first = rows[2 * half], &second = rows[2 * half + 1];
          run_sums[slot] += first[column] + second[column];
          words[half][slot].high = pack_halves(first.element[column], second.element[column]);
        } else {
          const float is_valid = half * 4 + get_quad_member() < remaining_rows;
          const float value = fma(-is_valid, shifts[slot], rows[half][column]);
          run_sums[slot] += value;
          words[half][slot] = split_tf32(value);
        }
      }
    }
  }

  __device__ void finish_run() {
    HK_UNROLL
    for (int group = 0; group < Slots / 4; ++group) {
      float member_sum = 0;
      HK_UNROLL
      for (int member = 0; member < 4; ++member) {
        const float sum = group_sum(run_sums[group * 4 + member], 4);
        if (member == get_quad_member()) member_sum = sum;
        run_sums[group * 4 + member] = 0;
      }
      sums[group] += member_sum;
    }
  }

  __device__ void store_sums(Shifted* columns) const {
    HK_UNROLL
    for (int group = 0; group < Slots / 4; ++group) {
      columns[group * 32 + lane_index()].sum = sums[group];
    }
  }
};

// The tiles of a symmetric result skip the columns that lie wholly below the diagonal.
HK_INLINE int get_first_tile_column(bool is_symmetric, int tile_row) {
  return is_symmetric ? 2 * tile_row : 0;
}

// With `IsGram`, one tile covers xᵀx: the table is read once, and half of the tile is summed.
// `IsPacked`: every tile starts and ends at an aligned group of four elements.
template <class S, int LeftSlots, int RightSlots, bool IsGram, bool IsPacked = true>
__global__ void __launch_bounds__(sum_warp_count* warp_size, 2)
    sum_slabs(KeyValue<S> a, SumTiling tiling) {
  using Left = SumOperand<S, LeftSlots>;
  using Right = SumOperand<S, RightSlots>;
  constexpr int stage_size = (Left::pack_count + !IsGram * Right::pack_count) * warp_size;
  constexpr int stage_count = ring_bytes / (stage_size * sizeof(Pack<S, 4>));
  const int64_t slab = warp_index() / tiling.tiles_per_slab;
  if (slab >= a.batch * a.slabs) return;
  auto& storage = shared<WarpSumStorage[sum_warp_count]>()[threadIdx.x / warp_size];

  int tile = warp_index() % tiling.tiles_per_slab, tile_row = 0, first_head = 0;
  if (a.symmetric) {
    while (tile >= tiling.tile_columns) {
      tile += get_first_tile_column(true, ++tile_row) - tiling.tile_columns;
    }
  } else {
    first_head = tile / tiling.tile_columns / tiling.tile_rows * tiling.heads_per_group;
    tile_row = tile / tiling.tile_columns % tiling.tile_rows;
    tile %= tiling.tile_columns;
  }
  const int head_count = minimum<int>(tiling.heads_per_group, a.heads - first_head);
  const int row_offset = tile_row * LeftSlots * 8, column_offset = tile * RightSlots * 8;
  const int64_t begin = a.slab_begin(slab);
  const int row_count = a.slab_begin(slab + 1) - begin;
  const int column_count = head_count * a.right_width - column_offset;
  Left left(a.left.from(begin, first_head * a.left_width + row_offset),
            head_count * a.left_width - row_offset, row_count, storage.columns[0]);
  Right right(a.right.from(begin, first_head * a.right_width + column_offset),
              IsGram ? 0 : column_count, row_count, storage.columns[1]);

  Pack<S, 4>* ring = aligned<Pack<S, 4>>(storage.ring) + lane_index();
  const auto copy_step = [&](int stage, int remaining_rows) {
    left.copy_step(ring + stage * stage_size, remaining_rows, IsPacked);
    if constexpr (!IsGram) {
      right.copy_step(ring + stage * stage_size + Left::pack_count * warp_size, remaining_rows,
                      IsPacked);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < stage_count - 1; ++stage) {
    copy_step(stage, row_count - stage * Left::step_rows);
  }

  float products[LeftSlots / 2][RightSlots][4] = {};
  int stage = 0, free_stage = stage_count - 1;
  for (int remaining = row_count; remaining > 0;) {
#pragma unroll 1
    for (int step = 0; step < steps_per_run && remaining > 0; ++step) {
      copy_step(free_stage, remaining - (stage_count - 1) * Left::step_rows);
      wait_for_copies<stage_count - 1>();
      left.read_step(ring + stage * stage_size, remaining);
      if constexpr (!IsGram) {
        right.read_step(ring + stage * stage_size + Left::pack_count * warp_size, remaining);
      }
      HK_UNROLL
      for (int i = 0; i < LeftSlots / 2; ++i) {
        const SplitWord fragment[4] = {left.words[0][2 * i], left.words[0][2 * i + 1],
                                       left.words[1][2 * i], left.words[1][2 * i + 1]};
        HK_UNROLL
        for (int j = get_first_tile_column(IsGram, i); j < RightSlots; ++j) {
          float product[4] = {};
          multiply_split<S, !is_half<S>>(product, product, fragment,
                                         IsGram ? left.words[0][j] : right.words[0][j],
                                         IsGram ? left.words[1][j] : right.words[1][j]);
          HK_UNROLL
          for (int k = 0; k < 4; ++k) products[i][j][k] += product[k];
        }
      }
      free_stage = stage, stage = stage + 1 == stage_count ? 0 : stage + 1;
      remaining -= Left::step_rows;
    }
    left.finish_run();
    if constexpr (!IsGram) right.finish_run();
  }
  wait_for_copies();
  __syncwarp();

  // The accumulators pass through shared memory, so that the stores below are coalesced.
  const auto get_fragment_index = [](int i, int j) {
    return 4 * (i * RightSlots + j - IsGram * i * (i + 1));
  };
  HK_UNROLL
  for (int index = 0; index < LeftSlots / 2 * RightSlots * 4; ++index) {
    const int i = index / 4 / RightSlots, j = index / 4 % RightSlots, k = index % 4;
    if (j < get_first_tile_column(IsGram, i)) continue;
    storage.products[get_fragment_index(i, j) + k][lane_index()] = products[i][j][k];
  }
  left.store_sums(storage.columns[0]);
  if constexpr (!IsGram) right.store_sums(storage.columns[1]);
  __syncwarp();

  for (int j = lane_index(); j < minimum(RightSlots * 8, column_count); j += warp_size) {
    const int head = (column_offset + j) / int(a.right_width);
    const int head_row = head * a.left_width - row_offset;
    const Matrix<double> out{a.slab_sums + slab * a.size() + (first_head + head) * a.head_size() +
                                 (column_offset + j - head * a.right_width),
                             a.right_width};
    const Shifted column = storage.columns[!IsGram][j];
    const int end = IsGram ? j + 1 : minimum<int>(head_row + a.left_width, LeftSlots * 8);
    HK_UNROLL_4
    for (int i = maximum(head_row, 0); i < end; ++i) {
      const bool is_mirrored = IsGram && get_column_slot(i) > get_column_slot(j);
      const int first = is_mirrored ? j : i, second = is_mirrored ? i : j;
      const int slot = get_column_slot(first), quad = get_column_quad(second);
      const int index = get_fragment_index(slot / 2, get_column_slot(second));
      const float product =
          storage.products[index + slot % 2 * 2 + quad % 2][get_column_quad(first) * 4 + quad / 2];
      *out[i - head_row] = unshift(product, storage.columns[0][i], column, row_count);
    }
    if (a.biased && row_offset == 0) {
      *out[a.left_width] = unshift(0, ones_column(), column, row_count);
    }
  }
}

// A group of lanes adds up one element of the result, in a fixed order.
template <class S>
__global__ void add_slabs(KeyValue<S> a, int group) {
  const int64_t batch_index = thread_index() / group / a.size(), member = threadIdx.x % group;
  const int64_t index = thread_index() / group - batch_index * a.size();
  const int64_t i = index / a.right_width, j = index % a.right_width;
  const bool is_stored = batch_index < a.batch && !(a.symmetric && j < i);
  double sum = 0;
#pragma unroll 8
  for (int64_t slab = member; slab < is_stored * a.slabs; slab += group) {
    sum += a.slab_sums[(batch_index * a.slabs + slab) * a.size() + index];
  }
  sum = group_sum(sum, group);
  if (member != 0 || !is_stored) return;
  a.out[batch_index * a.size() + index] = sum;
  if (a.symmetric) a.out[j * a.right_width + i] = sum;
}

template <class S>
void launch_sum_products(KeyValue<S> a, const Context& context) {
  if (a.batch * a.size() == 0) return;
  SumTiling tiling{};
  tiling.heads_per_group =
      minimum(a.heads, maximum<int64_t>(32 / maximum(a.left_width, a.right_width), 1));
  const auto is_packed = [&](Matrix<const S> table, int64_t width) {
    return is_packable<4>(tiling.heads_per_group * width, table) && a.heads * width % 4 == 0;
  };
  const bool is_narrow = a.left_width <= 32;
  bool is_gram = false;
  auto kernel = is_narrow ? sum_slabs<S, 4, 4, false, false> : sum_slabs<S, 8, 4, false, false>;
  if (is_packed(a.left, a.left_width) && is_packed(a.right, a.right_width)) {
    kernel = is_narrow ? sum_slabs<S, 4, 4, false> : sum_slabs<S, 8, 4, false>;
    is_gram = a.symmetric && a.left_width <= 64;
    if (is_gram) kernel = is_narrow ? sum_slabs<S, 4, 4, true> : sum_slabs<S, 8, 8, true>;
  }
  tiling.tile_rows = is_narrow ? 1 : ceil_div(a.left_width, 64);
  tiling.tile_columns = is_gram ? 1 : ceil_div(a.right_width, 32);
  for (int row = 0; row < tiling.tile_rows; ++row) {
    tiling.tiles_per_slab += tiling.tile_columns - get_first_tile_column(a.symmetric, row);
  }
  tiling.tiles_per_slab *= ceil_div(a.heads, tiling.heads_per_group);

  // The fewest slabs that make whole waves of warps.
  constexpr int threads = sum_warp_count * warp_size;
  constexpr size_t shared_bytes = sum_warp_count * sizeof(WarpSumStorage);
  const int warps = count_resident_blocks(kernel, context, threads, shared_bytes) * sum_warp_count;
  const int wave_slabs = maximum<int64_t>(warps / (a.batch * tiling.tiles_per_slab), 1);
  a.slabs = minimum(a.slabs, round_up(a.rows / max_slab_rows + 1, wave_slabs));
  launch(kernel, context, ceil_div(a.batch * a.slabs * tiling.tiles_per_slab, sum_warp_count),
         threads, shared_bytes, a, tiling);
  const int group = group_size(minimum<int64_t>(a.slabs / 8, 8));
  launch_threads(add_slabs<S>, context, a.batch * a.size() * group, a, group);
}

}  // namespace hk::cuda
