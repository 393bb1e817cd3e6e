// Transposes a CSR matrix by a stable counting sort that carries the values along. It is several
// times faster than torch's sort on the CPU; on CUDA torch sorts, and the kernel does the rest.
#pragma once

#include "common/backend.h"

namespace hk {

template <class T>
struct Transpose {
  const int64_t* offsets;  // from 0 to `nonzeros`; null if all rows are equally long
  const int32_t* columns;  // in [0, size); sorted on CUDA
  const int64_t* order;    // CUDA only: the entry from which each sorted column came
  const int64_t* labels;   // optional: the column that each row becomes
  const T* values[2];      // optional
  int64_t rows, nonzeros, size;
  int64_t* out_offsets;
  int32_t* out_columns;
  T* out_values[2];
};

// out += aᵀx with no transpose, for an `a` of `count` entries a row, and sums[c] += the
// terms in column c. It is faster when the entries far outnumber the rows of `out`.
template <class T>
struct TransposedProduct {
  static constexpr bool cpu_only = true;
  const int32_t* columns;   // in [0, size)
  const T *values, *terms;  // the terms are optional
  Matrix<const T> x;
  int64_t rows, count, size, width;
  Matrix<T> out;
  T* sums;
};

}  // namespace hk
