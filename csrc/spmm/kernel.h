// Sparse × dense, with the scaling and the sums of a propagation hop folded in.
//
// The non-zeros are split into segments of a fixed length. A first pass sums each segment that lies
// inside one row; a second sums each row from its two partial ends and its segments. So no worker
// gathers more than two segments, however skewed the rows, with no preprocessing and no atomics,
// and the result does not depend on how the work is scheduled.
#pragma once

#include "common/backend.h"

namespace hk {

// product[r] = Σ_e values[e] · x[columns[e]]
// out[r]     = scale · product[r] + addend_scale[r] · addend[r], where out may be the addend
// dots[r]    = product[r] · dot_operand[r]
//
// Offsets and columns are checked as they are read: the CPU throws, and CUDA stops the device.
template <class S>
struct Spmm {
  using T = Real<S>;
  const int64_t* offsets;  // rows + 1, ascending from 0 to `nonzeros`
  const int32_t* columns;  // in [0, x_rows)
  const T* values;
  const S* half_values;  // in place of `values`, if those are null
  Matrix<const S> x;
  int64_t rows, nonzeros, x_rows, width;
  Number<T> scale;
  Matrix<S> out;
  int64_t segment_size;
  Matrix<T> segment_sums;  // workspace: nonzeros / segment_size rows

  // The rest is optional.
  Matrix<const S> addend;
  Matrix<const T> addend_scale;  // one column; a stride of 0 scales all rows alike
  const T* addend_terms;         // in place of addend_scale: its terms, one for each entry
  Matrix<S> product;
  Matrix<const S> dot_operand;
  T* dots;
  // A row whose mask is false has a zero result, and a column whose mask is false is skipped.
  const bool *row_mask, *column_mask;
  // Replaces each x[columns[e]] by the leaky ReLU's slope at it plus gate[r].
  Matrix<const S> gate;
  double slope;
  // With `heads` > 0, a row of x is that many slices of equal width, and slice h of entry e has the
  // value values[e * heads + h], or values[value_order[e] * heads + h]. Neither `gate` nor
  // `column_mask` applies then.
  int64_t heads;
  const int32_t* value_order;  // in [0, nonzeros), and checked
  // CUDA only, and 0 for the defaults: tests and benchmarks set them.
  int lanes_per_row, gather_depth;
};

}  // namespace hk
