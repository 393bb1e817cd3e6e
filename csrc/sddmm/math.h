// One edge's loss and derivatives, from the dot product of its rows.
#pragma once

#include "lorentz/geometry.h"
#include "sddmm/kernel.h"

namespace hk::HK_BACKEND {

template <class R>
HK_INLINE RadialTerms<R> compute_radial_terms(R norm, double k) {
  const R square = norm * norm * Scalar<R>(1 / k);
  const auto factor = sinhc(Dual<R, 1>::variable(square, 0));
  return {square * coshm1c(square), factor.value, factor.partial[0]};
}

// A function of an edge's rows. Its gradient is cross · item + user_own · user for the user, and
// cross · user + item_own · item for the item.
template <class R>
struct EdgeFunction {
  R value, cross, user_own, item_own;
};

// Replaces a logit by `factor` times its softplus, and returns the derivative of that.
template <class R>
HK_INLINE R apply_softplus(EdgeFunction<R>& f, R factor) {
  const R decay = exp(minimum(f.value, -f.value));
  const R slope = factor * select(f.value > 0, R{} + 1, decay) / (1 + decay);
  f = {factor * (maximum(f.value, R{}) + log1p(decay)), slope * f.cross, slope * f.user_own,
       slope * f.item_own};
  return slope;
}

template <class T>
struct EdgeFormula {
  Score score;
  // The logit is the offset plus `scale` times -x·y, or times d or d² at curvature -1.
  T inverse_k, scale;

  template <class S>
  HK_INLINE explicit EdgeFormula(const EdgeLoss<S>& a) : score(a.score), inverse_k(1 / a.k) {
    const T unit = score == Score::dot ? 1 : score == Score::lorentz ? sqrt(a.k) : a.k;
    scale = unit / T(*a.temperature);
  }

  template <class R>
  HK_INLINE EdgeFunction<R> compute_dot_logit(R offset, R dot) const {
    return {offset - scale * dot, R{} - scale, R{}, R{}};
  }

  template <class R>
  HK_INLINE EdgeFunction<R> compute_lorentz_logit(R offset, R dot, const RadialTerms<R>& user,
                                                  const RadialTerms<R>& item) const {
    // The law of cosines gives cosh d - 1. A result within its rounding error counts as 0, which
    // bounds the derivative of d.
    constexpr T rounding_error = 8 * std::numeric_limits<T>::epsilon();
    const R radial = user.coshm1 + item.coshm1 + user.coshm1 * item.coshm1;
    const R unit_dot = dot * inverse_k, factors = user.sinhc * item.sinhc;
    const R difference = radial - factors * unit_dot;
    const R coshm1 = select(difference < rounding_error * radial, R{}, difference);
    const auto is_zero = coshm1 == 0;
    const R sinh = sqrt(coshm1) * sqrt(coshm1 + 2);
    const R d = log1p(coshm1 + sinh), slope = select(is_zero, R{}, 1 / sinh);
    const bool is_squared = score == Score::lorentz_sq;
    const R weight =
        scale * inverse_k * (is_squared ? select(is_zero, R{} + 2, 2 * d * slope) : slope);
    const auto compute_own = [&](const RadialTerms<R>& own, const RadialTerms<R>& other) {
      return weight *
             (own.sinhc * (1 + other.coshm1) - 2 * own.sinhc_derivative * other.sinhc * unit_dot);
    };
    return {offset + scale * (is_squared ? d * d : d), -weight * factors, compute_own(user, item),
            compute_own(item, user)};
  }
};

}  // namespace hk::HK_BACKEND
