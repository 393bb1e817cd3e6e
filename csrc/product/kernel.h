// Products of small matrices, and a transposing copy.
#pragma once

#include "common/backend.h"

namespace hk {

// out[b] = left[b] · right[b]. The bits of torch's product change with the thread count on the CPU;
// on CUDA they repeat, and torch's is used.
template <class T>
struct Product {
  static constexpr bool cpu_only = true;
  Strided<T> left, right;  // the rows or the columns of `left` are contiguous
  int64_t batch, rows, depth, width;
  T* out;
};

// out[j][i] = source[i][j]. torch's strided copy moves one element at a time.
template <class T>
struct TransposedCopy {
  static constexpr bool cpu_only = true;
  Matrix<const T> source;
  int64_t rows, columns;
  Matrix<T> out;
};

// A matrix within one of a program's buffers, in elements. It is absent if `buffer` is negative.
struct Operand {
  int32_t buffer, offset, row_step, column_step;
  constexpr explicit operator bool() const { return buffer >= 0; }
};

// out = (left · right + addend) ∘ σ'(gate) + residual + identity, where σ is the leaky ReLU and
// every term is optional. With a `head_size`, the entries that join two heads are then zero. Every
// operand is contiguous, only `left` and `right` may be transposed, and a gate needs an addend.
// ops/product/matrix_program.py packs these fields in this order.
struct ProgramStep {
  int32_t level;  // steps of one level do not depend on each other
  int32_t rows, depth, width, is_double, head_size, adds_identity;
  Operand left, right, addend, gate, residual, out;
};

struct ProgramBuffer {
  void* data;
  int32_t batch_step;
  Dtype dtype;
};

// The algebra between a layer's passes over its nodes, or the gradient of that algebra, in one
// call. Its steps are ordered by level, and are run for each of `batch` sets of matrices.
struct MatrixProgram {
  static constexpr int max_buffers = 16;
  const ProgramStep* steps;  // in host memory
  int64_t step_count, batch;
  double slope;
  ProgramBuffer buffers[max_buffers];
};

}  // namespace hk
