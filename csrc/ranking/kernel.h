// Scores of user-item pairs, and losses on those scores. Each also gives its derivatives, a few
// numbers per pair, so the backward pass needs only sparse products.
#pragma once

#include "common/backend.h"

namespace hk {

// `lorentz` and `lorentz_sq` are the negated distance between exp₀ of the rows, and its square. For
// the rest the rows are the space coordinates of points, and `points` is not negated.
HK_ENUM(Score, dot, cosine, lorentz, lorentz_sq, lorentz_points, lorentz_points_sq, points);

// item_idx[r] = pos_idx[r], then the `count` indices of neg_idx[r]. All three inputs are checked
// against the table sizes: the CPU throws std::out_of_range, and CUDA stops the device.
template <class Index>
struct PackPairs {
  const int64_t* user_idx;
  Matrix<const int64_t> pos_idx;
  Matrix<const Index> neg_idx;
  int64_t rows, count, user_count, item_count;
  Matrix<int32_t> item_idx;
};

// Pair (r, c) is users[user_idx[r]] with items[item_idx[r][c]]. Without indices it is users[r]
// with items[c], and the dot products are given rather than gathered: in `out` and the squares.
//
// The gradient of a pair's score is user_own · user + cross · item for the user, and
// item_own · item + cross · user for the item. For a near pair of float32 or float64 rows those
// terms would cancel. It gets cross = 0 and both own terms = `near_marker` (score.h), a negligible
// number that carries the pair's weight through any scaling or transposition to NearGradients.
template <class S>
struct PairScores {
  using T = Real<S>;
  Score score;
  Number<T> k;
  Matrix<const S> users, items;
  const int64_t* user_idx;
  Matrix<const int32_t> item_idx;
  const T *user_squares, *item_squares;
  int64_t rows, columns, width;
  T* out;  // rows × columns
  Matrix<T>
      derivatives;  // optional, but not for Score::dot: cross, user_own and item_own, like `out`
};

// The gradients of both whole tables, from the scaled derivatives of PairScores with indices. Each
// thread adds into its own range of rows, in the order of the pairs.
template <class T>
struct ScatterPairs {
  static constexpr bool cpu_only = true;
  Matrix<const T> users, items;
  const int64_t* user_idx;
  Matrix<const int32_t> item_idx;
  const T *cross, *user_own, *item_own;  // the last two are null for Score::dot
  int64_t rows, columns, user_count, item_count, width;
  Matrix<T> grad_users, grad_items;
};

// Adds to `out`, the gradient of `own`, the terms of the near pairs, computed in float64 from the
// difference of the two rows. The pairs are the entries of a matrix whose rows index `own` and
// whose columns index `other`, or the reverse if `transposed`.
template <class T>
struct NearGradients {
  Score score;
  Number<T> k;
  Matrix<const T> own, other;
  const T *cross, *own_terms;  // the scaled derivatives of each entry
  int64_t rows, entries, own_count, width;
  const int64_t* offsets;      // null if the rows are equally long
  const int32_t* columns;      // null for a dense matrix
  const int64_t* row_indices;  // CPU only, and optional: the table row of each row
  bool transposed;             // on CUDA, only for a dense matrix
  Matrix<T> out;
};

// Rejects tables of points on the hyperboloid, which the Lorentz scores would misread as tangents.
// The CPU throws std::invalid_argument; CUDA stops the device.
template <class S>
struct CheckTangents {
  Matrix<const S> users, items;
  int64_t user_count, item_count, width;
  Number<Real<S>> k;
};

[[noreturn]] void throw_invalid_argument(const char* message);

HK_ENUM(Loss, margin, bpr, softmax);

// out[r] = the loss of one positive score against a row of negative ones. The scores are
// overwritten with the gradient of Σ weight[r] · out[r]. A negative with the item index of the
// row's positive is excluded: it adds nothing, and a mean does not count it.
template <class T>
struct ScoreLoss {
  Loss loss;
  double margin;
  Number<T> temperature;
  Matrix<T> positive, negative;
  Matrix<const int32_t> positive_idx, negative_idx;
  Matrix<const T> weight;
  int64_t rows, columns;
  T* out;
  T* score_terms;  // optional: each row's Σ score · gradient
};

}  // namespace hk
