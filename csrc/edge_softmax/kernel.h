// The softmax over the entries of each row of a sparse matrix, for each head, and its gradient.
//
// The backward pass computes the softmax again from the scores. So nothing is saved, and the
// gradient of 16-bit scores does not inherit the rounding of the result.
#pragma once

#include "common/backend.h"

namespace hk {

// With p[e][h] = exp(scores[e][h]) / Σ exp(scores[i][h]) over the entries i of the row of e,
//   out = p                                         without `grad`
//   out = p · (grad - Σ p[i][h] · grad[i][h])       with it
// A row in which every score is -inf gives zeros.
template <class S>
struct EdgeSoftmax {
  const int64_t* offsets;  // rows + 1, ascending from 0 to `nonzeros`, and checked
  int64_t rows, nonzeros, heads;
  const S *scores, *grad;  // nonzeros × heads, as is `out`
  S* out;
  // CUDA only: long rows are split as in Spmm. The workspace holds three numbers for each segment
  // and head.
  int64_t segment_size;
  Real<S>* segment_totals;
};

}  // namespace hk
