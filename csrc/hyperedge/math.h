// Shifting a slab of rows and undoing it.
#pragma once

#include "common/half.h"
#include "hyperedge/kernel.h"

namespace hk::HK_BACKEND {

// A column's shift: of its first rows in [begin, end), the value nearest to zero, or zero if
// their signs differ. Unlike their mean, one outlier cannot make it large.
template <class S>
HK_INLINE Real<S> compute_shift(Matrix<const S> x, int64_t column, int64_t begin, int64_t end) {
  if (begin == end) return 0;
  Real<S> low = widen(x[begin][column]), high = low;
  HK_UNROLL
  for (int row = 1; row < 16; ++row) {
    const Real<S> value = widen(x[minimum(begin + row, end - 1)][column]);
    low = minimum(low, value), high = maximum(high, value);
  }
  return low > 0 ? low : high < 0 ? high : 0;
}

// A column's shift, and its sum after shifting.
struct Shifted {
  double shift, sum;
};

HK_INLINE constexpr Shifted ones_column() { return {1, 0}; }

// Σ ab over `rows` rows, from Σ (a - shift)(b - shift).
HK_INLINE double unshift(double product, Shifted a, Shifted b, int64_t rows) {
  return product + a.sum * b.shift + a.shift * (b.sum + rows * b.shift);
}

}  // namespace hk::HK_BACKEND
