// Between the 16-bit storage formats and float. The bit formulas serve scalars and SIMD vectors
// alike: F holds floats, and U as many unsigned 32-bit words.
#pragma once

#include <type_traits>

#include "common/scalar.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace hk::HK_BACKEND {

template <class S, class F, class U>
HK_INLINE F from_bits(U half) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    return __builtin_bit_cast(F, half << 16);
  } else {
    // Moving the fields into place leaves the exponent 112 short, for subnormals too.
    const U fields = (half & 0x7fff) << 13;
    const U finite = __builtin_bit_cast(U, __builtin_bit_cast(F, fields) * 0x1p112f);
    const U size = fields < 0x7c00 << 13 ? finite : fields | 0x7f800000;
    return __builtin_bit_cast(F, size | (half & 0x8000) << 16);
  }
}

// Rounds to the nearest, and ties to even.
template <class S, class U, class F>
HK_INLINE U to_bits(F x) {
  const U word = __builtin_bit_cast(U, x);
  if constexpr (std::is_same_v<S, BFloat16>) {
    return x == x ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : U{} + 0x7fc0;
  } else {
    const U size = word & 0x7fffffff;
    const U normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // A float near one half has the spacing of the subnormals.
    const U subnormal = __builtin_bit_cast(U, __builtin_bit_cast(F, size) + 0.5f) & 0x7ff;
    const U finite = size < 113 << 23 ? subnormal : normal;
    const U beyond = x == x ? U{} + 0x7c00 : U{} + 0x7e00;
    return (size < 143 << 23 ? finite : beyond) | (word >> 16 & 0x8000);
  }
}

template <class S>
HK_INLINE Real<S> widen(S x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<S, Float16>) {
    return __half2float(__ushort_as_half(x.bits));
  } else
#endif
      if constexpr (is_half<S>) {
    return from_bits<S, float>(uint32_t{x.bits});
  } else {
    return x;
  }
}

// The dot product, in T, of two 32-bit words that each hold one float or two 16-bit numbers.
template <class S, class T = float>
HK_INLINE T multiply_words(uint32_t left, uint32_t right) {
  if constexpr (is_half<S>) {
    return T(widen(S{uint16_t(left)})) * widen(S{uint16_t(right)}) +
           T(widen(S{uint16_t(left >> 16)})) * widen(S{uint16_t(right >> 16)});
  } else {
    return T(__builtin_bit_cast(float, left)) * __builtin_bit_cast(float, right);
  }
}

template <class S>
HK_INLINE S narrow(Real<S> x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<S, Float16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<S, BFloat16> && __CUDA_ARCH__ >= 800) {
    S rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
    return rounded;
  } else
#endif
      if constexpr (is_half<S>) {
    return {uint16_t(to_bits<S, uint32_t>(x))};
  } else {
    return x;
  }
}

}  // namespace hk::HK_BACKEND
