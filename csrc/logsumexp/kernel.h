// out[b,i] = log Σ_j exp(score(queries[b,i], keys[b,j]) / temperature), and its gradients.
//
// As in FlashAttention, scores exist only one tile at a time. The forward pass keeps each query's
// largest score and the sum of its exponentials, and the backward pass computes the scores again,
// unless the CPU has `kept_terms`.
// A Lorentz score is a function of the tangents' dot product and of a few numbers for each row, so
// the tables are never mapped to points.
#pragma once

#include "common/backend.h"
#include "ranking/kernel.h"

namespace hk {

// For a tangent u, with n = ‖u‖/√k, the point at curvature -1 is (1 + height, scale · u).
template <class R>
struct RowTerms {
  R scale, height;
  R log_scale_slope, height_slope;  // the gradients of log(scale) and of height are these times u
};

// A query's Σ_j exp(score / temperature) is exp(max_score / temperature) · sum. The two stay apart
// because a large logit would absorb log(sum).
template <class R>
struct Normalizer {
  R max_score, sum;
};

// The queries or the keys. Its rows are split into `parts` ranges, so that a small batch has enough
// tasks. Each part of one table gives a partial result for every row of the other.
template <class T>
struct ScoredTable {
  Strided<T> rows;  // batch × count × width, with a column step of 1
  int64_t count, parts;
  T* terms;     // batch × count RowTerms for a Lorentz score, which the forward pass writes
  T* gradient;  // backward: the other table's parts × batch × count × width

  constexpr Matrix<const T> get_matrix(int64_t batch_index) const {
    return {rows.data + batch_index * rows.batch_step, rows.row_step};
  }
  constexpr int64_t get_part_begin(int64_t part) const { return count * part / parts; }
};

template <class T>
struct MatmulLogSumExp {
  // A dot score may ask for both passes at once, if it knows `grad` in advance. The CPU then keeps
  // the terms of a few queries with all keys and computes them only once, so keys.parts must be 1.
  bool forward, backward;
  Score score;  // dot, lorentz or lorentz_sq
  double k;
  Number<T> temperature;
  int64_t batch, width;
  ScoredTable<T> queries, keys;
  T* normalizers;          // batch × queries Normalizers, which the forward pass writes
  T* partial_normalizers;  // forward: workspace for keys.parts times as many
  T* out;                  // forward: batch × queries
  const T* grad;           // backward: the gradient of `out`
  T* temperature_terms;    // backward: keys.parts × batch × queries terms of its gradient
  // Null, or batch × queries × (keys + 1) numbers that the CPU's forward pass writes for its
  // backward pass, in a layout of its own: each softmax term times its score's slope, and each
  // query's sum of terms times scores. keys.parts must be 1, and queries.parts the same in both
  // passes.
  T* kept_terms;
};

}  // namespace hk
