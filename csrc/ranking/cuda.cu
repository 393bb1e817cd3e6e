// pair_scores: each thread owns a pair. A group of lanes reads the rows of its members' pairs one
// after another, coalesced, and then every thread turns its own products into a score.
// score_loss: a group of lanes shares a row.
// near_gradients: a warp scans the entries of one row of the gradient. Each lane with a marked
// entry computes its terms, and then the warp adds those pairs in order.
#include "cuda/warp.cuh"
#include "ranking/loss.h"
#include "ranking/points.h"
#include "ranking/score.h"

namespace hk::cuda {
namespace {

template <int Size, class S, class T = Real<S>>
__device__ Pair<T> gather_products(const PairScores<S>& a, int64_t user, int64_t item, int group) {
  const int member = threadIdx.x % group;
  T lane_xx = 0, lane_yy = 0, lane_xy = 0;
  for (int iteration = 0; iteration < group; ++iteration) {
    const S *x = a.users[shuffle(user, iteration, group)],
            *y = a.items[shuffle(item, iteration, group)];
    T xx = 0, yy = 0, xy = 0;
    for (int64_t offset = member * Size; offset < a.width; offset += group * Size) {
      const auto u = Pack<S, Size>::load(x + offset), v = Pack<S, Size>::load(y + offset);
      HK_UNROLL
      for (int i = 0; i < Size; ++i) xx += u[i] * u[i], yy += v[i] * v[i], xy += u[i] * v[i];
    }
    xy = group_sum(xy, group);
    if (a.score != Score::dot) xx = group_sum(xx, group), yy = group_sum(yy, group);
    if (member == iteration) lane_xx = xx, lane_yy = yy, lane_xy = xy;
  }
  return make_pair_products(lane_xx, lane_yy, lane_xy);
}

template <bool WithDerivatives, bool IsExact, class S, class R>
__device__ void write_score(const PairScores<S>& a, int64_t index, const Pair<R>& pair) {
  ScoreResult<R> result = compute_score_result<WithDerivatives>(a.score, pair, *a.k);
  if constexpr (WithDerivatives && IsExact) mark_near_pairs<S>(result, pair);
  a.out[index] = result.score;
  HK_UNROLL
  for (int j = 0; j < 3 * WithDerivatives; ++j) a.derivatives[j][index] = result.derivatives[j];
}

template <class S, bool WithDerivatives>
__global__ void HK_BLOCK_BOUNDS score_pairs(PairScores<S> a, int group, bool packed) {
  const int64_t count = a.rows * a.columns, index = minimum(thread_index(), count - 1);
  const int64_t row = index / a.columns, column = index % a.columns;
  const int64_t user = a.user_idx ? a.user_idx[row] : row;
  const int64_t item = a.user_idx ? a.item_idx[row][column] : column;
  Pair<Real<S>> pair;
  if (a.user_idx) {
    pair = packed ? gather_products<widest_pack<S>>(a, user, item, group)
                  : gather_products<1>(a, user, item, group);
  }
  if (thread_index() >= count) return;
  if (!a.user_idx)
    pair = make_pair_products(a.user_squares[row], a.item_squares[column], a.out[index]);
  if (a.score >= Score::lorentz && needs_exact_pair(a.score, pair, *a.k)) {
    write_score<WithDerivatives, true>(a, index,
                                       compute_exact_pair(a.users[user], a.items[item], a.width));
  } else {
    write_score<WithDerivatives, false>(a, index, pair);
  }
}

template <class T>
struct Gaps {
  T* negative;
  int64_t columns;
  T positive;
  int group;

