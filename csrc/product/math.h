// Reads and writes the operands of a program's step, and finishes one element of its result.
#pragma once

#include "common/half.h"
#include "product/kernel.h"

namespace hk::HK_BACKEND {

// Calls body(data) with a typed pointer to an operand's first element.
template <class Body>
HK_INLINE void visit_operand(const MatrixProgram& a, Operand operand, int64_t batch, Body body) {
  const ProgramBuffer& buffer = a.buffers[operand.buffer];
  const int64_t offset = batch * buffer.batch_step + operand.offset;
  // clang-format off
  switch (buffer.dtype) {
    case Dtype::float32:  return body(static_cast<float*>(buffer.data) + offset);
    case Dtype::float64:  return body(static_cast<double*>(buffer.data) + offset);
    case Dtype::bfloat16: return body(static_cast<BFloat16*>(buffer.data) + offset);
    case Dtype::float16:  return body(static_cast<Float16*>(buffer.data) + offset);
  }
  // clang-format on
}

// `gate` is 1, and the other terms are 0, where the step has none.
template <class R>
HK_INLINE R combine_terms(R product, R addend, R gate, R residual, Scalar<R> slope) {
  return (product + addend) * leaky_relu_slope(gate, slope) + residual;
}

template <class T>
HK_INLINE T finish_element(const ProgramStep& step, int row, int column, T product, T addend,
                           T gate, T residual, T slope) {
  if (step.head_size && row / step.head_size != column / step.head_size) return 0;
  return combine_terms(product, addend, gate, residual, slope) +
         (step.adds_identity && row == column);
}

}  // namespace hk::HK_BACKEND
