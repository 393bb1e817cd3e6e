// Sums of products to about 46 bits in float32 instructions, for devices whose float64 units are
// 64 times slower. The caller must keep every product inside float32's normal range.
#pragma once

#include <cuda/instructions.cuh>

namespace hk::cuda {

// The unevaluated sum of a number and its rounding error.
struct Compensated {
  float high, low;

  static __device__ Compensated split(double value) {
    return {float(value), float(value - float(value))};
  }
  __device__ double to_double() const { return double(high) + low; }

  // Knuth's two-sum.
  __device__ void operator+=(Compensated other) {
    const float sum = high + other.high, other_part = sum - high;
    low += other.low + ((high - (sum - other_part)) + (other.high - other_part));
    high = sum;
  }
  friend __device__ Compensated operator-(Compensated a, Compensated b) {
    a += {-b.high, -b.low};
    return a;
  }
  friend __device__ Compensated operator*(Compensated a, Compensated b) {
    const float product = multiply_unfused(a.high, b.high);
    return {product, fma(a.high, b.low, fma(a.low, b.high, fma(a.high, b.high, -product)))};
  }
};

}  // namespace hk::cuda
