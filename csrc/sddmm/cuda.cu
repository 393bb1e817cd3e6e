// Each lane owns one pair of rows. A group of lanes reads its members' rows in 16-byte packs,
// several pairs at a time, and hands each product to its owner.
//
// In the edge loss a warp takes a row or a segment, 32 entries at a time. Each lane evaluates its
// own entry, and the groups then add up the weighted items, which are still in the cache.
#include "cuda/warp.cuh"
#include "sddmm/math.h"
#include "spmm/math.h"

namespace hk::cuda {
namespace {

constexpr int gather_depth = 4;
constexpr int edge_block_size = 64;  // few warps wait for the longest row of their block

// Two packs a lane need half the shuffles of one.
template <int Size>
int choose_group_size(int64_t width) {
  return group_size(maximum<int64_t>(width / (2 * Size), gather_depth));
}

__device__ void require_valid_row(const Pattern& a, int64_t row) {
  require(
      spans_all_entries(view_rows(a)) && (row >= a.rows || has_valid_offsets(view_rows(a), row)),
      "offsets must increase from 0 to the entry count");
}

__device__ int32_t read_column(const Pattern& a, int64_t entry) {
  const int32_t column = load_streaming(a.columns + entry);
  require(uint32_t(column) < a.column_count, "an index is out of range");
  return column;
}

// The dot product of this lane's rows, which start at the given indices of `left` and `right`.
// Only the first `member_count` lanes of each group get a result, but all must pass valid rows.
template <int Size, class S, class T = Real<S>>
__device__ T multiply_rows(const S* left, int64_t left_index, const S* right, int64_t right_index,
                           int64_t width, int group, int member_count) {
  const int member = threadIdx.x & (group - 1);
  T result = 0;
#pragma unroll 1
  for (int first = 0; first < member_count; first += gather_depth) {
    const S *x[gather_depth], *y[gather_depth];
    T dots[gather_depth] = {};
    HK_UNROLL
    for (int i = 0; i < gather_depth; ++i) {
      x[i] = left + shuffle(left_index, first + i, group);
      y[i] = right + shuffle(right_index, first + i, group);
    }
#pragma unroll 1
    for (int64_t column = member * Size; column < width; column += group * Size) {
      Pack<S, Size> u[gather_depth], v[gather_depth];
      HK_UNROLL
      for (int i = 0; i < gather_depth; ++i)
        v[i] = Pack<S, Size>::load(y[i] + column), u[i] = Pack<S, Size>::load(x[i] + column);
      HK_UNROLL
      for (int i = 0; i < gather_depth; ++i) {
        HK_UNROLL
        for (int j = 0; j < Size; ++j) dots[i] += u[i][j] * v[i][j];
      }
    }
    for (int bit = 1; bit < group; bit *= 2) {
      HK_UNROLL
      for (int i = 0; i < gather_depth; ++i) dots[i] += __shfl_xor_sync(all_lanes, dots[i], bit);
    }
    HK_UNROLL
    for (int i = 0; i < gather_depth; ++i) result = member == first + i ? dots[i] : result;
  }
  return result;
}

// The row of each lane's entry, for entries that ascend with the lane. The warp finds the first,
// and each lane goes on from there by exponential search.
__device__ int64_t find_row(const Pattern& a, int64_t entry) {
  const int64_t *row_ends = a.offsets + 1, first_entry = shuffle(entry, 0);
  const int64_t first =
      search_with_warp(a.rows - 1, [&](int64_t row) { return row_ends[row] > first_entry; });
  int64_t count = 1;
  while (first + count < a.rows && row_ends[first + count - 1] <= entry) count *= 2;
  return first + find_first(minimum(count, a.rows - first) - 1,
                            [&](int64_t i) { return row_ends[first + i] > entry; });
}

template <class S, int Size>
__global__ void __launch_bounds__(block_size, 2) multiply_entries(Sddmm<S> a, int group) {
  require_valid_row(a.pattern, thread_index());
  const int64_t pair_count = a.pattern.nonzeros * a.heads;
  if (warp_index() * warp_size >= pair_count || a.pattern.rows == 0) return;
  const int64_t pair = minimum(thread_index(), pair_count - 1);
  const int64_t entry = a.heads == 1 ? pair : pair / a.heads;
  const int64_t head_start = (pair - entry * a.heads) * a.width;
  const int64_t right_index = read_column(a.pattern, entry) * a.right.stride + head_start;
  const int64_t left_index = find_row(a.pattern, entry) * a.left.stride + head_start;
  const auto dot = multiply_rows<Size>(a.left.data, left_index, a.right.data, right_index, a.width,
                                       group, group);
  if (thread_index() < pair_count) a.out[pair] = dot;
}

template <class T>
__global__ void gather_values(GatherValues<T> a) {
  const int64_t entry = thread_index();
  if (entry >= a.nonzeros) return;
  const int64_t source = a.order[entry];
  require(uint64_t(source) < uint64_t(a.nonzeros), "an index is out of range");
  const T scale = T(*a.scale);
  for (int64_t head = 0; head < a.heads; ++head)
    a.out[head][entry] = scale * a.values[source * a.heads + head];
}

template <class T>
__global__ void write_radial_terms(ComputeRadialTerms<T> a) {
  const int64_t row = thread_index();
  if (row < a.rows) a.out[row] = compute_radial_terms(a.norms[row], a.k);
}

// A warp's sums over some entries of one row. The user's gradient is summed in memory, at `out`,
// where each pack belongs to one lane of the first group.
template <class S, int Size>
struct EdgeSums {
  using T = Real<S>;
  T* out;
  int group;
  T loss = 0, grad_offset = 0;  // this lane's part
  bool is_initialized = false;

