// Forward-mode differentiation of scalar formulas, so that each is written once and its backward
// pass cannot drift from it. Functions with a removable singularity give their own derivative.
#pragma once

#include "common/scalar.h"

namespace hk::HK_BACKEND {

template <class R, int N>
struct Dual {
  R value;
  R partial[N];

  // The variable numbered `index`, at `value`.
  static HK_INLINE Dual variable(R value, int index) {
    Dual x{value, {}};
    x.partial[index] += 1.0f;
    return x;
  }

  // A function of this number, given its value and derivative at this point.
  HK_INLINE Dual chain(R result, R derivative) const {
    Dual y{result, {}};
    HK_UNROLL
    for (int i = 0; i < N; ++i) y.partial[i] = derivative * partial[i];
    return y;
  }

  friend HK_INLINE Dual operator+(Dual a, const Dual& b) {
    a.value += b.value;
    HK_UNROLL
    for (int i = 0; i < N; ++i) a.partial[i] += b.partial[i];
    return a;
  }
  friend HK_INLINE Dual operator*(const Dual& a, const Dual& b) {
    Dual y = a.chain(a.value * b.value, b.value);
    HK_UNROLL
    for (int i = 0; i < N; ++i) y.partial[i] += a.value * b.partial[i];
    return y;
  }
  friend HK_INLINE Dual operator/(const Dual& a, const Dual& b) {
    const R inverse = 1.0f / b.value;
    Dual y{a.value * inverse, {}};
    HK_UNROLL
    for (int i = 0; i < N; ++i) y.partial[i] = (a.partial[i] - y.value * b.partial[i]) * inverse;
    return y;
  }
  friend HK_INLINE Dual operator+(Dual a, Scalar<R> b) {
    a.value += b;
    return a;
  }
  friend HK_INLINE Dual operator*(const Dual& a, Scalar<R> b) {
    return a.chain(a.value * b, R{} + b);
  }
  friend HK_INLINE Dual operator-(const Dual& a) { return a * Scalar<R>(-1); }
  friend HK_INLINE Dual operator-(const Dual& a, const Dual& b) { return a + -b; }
};

template <class R, int N>
struct Lane<Dual<R, N>> : Lane<R> {};

template <class R>
HK_INLINE R get_value(R x) {
  return x;
}

template <class R, int N>
HK_INLINE R get_value(const Dual<R, N>& x) {
  return x.value;
}

template <class R>
HK_INLINE R chain(R, R result, R) {
  return result;
}

template <class R, int N>
HK_INLINE Dual<R, N> chain(const Dual<R, N>& x, R result, R derivative) {
  return x.chain(result, derivative);
}

template <class Mask, class R, int N>
HK_INLINE Dual<R, N> select(Mask mask, Dual<R, N> taken, Dual<R, N> otherwise) {
  taken.value = select(mask, taken.value, otherwise.value);
  HK_UNROLL
  for (int i = 0; i < N; ++i) {
    taken.partial[i] = select(mask, taken.partial[i], otherwise.partial[i]);
  }
  return taken;
}

template <class R, int N>
HK_INLINE Dual<R, N> sqrt(const Dual<R, N>& x) {
  const R root = sqrt(x.value);
  return x.chain(root, 0.5f / root);
}

}  // namespace hk::HK_BACKEND
