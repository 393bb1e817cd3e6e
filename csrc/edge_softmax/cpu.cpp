// A vector holds the heads of several consecutive entries, so each lane stays with one head and a
// row is read in order. The lanes of a head are combined once for each row.
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "cpu/vector_math.h"
// After the vector functions, which it calls.
#include "edge_softmax/math.h"
#include "indices/kernel.h"

namespace hk::HK_BACKEND {
namespace {

// In vectors. The weights of a row's first block are kept between the passes, and each block is
// summed separately, which bounds the rounding error of long rows.
constexpr int block_size = 256;

// How the lanes divide into entries of `head_count` heads, at most one for each lane.
template <class T>
struct LaneLayout {
  int lane_count, round_count = 0;
  LaneIndices<T> partners[4];  // in each round of a butterfly over the entries

  explicit LaneLayout(int head_count) : lane_count(head_count) {
    for (; 2 * lane_count <= lanes<T>; lane_count *= 2, ++round_count) {
      for (int lane = 0; lane < lanes<T>; ++lane) {
        const int partner = lane + (lane / lane_count % 2 ? -lane_count : lane_count);
        partners[round_count][lane] = partner % lanes<T>;
      }
    }
  }

  template <class Combine>
  HK_INLINE Vector<T> reduce_entries(Vector<T> v, Combine combine) const {
    for (int round = 0; round < round_count; ++round)
      v = combine(v, permute_lanes(v, partners[round]));
    return v;
  }
};

// The heads from `first_head` on that fit in a vector, for the rows in [begin, end).
template <bool HasGrad, class S, class T = Real<S>>
__attribute__((flatten)) void normalize_rows(const EdgeSoftmax<S> a, int64_t first_head,
                                             int64_t begin, int64_t end) {
  using V = Vector<T>;
  const int head_count = minimum<int64_t>(a.heads - first_head, lanes<T>);
  const bool has_all_heads = head_count == a.heads;
  const LaneLayout<T> layout(has_all_heads ? head_count : lanes<T>);
  const int lane_count = has_all_heads ? layout.lane_count : head_count;
  const int64_t step = has_all_heads ? lane_count : a.heads;
  // Masked moves are slow. A whole vector is read wherever it lies within these rows, and written
  // there if its excess lanes will be overwritten.
  const int64_t limit = a.offsets[end] * a.heads - lanes<T>;
  const auto add = [](V x, V y) { return x + y; };
  V weights[block_size];
  for (int64_t row = begin; row < end; ++row) {
    const int64_t start = a.offsets[row] * a.heads + first_head,
                  stop = a.offsets[row + 1] * a.heads;
    if (start >= stop) continue;
    const auto count_lanes = [&](int64_t i) { return int(minimum<int64_t>(stop - i, lane_count)); };
    const auto read = [&](const S* array, int64_t i, T padding) {
      const V v = i <= limit ? load(array + i) : load(array + i, count_lanes(i));
      return lane_indices<T>() < count_lanes(i) ? v : broadcast(padding);
    };
    const auto read_scores = [&](int64_t i) { return read(a.scores, i, -infinity<T>); };

    SoftmaxTotals<V> totals;
    for (int64_t i = start; i < stop; i += step) totals.max = maximum(totals.max, read_scores(i));
    totals.max = layout.reduce_entries(totals.max, [](V x, V y) { return maximum(x, y); });
    for (int64_t i = start; i < stop;) {
      V sum{}, dot{};
      const bool is_first_block = i == start;
      for (int j = 0; j < block_size && i < stop; ++j, i += step) {
        const V weight = totals.compute_weight(read_scores(i));
        if (is_first_block) weights[j] = weight;
        sum += weight;
        if (HasGrad) dot += weight * read(a.grad, i, 0);
      }
      totals.sum += sum, totals.dot += dot;
    }
    totals.sum = layout.reduce_entries(totals.sum, add);
    if (HasGrad) totals.dot = layout.reduce_entries(totals.dot, add);

    const SoftmaxFormula<V> formula(totals);
    for (int64_t i = start, j = 0; i < stop; i += step, ++j) {
      const V weight = j < block_size ? weights[j] : totals.compute_weight(read_scores(i));
      const V result = HasGrad ? formula.compute_gradient(weight, read(a.grad, i, 0))
                               : formula.compute_probability(weight);
      if (has_all_heads ? i <= limit : lane_count == lanes<T>) {
        store(a.out + i, result);
      } else {
        store(a.out + i, result, count_lanes(i));
      }
    }
  }
}

}  // namespace

template <class S>
void execute(const EdgeSoftmax<S>& a, const Context& context) {
  if (a.offsets[0] != 0 || a.offsets[a.rows] != a.nonzeros)
    throw_invalid_offset_range(a.offsets[0], a.offsets[a.rows], a.nonzeros);
  run<Backend::HK_BACKEND>(
      CheckIndices<int64_t>{"offsets", a.offsets, a.rows + 1, a.nonzeros + 1, true}, context);
  const auto normalize = a.grad ? normalize_rows<true, S> : normalize_rows<false, S>;
  const int64_t row_size = 32 + a.nonzeros / maximum<int64_t>(a.rows, 1) * a.heads;
  parallel_for(context, a.rows, get_grain_size(row_size), [&](int64_t begin, int64_t end) {
    for (int64_t head = 0; head < a.heads; head += lanes<Real<S>>) normalize(a, head, begin, end);
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(EdgeSoftmax)