  __device__ int get_member() const { return threadIdx.x & (group - 1); }

  // Adds `sums` to the pack at `column`.
  __device__ void write(int64_t column, const T (&sums)[Size]) const {
    auto pack = is_initialized ? Pack<T, Size>::load(out + column) : Pack<T, Size>{};
    HK_UNROLL
    for (int j = 0; j < Size; ++j) pack.element[j] += sums[j];
    pack.store(out + column);
  }

  __device__ void add_items(const EdgeLoss<S>& a, int64_t row, int32_t item, T cross, T own,
                            int member_count) {
#pragma unroll 1
    for (int64_t first_column = 0; first_column < a.width; first_column += group * Size) {
      const int64_t column = first_column + get_member() * Size;
      const bool is_active = column < a.width;
      T sums[Size] = {};
#pragma unroll 1
      for (int first = 0; first < member_count; first += gather_depth) {
        Pack<S, Size> rows[gather_depth];
        T weights[gather_depth];
        HK_UNROLL
        for (int i = 0; i < gather_depth; ++i) {
          const int32_t source = shuffle(item, first + i, group);
          weights[i] = shuffle(cross, first + i, group);
          rows[i] = is_active && source >= 0 ? Pack<S, Size>::load(a.items[source] + column)
                                             : Pack<S, Size>{};
        }
        HK_UNROLL
        for (int i = 0; i < gather_depth; ++i) {
          HK_UNROLL
          for (int j = 0; j < Size; ++j) sums[j] += weights[i] * rows[i][j];
        }
      }
      for (int bit = group; bit < warp_size; bit *= 2) {
        HK_UNROLL
        for (int j = 0; j < Size; ++j) sums[j] += __shfl_xor_sync(all_lanes, sums[j], bit);
      }
      if (!is_active || lane_index() >= group) continue;
      if (a.score != Score::dot && member_count > 0) {
        const auto user = Pack<S, Size>::load(a.users[row] + column);
        HK_UNROLL
        for (int j = 0; j < Size; ++j) sums[j] += own * user[j];
      }
      write(column, sums);
    }
    is_initialized = true;
  }

  // The groups take the entries in turn, so a short range needs only their first members.
  __device__ void add_range(const EdgeLoss<S>& a, Range range) {
    const int shift = __ffs(group) - 1, group_count = warp_size >> shift;
    const int position = get_member() * group_count + (lane_index() >> shift);
#pragma unroll 1
    for (int64_t first = range.begin; first < range.end || !is_initialized; first += warp_size) {
      const int count = minimum<int64_t>(range.end - first, warp_size);
      const int member_count = (count * group + warp_size - 1) / warp_size;
      const int32_t item = position < count ? read_column(a.pattern, first + position) : -1;
      const T dot =
          multiply_rows<Size>(a.users[range.row], 0, a.items.data,
                              maximum(item, 0) * a.items.stride, a.width, group, member_count);
      EdgeFunction<T> result{};
      if (item >= 0) {
        const EdgeFormula<T> formula(a);
        const T offset = a.user_offsets[range.row];
        result = a.score == Score::dot
                     ? formula.compute_dot_logit(offset, dot)
                     : formula.compute_lorentz_logit(offset, dot, a.user_terms[range.row],
                                                     a.item_terms[item]);
        grad_offset += apply_softplus(result, a.factors ? a.factors[first + position] : T(1));
        loss += result.value;
        a.weights[first + position][0] = result.cross;
        if (a.score != Score::dot) a.weights[first + position][1] = result.item_own;
      }
      const T own = a.score == Score::dot ? 0 : group_sum(result.user_own);
      add_items(a, range.row, item, result.cross, own, member_count);
    }
  }

