// A row or a segment is summed by `lanes_per_row` lanes: a warp, or fewer for short rows. They
// load one entry each, coalesced, and distribute the entries by shuffles. They form groups
// just wide enough to read a row of x in 16-byte packs. The groups take different entries, each
// keeps several gathers in flight, and they add their sums at the end.
#include "cuda/warp.cuh"
#include "spmm/math.h"

namespace hk::cuda {
namespace {

constexpr int spmm_block_size = 64;

struct LaneLayout {
  int group_size, lanes_per_row;  // powers of two

  __device__ int divide_by_group(int lanes) const { return lanes >> (__ffs(group_size) - 1); }
};

// A 32-bit stride makes a packed row's address one instruction.
template <int Size>
using RowBytes = std::conditional_t<Size == 1, uint64_t, uint32_t>;

template <class S, bool HasHeads>
struct Entry {
  int32_t column;  // negative if there is nothing to gather
  // With heads it is the index of the entry's values, of which each lane loads that of its head.
  std::conditional_t<HasHeads, int32_t, Real<S>> value;

  __device__ Entry(const Spmm<S>& a, int64_t index, bool is_valid) : column(-1), value(0) {
    if (!is_valid) return;
    column = load_streaming(a.columns + index);
    if constexpr (HasHeads) {
      value = a.value_order ? load_streaming(a.value_order + index) : int32_t(index);
      require(uint32_t(value) < a.nonzeros, "an index is out of range");
    } else {
      value =
          is_half<S> && !a.values ? get_entry_value(a, index) : load_streaming(a.values + index);
    }
  }
};

// This lane's part of the sums of one pack of columns.
template <class S, int Size, bool Gated, int Depth, bool HasHeads>
struct LaneSums {
  using T = Real<S>;
  LaneLayout layout;
  int group_count, group_index, column;
  bool is_active;
  T sums[Size] = {};

  __device__ LaneSums(LaneLayout layout, int first_column, int width)
      : layout(layout),
        group_count(layout.divide_by_group(layout.lanes_per_row)),
        group_index(layout.divide_by_group(threadIdx.x & (layout.lanes_per_row - 1))),
        column(first_column + (threadIdx.x & (layout.group_size - 1)) * Size),
        is_active(column < width) {}

  template <class Element>
  __device__ auto load(const Element* row) const {
    return Pack<Element, Size>::load(row + column);
  }

  template <class Element>
  __device__ void add(T weight, const Element* row) {
    const auto pack = load(row);
    HK_UNROLL
    for (int i = 0; i < Size; ++i) sums[i] += weight * pack[i];
  }

  template <class Element>
  __device__ void store(Element* row) const {
    Pack<Element, Size> pack;
    HK_UNROLL
    for (int i = 0; i < Size; ++i) pack.set(i, sums[i]);
    pack.store(row + column);
  }

  // The whole warp calls this together, and stays until its longest range is done.
  __device__ void gather(const Spmm<S>& a, Range range) {
    const int lanes_per_row = layout.lanes_per_row, member = threadIdx.x & (lanes_per_row - 1);
    const auto gate = Gated && is_active ? load(a.gate[range.row]) : Pack<S, Size>{};
    const auto* x = reinterpret_cast<const char*>(a.x.data + (is_active ? column : 0));
    const RowBytes<Size> row_bytes = a.x.stride * sizeof(S);
    const T* head_values =
        HasHeads && is_active ? a.values + column / int(a.width / a.heads) : a.values;
    int remaining = range.end - range.begin;
    int64_t index = range.begin + member;
    for (Entry<S, HasHeads> next(a, index, member < remaining); ballot(remaining > 0);
         remaining -= lanes_per_row) {
      Entry<S, HasHeads> entry = next;
      next = Entry<S, HasHeads>(a, index += lanes_per_row, member + lanes_per_row < remaining);
      require(member >= remaining || uint32_t(entry.column) < a.x_rows, "an index is out of range");
      if (a.column_mask && entry.column >= 0 && !a.column_mask[entry.column])
        entry = Entry<S, HasHeads>(a, 0, false);
      const int count = minimum(remaining, lanes_per_row);
      int lane = lane_index() - member + group_index;
#pragma unroll 1
      for (int first = 0; ballot(first < count); first += Depth * group_count) {
        Pack<S, Size> rows[Depth];
        int32_t sources[Depth];
        T values[Depth];
        HK_UNROLL
        for (int i = 0; i < Depth; ++i, lane += group_count) {
          sources[i] = shuffle(entry.column, lane);
          const auto value = shuffle(entry.value, lane);
          if constexpr (HasHeads) {
            values[i] = sources[i] >= 0 ? head_values[value * a.heads] : 0;
          } else {
            values[i] = value;
          }
          const auto* row =
              reinterpret_cast<const S*>(x + uint64_t(uint32_t(sources[i])) * row_bytes);
          rows[i] = sources[i] >= 0 ? Pack<S, Size>::load(row) : Pack<S, Size>{};
        }
        HK_UNROLL
        for (int i = 0; i < Depth; ++i) {
          HK_UNROLL
          for (int j = 0; j < Size; ++j) {
            sums[j] += values[i] *
                       (Gated ? leaky_relu_slope(rows[i][j] + gate[j], T(a.slope)) : rows[i][j]);
          }
        }
      }
    }
  }

  // Adds up the groups, and returns whether this lane should write the result.
  __device__ bool reduce_groups() {
    for (int bit = layout.group_size; bit < layout.lanes_per_row; bit *= 2) {
      HK_UNROLL
      for (int i = 0; i < Size; ++i) sums[i] += __shfl_xor_sync(all_lanes, sums[i], bit);
    }
    return is_active && group_index == 0;
  }

