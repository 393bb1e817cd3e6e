// The two passes over the nodes to which hyperedge attention reduces: one that sums them into a
// small matrix per head, and one that multiplies them by such matrices. Each is the other's
// backward pass. If `biased`, the left operand ends in a column of ones that is not stored.
// A table holds `batch` sets of `rows` rows, one after another, and each set has its own matrices.
#pragma once

#include "common/backend.h"

namespace hk {

// out[h] = Σ_n left[n,h] ⊗ right[n,h], in float64.
//
// A float32 sum loses accuracy if the rows share a large mean. So each slab of rows is shifted by
// an estimate of that mean, short runs are summed in Real<S>, and the runs, the shift and the slabs
// are combined in float64, in a fixed order.
template <class S>
struct KeyValue {
  static constexpr bool cpu_only = std::is_same_v<S, double>;  // CUDA uses torch's product
  Matrix<const S> left, right;                                 // rows of heads × width
  int64_t batch, rows, heads, left_width, right_width;
  bool symmetric;  // left is right, with one set and one head; only the upper triangle is summed
  bool biased;
  int64_t slabs;      // of each set: at least 1; CUDA may use fewer
  double* slab_sums;  // workspace: one result for each slab; may be `out` if `slabs` is 1
  double* out;

  constexpr int64_t head_size() const { return (left_width + biased) * right_width; }
  constexpr int64_t size() const { return heads * head_size(); }
  constexpr int64_t slab_begin(int64_t slab) const { return rows * slab / slabs; }
};

// out[n,h] = Σ_t tables[t][n,h] · weights[t][h] over one or two terms, through a leaky ReLU unless
// `slope` is 1. With `gate`, the sum is instead scaled by that ReLU's slope at gate[n,h].
//
// CUDA keeps the weights in shared memory, so a row of all terms may have at most 1,024 bytes.
template <class S>
struct Project {
  static constexpr bool cpu_only = std::is_same_v<S, double>;  // CUDA uses torch's product
  Matrix<const S> tables[2];    // rows of heads × depth; the second may be null
  Strided<Real<S>> weights[2];  // (batch · heads) × depth × width; a bias follows the first's rows
  int64_t batch, rows, heads, depth, width;
  bool biased;
  double slope;
  Matrix<const S> gate;
  Matrix<S> out;

  constexpr int count_terms() const { return tables[1] ? 2 : 1; }
};

}  // namespace hk
