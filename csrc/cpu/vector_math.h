// sqrt, exp and log1p on SIMD vectors, accurate to a few ulp. Include before any formula header.
#pragma once

#include "cpu/vector.h"

namespace hk::HK_BACKEND {

HK_INLINE Doubles sqrt(Doubles x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_pd(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(x);
#else
  return Doubles{std::sqrt(x[0]), std::sqrt(x[1])};
#endif
}

HK_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

template <class T>
struct Format {
  using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Integers = Vector<Integer>;
  static constexpr bool wide = sizeof(T) == 8;
  static constexpr int mantissa = std::numeric_limits<T>::digits - 1;
  static constexpr Integer bias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this to a small number leaves the nearest integer in the low bits.
  static constexpr T rounder = T(Integer(3) << (mantissa - 1));
  static constexpr T ln2 = T(0.693147180559945309417);
  // ln 2 in two parts, the first short enough that its integer multiples are exact.
  static constexpr T ln2_high = T(0.693145751953125), ln2_low = T(1.42860682030941723212e-6);
};

// x = n ln 2 + r with |r| < 0.35, and a Taylor series in r. Subnormal results, which would slow
// whatever reads them, become zero.
template <class T>
HK_INLINE Vector<T> exponential(Vector<T> x) {
  using F = Format<T>;
  using Integers = typename F::Integers;
  const Vector<T> shifted = x * (1 / F::ln2) + F::rounder;
  const Vector<T> n = shifted - F::rounder;
  const Vector<T> r = x - n * F::ln2_high - n * F::ln2_low;
  constexpr int degree = F::wide ? 13 : 7;
  double coefficient = 2 / (F::wide ? 6227020800.0 : 5040.0);
  Vector<T> twice = broadcast(T(coefficient));
  HK_UNROLL
  for (int i = degree; i > 0; --i) {
    coefficient *= i;
    twice = twice * r + T(coefficient);
  }
  const auto half_scale = Vector<T>((Integers(shifted) + (F::bias - 1)) << F::mantissa);
  const Vector<T> result = x < (2 - F::bias) * F::ln2 ? Vector<T>{} : twice * half_scale;
  return x > (F::bias + 1) * F::ln2 ? broadcast(infinity<T>) : result;
}

// For x ≥ 0: 1 + x = 2ⁿ m with m near 1, and ln m = 2 artanh((m - 1) / (m + 1)).
template <class T>
HK_INLINE Vector<T> logarithm_1p(Vector<T> x) {
  using F = Format<T>;
  using Integers = typename F::Integers;
  const Vector<T> whole = x + 1;
  const Integers n = (Integers(whole) - Integers(broadcast(T(0.7071067811865476)))) >> F::mantissa;
  const Vector<T> excess = n == 0 ? x : Vector<T>(Integers(whole) - (n << F::mantissa)) - 1;
  const Vector<T> f = excess / (excess + 2), square = f * f;
  Vector<T> series{};
  HK_UNROLL
  for (int i = F::wide ? 21 : 9; i > 0; i -= 2) series = series * square + T(2) / i;
  const Vector<T> twos = Vector<T>(n + Integers(broadcast(F::rounder))) - F::rounder;
  return whole < infinity<T> ? twos * F::ln2 + f * series : whole;
}

HK_INLINE Floats exp(Floats x) { return exponential<float>(x); }
HK_INLINE Doubles exp(Doubles x) { return exponential<double>(x); }
HK_INLINE Floats log1p(Floats x) { return logarithm_1p<float>(x); }
HK_INLINE Doubles log1p(Doubles x) { return logarithm_1p<double>(x); }

}  // namespace hk::HK_BACKEND