  __device__ T gap(int64_t offset) const { return negative[offset] - positive; }
  __device__ int exclude(const int32_t* indices, int32_t item) const {
    int count = 0;
    for (int64_t column = threadIdx.x % group; column < columns; column += group) {
      if (indices[column] == item) negative[column] = -infinity<T>, ++count;
    }
    return group_sum(count, group);
  }
  __device__ T find_max() const {
    T max_gap = 0;
    for (int64_t offset = threadIdx.x % group; offset < columns; offset += group)
      max_gap = maximum(max_gap, gap(offset));
    return butterfly(max_gap, 1, group, [](T p, T q) { return maximum(p, q); });
  }
  template <bool Store = false, class Function>
  __device__ T sum(Function f) const {
    T total = 0;
    for (int64_t offset = threadIdx.x % group; offset < columns; offset += group) {
      const T value = f(gap(offset));
      if (Store) negative[offset] = value;
      total += value;
    }
    return group_sum(total, group);
  }
  template <class Function>
  __device__ T store(Function f) const {
    return sum<true>(f);
  }
  __device__ void scale(T factor) const {
    for (int64_t offset = threadIdx.x % group; offset < columns; offset += group)
      negative[offset] *= factor;
  }
};

template <class T>
__global__ void loss_rows(ScoreLoss<T> a, int group) {
  // A group past the last row still joins the shuffles, with no columns.
  const bool inside = thread_index() / group < a.rows;
  const int64_t row = inside ? thread_index() / group : 0;
  const Gaps<T> gaps{a.negative[row], inside ? a.columns : 0, inside ? *a.positive[row] : 0, group};
  __syncwarp();  // every member has read the positive score before one overwrites it
  const RowLoss<T> result = compute_row_loss(a, row, gaps);
  if (inside && threadIdx.x % group == 0) store_row_loss(a, row, result);
}

template <class Index>
__global__ void pack_pairs(PackPairs<Index> a) {
  const int64_t row = thread_index() / (a.count + 1), column = thread_index() % (a.count + 1);
  if (row >= a.rows) return;
  const int64_t item = column == 0 ? *a.pos_idx[row] : a.neg_idx[row][column - 1];
  require(
      uint64_t(item) < uint64_t(a.item_count) && uint64_t(a.user_idx[row]) < uint64_t(a.user_count),
      "an index is out of range");
  a.item_idx[row][column] = item;
}

template <class T>
__global__ void HK_BLOCK_BOUNDS add_near_gradients(NearGradients<T> a) {
  const int64_t row = warp_index();
  if (row >= a.own_count) return;
  const int64_t row_length = a.entries / a.rows, step = a.transposed ? row_length : 1;
  const int64_t first = a.transposed ? row : a.offsets ? a.offsets[row] : row * row_length;
  const int64_t count = a.transposed ? a.rows : a.offsets ? a.offsets[row + 1] - first : row_length;
  const T* x = a.own[row];
  for (int64_t start = 0; start < count; start += warp_size) {
    const int64_t position = start + lane_index(), entry = first + position * step;
    const bool is_near = position < count && is_marked(a.cross[entry], a.own_terms[entry]);
    int64_t other = 0;
    NearTerms<double> lane_terms{};
    if (is_near) {
      other = a.columns ? a.columns[entry] : position;
      lane_terms = compute_near_terms(a, compute_exact_pair(x, a.other[other], a.width),
                                      double(a.own_terms[entry]));
    }
    for (unsigned mask = ballot(is_near); mask; mask &= mask - 1) {
      const int lane = __ffs(mask) - 1;
      const NearTerms<double> terms{shuffle(lane_terms.own, lane), shuffle(lane_terms.other, lane),
                                    shuffle(lane_terms.delta, lane)};
      const T* y = a.other[shuffle(other, lane)];
      for (int64_t i = lane_index(); i < a.width; i += warp_size)
        a.out[row][i] += terms.combine(x[i], y[i]);
    }
  }
}

template <class S>
__global__ void check_tangents(CheckTangents<S> a) {
  if (threadIdx.x == 0) require(!contains_points(a), points_message);
}

}  // namespace

template <class Index>
void execute(const PackPairs<Index>& a, const Context& context) {
  launch_threads(pack_pairs<Index>, context, a.rows * (a.count + 1), a);
}

template <class T>
void execute(const NearGradients<T>& a, const Context& context) {
  if (a.entries > 0) launch_threads(add_near_gradients<T>, context, a.own_count * warp_size, a);
}

template <class S>
void execute(const PairScores<S>& a, const Context& context) {
  launch_threads(a.derivatives ? score_pairs<S, true> : score_pairs<S, false>, context,
                 a.rows * a.columns, a, group_size(a.width / 8),
                 is_packable<widest_pack<S>>(a.width, a.users, a.items));
}

template <class S>
void execute(const CheckTangents<S>& a, const Context& context) {
  launch(check_tangents<S>, context, 1, warp_size, 0, a);
}

template <class T>
void execute(const ScoreLoss<T>& a, const Context& context) {
  const int group = group_size(a.columns);
  launch_threads(loss_rows<T>, context, a.rows * group, a, group);
}

}  // namespace hk::cuda

HK_EXPORT(PackPairs<int32_t>)
HK_EXPORT(PackPairs<int64_t>)
HK_EXPORT_FLOATS(NearGradients)
HK_EXPORT_STORED(PairScores)
HK_EXPORT_STORED(CheckTangents)
HK_EXPORT_FLOATS(ScoreLoss)
