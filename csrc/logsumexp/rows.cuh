// What both CUDA kernels share: a block's task, and one pair's part in each pass.
//
// A block owns some rows of one table and visits one part of the other. In the backward pass the
// blocks that own queries and those that own keys run the same code, and each computes the scores
// again, so that no gradient needs an atomic sum.
#pragma once

#include "cuda/warp.cuh"
#include "logsumexp/math.h"

namespace hk::cuda {

// A key has maximum 0 and weight 1, so a pair's are the sum and the product of its rows' in either
// order. A row past the end has weight 0.
template <class T>
struct alignas(16) RowState {
  RowTerms<T> terms;
  T max_score, weight;
};

// The sums over the other table that a row's gradient needs beside the matrix product.
template <class T>
struct RowSums {
  T radial, score;
};

template <class T>
HK_INLINE int64_t count_query_tasks(const MatmulLogSumExp<T>& a, int task_rows) {
  return a.batch * a.keys.parts * ceil_div(a.queries.count, task_rows);
}

template <class T>
int64_t count_tasks(const MatmulLogSumExp<T>& a, int task_rows) {
  const int64_t key_tasks = a.batch * a.queries.parts * ceil_div(a.keys.count, task_rows);
  return count_query_tasks(a, task_rows) + (a.backward ? key_tasks : 0);
}

// One matrix of a batch.
template <class T>
struct TableView {
  Matrix<const T> rows;
  int64_t first_index;  // of row 0, in batch × count
  int end;
  bool is_queries;

  __device__ RowState<T> load_state(const MatmulLogSumExp<T>& a, int row, T logit_scale) const {
    if (row >= end) return {};
    const int64_t index = first_index + row;
    RowState<T> state{{}, 0, 1};
    if (a.score != Score::dot) {
      state.terms = get_record<RowTerms>(is_queries ? a.queries.terms : a.keys.terms, index);
    }
    if (is_queries && a.backward) {
      state.max_score = get_record<Normalizer>(a.normalizers, index).max_score;
      state.weight = compute_query_weight(a, index, logit_scale);
    }
    return state;
  }
};

template <class T>
struct Task {
  TableView<T> own, other;
  int own_begin, other_begin;
  int64_t first_partial;  // the index of the own table's row 0, in parts × batch × count

  __device__ Task(const MatmulLogSumExp<T>& a, unsigned index, int task_rows) {
    const unsigned query_tasks = count_query_tasks(a, task_rows);
    const bool owns_queries = index < query_tasks;
    if (!owns_queries) index -= query_tasks;
    const ScoredTable<T> own_table = owns_queries ? a.queries : a.keys;
    const ScoredTable<T> other_table = owns_queries ? a.keys : a.queries;
    const unsigned range_count = ceil_div(own_table.count, task_rows), batch = a.batch;
    const unsigned batch_index = index / range_count % batch, part = index / range_count / batch;
    own = {own_table.get_matrix(batch_index), batch_index * own_table.count, int(own_table.count),
           owns_queries};
    other = {other_table.get_matrix(batch_index), batch_index * other_table.count,
             int(other_table.get_part_begin(part + 1)), !owns_queries};
    own_begin = index % range_count * task_rows;
    other_begin = other_table.get_part_begin(part);
    first_partial = index / range_count * own_table.count;
  }

  __device__ T* get_gradient(const MatmulLogSumExp<T>& a, int row) const {
    return (own.is_queries ? a.queries.gradient : a.keys.gradient) +
           (first_partial + row) * a.width;
  }

  // Merges the normalizers of a group of lanes, and stores the result.
  __device__ void store_normalizer(const MatmulLogSumExp<T>& a, int row, Normalizer<T> normalizer,
                                   int group, T logit_scale) const {
    const auto get_larger = [](T x, T y) { return maximum(x, y); };
    raise_maximum(normalizer, butterfly(normalizer.max_score, 1, group, get_larger), logit_scale);
    normalizer.sum = group_sum(normalizer.sum, group);
    if (row < own.end && threadIdx.x % group == 0) {
      get_record<Normalizer>(a.partial_normalizers, first_partial + row) = normalizer;
    }
  }

  // Adds the sums of a group of lanes, stores the temperature's term, and returns the radial sum.
  __device__ T finish_sums(const MatmulLogSumExp<T>& a, int row, RowSums<T> sums, int group,
                           bool is_first_slice = true) const {
    const T score_sum = group_sum(sums.score, group);
    if (own.is_queries && is_first_slice && row < own.end && threadIdx.x % group == 0) {
      a.temperature_terms[first_partial + row] = -score_sum / T(*a.temperature);
    }
    return group_sum(sums.radial, group);
  }
};

template <bool IsLorentz, class T>
__device__ T compute_score(Score score, T dot_product, const RowState<T>& own,
                           const RowState<T>& other) {
  if constexpr (!IsLorentz) return dot_product;
  const LorentzPair<T> pair(dot_product, own.terms, other.terms);
  return pair.get_score(score, pair.compute_distance());
}

// The gradient of a pair's dot product. Adds the pair to the own row's `sums`.
template <bool IsLorentz, class T>
__device__ T compute_pair_gradient(Score score, T dot_product, const RowState<T>& own,
                                   const RowState<T>& other, T logit_scale, RowSums<T>& sums) {
  const T value = compute_score<IsLorentz>(score, dot_product, own, other);
  T gradient = compute_score_gradient(value, own.max_score + other.max_score,
                                      own.weight * other.weight, logit_scale);
  sums.score += gradient * value;
  if constexpr (IsLorentz) {
    const LorentzPair<T> pair(dot_product, own.terms, other.terms);
    gradient *= pair.compute_slope(score, pair.compute_distance());
    sums.radial += gradient * pair.get_radial_factor(own.terms, other.terms);
    gradient *= pair.scale;
  }
  return gradient;
}

}  // namespace hk::cuda