  // Writes the row's outputs, and returns this lane's part of its dot product.
  __device__ T finish_row(const Spmm<S>& a, int64_t row, T addend_scale) {
    if (a.product) store(a.product[row]);
    const auto dot_operand = a.dot_operand ? load(a.dot_operand[row]) : Pack<S, Size>{};
    const T scale = T(*a.scale);
    T dot = 0;
    HK_UNROLL
    for (int i = 0; i < Size; ++i) dot += sums[i] * dot_operand[i], sums[i] *= scale;
    if (a.addend && is_row_selected(a, row)) add(addend_scale, a.addend[row]);
    store(a.out[row]);
    return dot;
  }
};

template <class S, int Size, bool Gated, int Depth, bool HasHeads>
__global__ void __launch_bounds__(spmm_block_size, 8) sum_segments(Spmm<S> a, int group_size) {
  const int64_t index = warp_index();
  if (index >= a.nonzeros / a.segment_size) return;
  const Range segment = get_segment(
      a, index, [](int64_t count, auto has_passed) { return search_with_warp(count, has_passed); });
  for (int column = 0; segment.row >= 0 && column < a.width; column += group_size * Size) {
    LaneSums<S, Size, Gated, Depth, HasHeads> lane({group_size, warp_size}, column, a.width);
    lane.gather(a, segment);
    if (lane.reduce_groups()) lane.store(a.segment_sums[index]);
  }
}

template <class S, int Size, bool Gated, int Depth, bool HasHeads>
__global__ void __launch_bounds__(spmm_block_size, 8) sum_rows(Spmm<S> a, LaneLayout layout) {
  const int64_t row_index = thread_index() >> (__ffs(layout.lanes_per_row) - 1);
  const int member = threadIdx.x & (layout.lanes_per_row - 1);
  // Lanes past the last row still join the shuffles, with no columns.
  const bool is_inside = row_index < a.rows;
  const int64_t row = minimum(row_index, a.rows - 1);
  require(has_valid_offsets(a, row) && spans_all_entries(a),
          "offsets must increase from 0 to the entry count");
  Real<S> dot = 0, addend_scale = a.addend_scale ? *a.addend_scale[row] : 0;
  if (a.addend_terms) {
    for (int64_t e = a.offsets[row] + member; e < a.offsets[row + 1]; e += layout.lanes_per_row) {
      addend_scale += a.addend_terms[e];
    }
    addend_scale = group_sum(addend_scale, layout.lanes_per_row);
  }
  for (int column = 0; column < a.width; column += layout.group_size * Size) {
    LaneSums<S, Size, Gated, Depth, HasHeads> lane(layout, column, is_inside * a.width);
#pragma unroll 1
    for (bool is_tail = false;; is_tail = true) {
      const RowParts parts(a, row);
#pragma unroll Depth
      for (int64_t index = parts.first + lane.group_index;
           is_tail && lane.is_active && index < parts.last; index += lane.group_count) {
        lane.add(1, a.segment_sums[index]);
      }
      const bool has_tail = ballot(!is_tail && parts.is_split());
      lane.gather(a, is_tail ? parts.tail : parts.head);
      if (!has_tail) break;
    }
    if (lane.reduce_groups()) dot += lane.finish_row(a, row, addend_scale);
  }
  if (!a.dot_operand) return;
  dot = group_sum(dot, layout.group_size);
  if (is_inside && member == 0) a.dots[row] = dot;
}

template <class S, int Size, bool Gated, int Depth = 4, bool HasHeads = false>
void multiply(const Spmm<S>& a, const Context& context) {
  // With at least `Depth` lanes a group, one round of gathers stays within the loaded entries.
  const int group = group_size(maximum<int64_t>(a.width / Size, Depth));
  const int64_t mean_length = a.nonzeros / maximum<int64_t>(a.rows, 1);
  const int lanes_per_row = group_size(maximum<int64_t>(
      group, a.lanes_per_row ? a.lanes_per_row : group * (mean_length / (2 * Depth))));
  const auto count_blocks = [](int64_t threads) { return ceil_div(threads, spmm_block_size); };
  launch(sum_segments<S, Size, Gated, Depth, HasHeads>, context,
         count_blocks(a.nonzeros / a.segment_size * warp_size), spmm_block_size, 0, a, group);
  launch(sum_rows<S, Size, Gated, Depth, HasHeads>, context, count_blocks(a.rows * lanes_per_row),
         spmm_block_size, 0, a, LaneLayout{group, lanes_per_row});
}

}  // namespace

template <class S>
void execute(const Spmm<S>& a, const Context& context) {
  constexpr int size = widest_pack<S>;
  const bool is_packed = a.x.stride * sizeof(S) <= UINT32_MAX &&
                         is_packable<size>(a.width / maximum<int64_t>(a.heads, 1), a.x, a.addend,
                                           a.gate, a.dot_operand, a.segment_sums, a.product, a.out);
  if (a.heads > 0) {
    (is_packed ? multiply<S, size, false, 4, true> : multiply<S, 1, false, 8, true>)(a, context);
  } else if (!is_packed) {
    (a.gate ? multiply<S, 1, true, 8> : multiply<S, 1, false, 8>)(a, context);
  } else if (a.gate) {
    multiply<S, size, true>(a, context);
  } else {
    (a.gather_depth == 8 ? multiply<S, size, false, 8> : multiply<S, size, false>)(a, context);
  }
}

}  // namespace hk::cuda

HK_EXPORT_STORED(Spmm)
