// A group of lanes takes a row or a segment: consecutive lanes read the heads of one entry, and
// then those of the next. A first launch reduces the segments of long rows. The second reduces each
// row, writes the entries outside its segments, and replaces the segments' totals by the row's. The
// third writes the segments.
#include "cuda/warp.cuh"
#include "edge_softmax/math.h"
#include "spmm/math.h"

namespace hk::cuda {
namespace {

// One lane of a group. Both sizes are powers of two.
template <class S>
struct SoftmaxLane {
  using T = Real<S>;
  using Totals = SoftmaxTotals<T>;
  const EdgeSoftmax<S>& a;
  int head_lanes, group;
  int64_t head;
  int position, step;  // among the group's entries, and their number
  Totals totals;

  __device__ SoftmaxLane(const EdgeSoftmax<S>& a, int head_lanes, int group, int64_t first_head)
      : a(a),
        head_lanes(head_lanes),
        group(group),
        head(first_head + (threadIdx.x & (head_lanes - 1))),
        position((threadIdx.x & (group - 1)) / head_lanes),
        step(group / head_lanes) {}

  // Calls body(index) on this lane's elements in some rows of an array with a column for each head.
  template <class Body>
  __device__ void for_each(int64_t begin, int64_t end, Body body) const {
    if (head >= a.heads) return;
    for (int64_t row = begin + position; row < end; row += step) body(row * a.heads + head);
  }

  __device__ Totals* get_segment_totals() const {
    return reinterpret_cast<Totals*>(a.segment_totals);
  }

  // The side with the larger maximum keeps its scale, so one exponential suffices.
  __device__ void add_totals(Totals other) {
    const bool is_larger = other.max > totals.max;
    const Totals high = is_larger ? other : totals, low = is_larger ? totals : other;
    const T scale = high.compute_weight(low.max);
    totals = {high.max, high.sum + scale * low.sum, high.dot + scale * low.dot};
  }

  __device__ void add_entries(Range range) {
    for_each(range.begin, range.end, [&](int64_t i) {
      // A score of +inf makes its row NaN, as in torch.softmax.
      const T score = widen(a.scores[i]), weight = score == infinity<T> ? score - score : 1;
      add_totals({score, weight, a.grad ? widen(a.grad[i]) : 0});
    });
  }

  // The whole warp calls this together.
  __device__ void reduce_group() {
    for (int bit = head_lanes; bit < group; bit *= 2) {
      const auto exchange = [&](T x) { return __shfl_xor_sync(all_lanes, x, bit); };
      add_totals({exchange(totals.max), exchange(totals.sum), exchange(totals.dot)});
    }
  }

  __device__ void write_entries(Range range) const {
    const SoftmaxFormula<T> formula(totals);
    for_each(range.begin, range.end, [&](int64_t i) {
      const T weight = totals.compute_weight(widen(a.scores[i]));
      a.out[i] = narrow<S>(a.grad ? formula.compute_gradient(weight, widen(a.grad[i]))
                                  : formula.compute_probability(weight));
    });
  }
};

template <class S, bool WritesEntries>
__global__ void HK_BLOCK_BOUNDS visit_softmax_segments(EdgeSoftmax<S> a, int head_lanes) {
  const int64_t index = warp_index();
  if (index >= a.nonzeros / a.segment_size) return;
  const Range segment = get_segment(
      view_rows(a, a.segment_size), index,
      [](int64_t count, auto has_passed) { return search_with_warp(count, has_passed); });
  for (int64_t head = 0; segment.row >= 0 && head < a.heads; head += head_lanes) {
    SoftmaxLane<S> lane(a, head_lanes, warp_size, head);
    auto* stored = lane.get_segment_totals() + index * a.heads;
    if constexpr (WritesEntries) {
      if (lane.head < a.heads) lane.totals = stored[lane.head];
      lane.write_entries(segment);
    } else {
      lane.add_entries(segment);
      lane.reduce_group();
      if (lane.head < a.heads && lane.position == 0) stored[lane.head] = lane.totals;
    }
  }
}

template <class S>
__global__ void HK_BLOCK_BOUNDS normalize_rows(EdgeSoftmax<S> a, int head_lanes, int group) {
  const int64_t row = thread_index() >> (__ffs(group) - 1);
  require(
      spans_all_entries(view_rows(a)) && (row >= a.rows || has_valid_offsets(view_rows(a), row)),
      "offsets must increase from 0 to the entry count");
  if (a.rows == 0) return;
  const RowParts parts(view_rows(a, a.segment_size), minimum(row, a.rows - 1));
  for (int64_t head = 0; head < a.heads; head += head_lanes) {
    // Lanes past the last row still join the shuffles, with no heads.
    SoftmaxLane<S> lane(a, head_lanes, group, row < a.rows ? head : a.heads);
    auto* stored = lane.get_segment_totals();
    lane.add_entries(parts.head), lane.add_entries(parts.tail);
    lane.for_each(parts.first, parts.last, [&](int64_t i) { lane.add_totals(stored[i]); });
    lane.reduce_group();
    lane.for_each(parts.first, parts.last, [&](int64_t i) { stored[i] = lane.totals; });
    lane.write_entries(parts.head), lane.write_entries(parts.tail);
  }
}

}  // namespace

template <class S>
void execute(const EdgeSoftmax<S>& a, const Context& context) {
  const int64_t row_count = maximum<int64_t>(a.rows, 1);
  const int64_t segment_threads = a.nonzeros / a.segment_size * warp_size;
  // About four entries of an average row for each lane.
  const int head_lanes = group_size(a.heads);
  const int group = group_size(head_lanes * maximum<int64_t>(a.nonzeros / row_count / 4, 2));
  launch_threads(visit_softmax_segments<S, false>, context, segment_threads, a, head_lanes);
  launch_threads(normalize_rows<S>, context, row_count * group, a, head_lanes, group);
  launch_threads(visit_softmax_segments<S, true>, context, segment_threads, a, head_lanes);
}

}  // namespace hk::cuda

HK_EXPORT_STORED(EdgeSoftmax)