  __device__ void add_segments(const EdgeLoss<S>& a, int64_t first, int64_t last) {
    for (int64_t index = first + lane_index(); index < last; index += warp_size)
      loss += a.segment_sums[index][a.width], grad_offset += a.segment_sums[index][a.width + 1];
    if (first >= last || lane_index() >= group) return;
    for (int64_t column = get_member() * Size; column < a.width; column += group * Size) {
      T sums[Size] = {};
      HK_UNROLL_4
      for (int64_t index = first; index < last; ++index) {
        const auto pack = Pack<T, Size>::load(a.segment_sums[index] + column);
        HK_UNROLL
        for (int j = 0; j < Size; ++j) sums[j] += pack[j];
      }
      write(column, sums);
    }
  }

  __device__ void write_totals(T& loss_out, T& grad_offset_out) const {
    const T total_loss = group_sum(loss), total_grad = group_sum(grad_offset);
    if (lane_index() == 0) loss_out = total_loss, grad_offset_out = total_grad;
  }
};

template <class S, int Size>
__global__ void __launch_bounds__(edge_block_size, 6) sum_edge_segments(EdgeLoss<S> a, int group) {
  const int64_t index = warp_index();
  if (index >= a.pattern.nonzeros / a.segment_size) return;
  const Range segment = get_segment(
      view_rows(a.pattern, a.segment_size), index,
      [](int64_t count, auto has_passed) { return search_with_warp(count, has_passed); });
  if (segment.row < 0) return;
  EdgeSums<S, Size> sums{a.segment_sums[index], group};
  sums.add_range(a, segment);
  sums.write_totals(sums.out[a.width], sums.out[a.width + 1]);
}

template <class S, int Size>
__global__ void __launch_bounds__(edge_block_size, 6) sum_edge_rows(EdgeLoss<S> a, int group) {
  const int64_t row = warp_index();
  require_valid_row(a.pattern, row);
  if (row >= a.pattern.rows) return;
  EdgeSums<S, Size> sums{a.grad_users[row], group};
#pragma unroll 1
  for (bool is_tail = false;; is_tail = true) {
    const RowParts parts(view_rows(a.pattern, a.segment_size), row);
    if (is_tail) sums.add_segments(a, parts.first, parts.last);
    sums.add_range(a, is_tail ? parts.tail : parts.head);
    if (is_tail || !parts.is_split()) break;
  }
  sums.write_totals(a.losses[row], a.grad_offsets[row]);
}

template <class S, int Size>
void launch_sddmm(const Sddmm<S>& a, const Context& context) {
  launch_threads(multiply_entries<S, Size>, context,
                 maximum(a.pattern.nonzeros * a.heads, a.pattern.rows + 1), a,
                 choose_group_size<Size>(a.width));
}

template <class S, int Size>
void launch_edge_loss(const EdgeLoss<S>& a, const Context& context) {
  const auto launch_warps = [&](auto kernel, int64_t warp_count) {
    launch(kernel, context, ceil_div(warp_count * warp_size, edge_block_size), edge_block_size, 0,
           a, choose_group_size<Size>(a.width));
  };
  launch_warps(sum_edge_segments<S, Size>, a.pattern.nonzeros / a.segment_size);
  launch_warps(sum_edge_rows<S, Size>, maximum<int64_t>(a.pattern.rows, 1));
}

}  // namespace

template <class S>
void execute(const Sddmm<S>& a, const Context& context) {
  constexpr int size = widest_pack<S>;
  const bool is_packed = is_packable<size>(a.width, a.left, a.right);
  (is_packed ? launch_sddmm<S, size> : launch_sddmm<S, 1>)(a, context);
}

template <class T>
void execute(const GatherValues<T>& a, const Context& context) {
  launch_threads(gather_values<T>, context, a.nonzeros, a);
}

template <class T>
void execute(const ComputeRadialTerms<T>& a, const Context& context) {
  launch_threads(write_radial_terms<T>, context, a.rows, a);
}

template <class S>
void execute(const EdgeLoss<S>& a, const Context& context) {
  constexpr int size = widest_pack<S>;
  const bool is_packed = is_packable<size>(a.width, a.users, a.items, a.grad_users, a.segment_sums);
  (is_packed ? launch_edge_loss<S, size> : launch_edge_loss<S, 1>)(a, context);
}

}  // namespace hk::cuda

HK_EXPORT_STORED(Sddmm)
HK_EXPORT_FLOATS(GatherValues)
HK_EXPORT_FLOATS(ComputeRadialTerms)
HK_EXPORT_STORED(EdgeLoss)
