// Dot products on the stored entries of a sparse matrix, and a loss on them.
//
// Each product is independent of the others, so the work is split by entry, however skewed the
// rows. The gradients are sparse products whose values are per-entry weights.
#pragma once

#include "common/backend.h"
#include "ranking/kernel.h"

namespace hk {

// The kernels check it: the CPU throws, and CUDA stops the device.
struct Pattern {
  const int64_t* offsets;  // rows + 1, ascending from 0 to `nonzeros`
  const int32_t* columns;  // in [0, column_count)
  int64_t rows, column_count, nonzeros;
};

// out[e][h] = left[r][h] · right[columns[e]][h], for entry e of row r. A row of either table is
// `heads` consecutive slices of `width` elements.
template <class S>
struct Sddmm {
  Pattern pattern;
  Matrix<const S> left, right;
  int64_t heads, width;
  Real<S>* out;
};

// out[h][e] = scale · values[order[e]][h], so each row of `out` can be the values of an Spmm.
template <class T>
struct GatherValues {
  const T* values;
  const int32_t* order;  // in [0, nonzeros), and checked
  int64_t nonzeros, heads;
  Number<T> scale;
  Matrix<T> out;
};

// For a tangent x at the origin with r = ‖x‖/√k, exp₀(x) is (√k cosh r, x sinh(r)/r). So these
// functions of each row turn the dot product of two tangents into their distance.
template <class R>
struct RadialTerms {
  R coshm1, sinhc, sinhc_derivative;  // cosh r - 1, sinh(r)/r, and its derivative by r²
};

template <class T>
struct ComputeRadialTerms {
  const T* norms;
  int64_t rows;
  double k;
  RadialTerms<T>* out;
};

// For entry e = (u, i), the loss is factors[e] · softplus(user_offsets[u] - score / temperature).
// One pass gives each row's loss and gradients, while the gathered items are still in the cache.
// Item i's gradient is Σ weights[e][0] · users[u] + weights[e][1] · items[i] over its entries.
template <class S>
struct EdgeLoss {
  using T = Real<S>;
  Pattern pattern;
  Score score;  // dot, lorentz or lorentz_sq
  double k;
  Number<T> temperature;
  Matrix<const S> users, items;
  int64_t width;
  const T* user_offsets;
  const T* factors;                              // null for ones
  const RadialTerms<T>*user_terms, *item_terms;  // null for Score::dot
  T *losses, *grad_offsets;
  Matrix<T> grad_users;
  Matrix<T> weights;  // one column for Score::dot, and otherwise two
  // CUDA only: long rows are split as in Spmm. The workspace has a row for each segment, with its
  // part of the user's gradient, of the loss and of the offset's gradient.
  int64_t segment_size;
  Matrix<T> segment_sums;
};

}  // namespace hk
