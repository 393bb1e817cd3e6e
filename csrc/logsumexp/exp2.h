// 2ˣ for x ≤ 0 on SIMD vectors. Include before math.h.
#pragma once

#include "cpu/vector_math.h"

namespace hk::HK_BACKEND {

// Half the instructions of `exp`, with a relative error below 3e-7. Results below 2⁻⁶⁴ become zero,
// so that their products with small gradients are not subnormal.
HK_INLINE Floats exp2(Floats x) {
  using F = Format<float>;
  constexpr float rounder = F::rounder + F::bias;
  const Floats shifted = x + rounder, r = x - (shifted - rounder);
  Floats series = broadcast(0.00132647273f);
  HK_UNROLL
  for (const float coefficient : {0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f})
    series = series * r + coefficient;
  return x < -64 ? Floats{} : series * Floats(Vector<uint32_t>(shifted) << F::mantissa);
}

HK_INLINE Doubles exp2(Doubles x) { return exp(x * Format<double>::ln2); }

}  // namespace hk::HK_BACKEND
