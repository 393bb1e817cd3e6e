// The per-edge parts of SHT's Eq. 11–12, with no edges × d temporary. The backward pass is the
// gated form of the sparse product in spmm/, or SolidityScatter.
#pragma once

#include "common/backend.h"

namespace hk {

// out[e] = direction · σ(users[user_idx[e]] + items[item_idx[e]]), σ being the leaky ReLU.
template <class S>
struct SolidityLogits {
  Matrix<const S> users, items;
  const int64_t *user_idx, *item_idx;
  const Real<S>* direction;
  double slope;
  int64_t edges, width;
  Real<S>* out;
};

// The gradients of SolidityLogits, added edge by edge in float64. For narrow or small tables that
// costs less than sorting the edges by each endpoint. Index 0 is the users, and 1 the items.
template <class S>
struct SolidityScatter {
  static constexpr bool cpu_only = true;
  Matrix<const S> tables[2];
  const int64_t* endpoints[2];
  int64_t row_counts[2];
  const Real<S>*direction, *grad;
  double slope;
  int64_t edges, width;
  double* sums;  // workspace: the rows of both tables × width
  S *grad_tables[2], *grad_direction;
};

// Eq. 12 for edge p against edge p + pairs, whose labels are sigmoid(logits + bias). Predictions
// and logits are overwritten with the gradient of the sum of `out`.
template <class T>
struct SolidityHinge {
  T *predicted, *logits;
  const T* bias;
  double scale;
  int64_t pairs;
  T* out;
};

}  // namespace hk
