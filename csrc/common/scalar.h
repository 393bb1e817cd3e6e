// Scalar functions for the formulas that both devices compile. A formula is a template on its
// number type: a scalar on CUDA, a SIMD vector on the CPU (cpu/vector_math.h), or a Dual of either.
// Everything lives in the backend's own namespace, so that the linker cannot merge functions that
// were built for different instruction sets.
#pragma once

#include <cmath>
#include <limits>

#include "common/backend.h"

#define HK_PRAGMA(text) _Pragma(#text)
#ifdef __CUDACC__
#define HK_INLINE __host__ __device__ __forceinline__
#define HK_UNROLL HK_PRAGMA(unroll)
#define HK_UNROLL_4 HK_PRAGMA(unroll 4)
#define HK_SIMD
#define HK_SIMD_SUM(...)
#else
#define HK_INLINE inline __attribute__((always_inline))
#define HK_UNROLL HK_PRAGMA(GCC unroll 32)
#define HK_UNROLL_4 HK_PRAGMA(GCC unroll 4)
#define HK_SIMD HK_PRAGMA(omp simd)
#define HK_SIMD_SUM(...) HK_PRAGMA(omp simd reduction(+ : __VA_ARGS__))
#endif

namespace hk::HK_BACKEND {

using std::exp;
using std::fma;
using std::log1p;
using std::pow;
using std::sqrt;

template <class T>
constexpr T infinity = std::numeric_limits<T>::infinity();

// The type of one lane of R, to which a formula casts its inexact constants.
template <class R>
struct Lane {
  using type = R;
};

template <class R>
  requires requires(R r) { r[0]; }
struct Lane<R> {
  using type = std::remove_cvref_t<decltype(R{}[0])>;
};

template <class R>
using Scalar = typename Lane<std::remove_const_t<R>>::type;

// A lane-wise conditional. The unselected value may be NaN.
template <class Mask, class R>
HK_INLINE R select(Mask mask, R taken, R otherwise) {
  return mask ? taken : otherwise;
}

HK_INLINE bool any(bool mask) { return mask; }

template <class R>
HK_INLINE R minimum(R a, R b) {
  return b < a ? b : a;
}

template <class R>
HK_INLINE R maximum(R a, R b) {
  return a < b ? b : a;
}

// σ'(x) for the leaky ReLU, and so σ(x) = x · σ'(x).
template <class R, class T>
HK_INLINE R leaky_relu_slope(R x, T slope) {
  return select(x > 0, R{} + 1, R{} + slope);
}

HK_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
HK_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Binary search: the first index in [0, count) at which the monotonic `passed` is true, or count.
template <class Predicate>
HK_INLINE int64_t find_first(int64_t count, Predicate passed) {
  int64_t low = 0;
  while (count > 1) {
    const int64_t half = count / 2;
    low += !passed(low + half - 1) * half;  // no branch to mispredict
    count -= half;
  }
  return low + (count == 1 && !passed(low));
}

}  // namespace hk::HK_BACKEND
