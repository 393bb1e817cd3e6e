// Hyperbolic geometry at curvature -1, from dot products of space coordinates.
//
// arcosh(-⟨x,y⟩) cancels for near pairs and far from the origin. So distances go through
// s = sinh²(d/2), written as a sum of terms that are all positive, and near pairs are measured by
// their difference δ = x - y. Functions of a norm take its square, which makes them smooth at zero.
#pragma once

#include "common/dual.h"
#include "common/half.h"

namespace hk::HK_BACKEND {

// sinh(√s) / √s
template <class R>
HK_INLINE R sinhc(const R& square) {
  const auto s = get_value(square);
  const auto a = sqrt(s), inverse = 1 / a, exp_positive = exp(a), exp_negative = 1 / exp_positive;
  const auto value = 0.5f * (exp_positive - exp_negative) * inverse;
  const auto derivative = 0.5f * (0.5f * (exp_positive + exp_negative) - value) * inverse * inverse;
  constexpr Scalar<R> c1 = 1. / 6, c2 = c1 / 20, c3 = c2 / 42, c4 = c3 / 72, c5 = c4 / 110;
  const auto small = s < Scalar<R>(0.04);
  return chain(
      square, select(small, 1 + s * (c1 + s * (c2 + s * (c3 + s * (c4 + s * c5)))), value),
      select(small, c1 + s * (2 * c2 + s * (3 * c3 + s * (4 * c4 + s * 5 * c5))), derivative));
}

// (cosh(√s) - 1) / s
template <class R>
HK_INLINE R coshm1c(const R& square) {
  const R half = sinhc(square * 0.25f);
  return half * half * 0.5f;
}

template <class R>
HK_INLINE R asinh_sqrt(R s) {
  // The second argument is always the smaller. The minimum discards it when it is ∞/∞.
  return log1p(sqrt(s) + minimum(sqrt(s), s / (1 + sqrt(1 + s))));
}

// arsinh(√s) / √s
template <class R>
HK_INLINE R asinhc(const R& square) {
  const auto s = get_value(square);
  const auto value = asinh_sqrt(s) / sqrt(s);
  const auto derivative = 0.5f * (1 / sqrt(1 + s) - value) / s;
  constexpr Scalar<R> c1 = -1. / 6, c2 = 3. / 40, c3 = -15. / 336, c4 = 105. / 3456;
  const auto small = s < Scalar<R>(1e-3);
  return chain(square, select(small, 1 + s * (c1 + s * (c2 + s * (c3 + s * c4))), value),
               select(small, c1 + s * (2 * c2 + s * (3 * c3 + s * 4 * c4)), derivative));
}

// d from s = sinh²(d/2). At d = 0, where no derivative exists, zero is used.
template <class R>
HK_INLINE R distance(const R& haversine) {
  const auto s = get_value(haversine);
  const decltype(s) zero{};
  return chain(haversine, select(s <= 0, zero, 2 * asinh_sqrt(s)),
               select(s <= 0, zero, 1 / (sqrt(s) * sqrt(1 + s))));
}

// d², which is smooth everywhere.
template <class R>
HK_INLINE R squared_distance(const R& haversine) {
  const auto s = get_value(haversine);
  const auto d = 2 * asinh_sqrt(s);
  return chain(haversine, d * d,
               select(s <= 0, decltype(s){} + 4, 2 * d / (sqrt(s) * sqrt(1 + s))));
}

// A Euclidean length from its square, with the floor of torch.nn.functional.normalize.
template <class R>
HK_INLINE R floored_length(const R& square) {
  constexpr Scalar<R> min_square = 1e-24;
  return sqrt(select(get_value(square) < min_square, R{} + min_square, square));
}

// ‖a∧b‖² = ‖a‖²‖b‖² - (a·b)², taken as zero when nothing but rounding error is left.
template <class R>
HK_INLINE R wedge(const R& aa, const R& bb, const R& ab) {
  const R product = aa * bb, area = product - ab * ab;
  return select(get_value(area) <= 0x1p-50f * get_value(product), R{}, area);
}

// ‖x∧y‖² for rows so nearly collinear that their dot products have lost it: a second pass, over
// the component of y orthogonal to x.
template <class S>
HK_INLINE double compute_fine_area(const S* x, const S* y, int64_t width, double xx, double xy) {
  const double coefficient = xy / xx;
  double ee = 0, xe = 0;
  for (int64_t i = 0; i < width; ++i) {
    const double a = widen(x[i]), e = fma(-coefficient, a, double(widen(y[i])));
    ee += e * e, xe += a * e;
  }
  return wedge(xx, ee, xe);
}

// The dot products of x, y and δ = x - y.
template <class R>
struct Pair {
  R xx, yy, xy, dd, xd;
  R fine_area = R{} + -1.0f;  // from compute_fine_area if needed; else negative

  // The two terms of ‖x∧y‖². Since x∧y = -x∧δ, the shorter of y and δ is used: it cancels less.
  HK_INLINE void area_terms(R& plus, R& minus) const {
    const auto near = get_value(dd) < get_value(xy);
    plus = xx * select(near, dd, yy), minus = select(near, xd * xd, xy * xy);
  }

  HK_INLINE auto needs_fine_area() const {
    R plus, minus;
    area_terms(plus, minus);
    return (xy > 0) && (plus - minus < 0x1p-26f * plus);
  }

  HK_INLINE R area() const {
    R plus, minus;
    area_terms(plus, minus);
    const auto fine = get_value(fine_area);
    const R precise = select(fine == 0, R{}, chain(plus - minus, fine, decltype(fine){} + 1));
    return select(fine < 0, plus - minus, precise);
  }

  // ‖x‖² - ‖y‖²
  HK_INLINE R norm_gap() const { return xd * 2.0f - dd; }

  // sinh²(d/2) between the points with space coordinates x and y.
  HK_INLINE R compute_point_haversine() const {
    const R times = sqrt(xx + 1.0f) * sqrt(yy + 1.0f) + 1.0f;
    const R acute = (dd + area()) / (times + xy);
    const R obtuse = (xx + yy + xx * yy) / times - xy;
    return select(get_value(xy) > 0, acute, obtuse) * 0.5f;
  }

  // sinh²(d/2) between exp₀(x) and exp₀(y).
  HK_INLINE R compute_tangent_haversine() const {
    const R sinhc_factor = sinhc(xx) * sinhc(yy);
    const R a = sqrt(xx), b = sqrt(yy);
    const R half_gap = norm_gap() / (a + b) * 0.5f, gap_square = half_gap * half_gap;
    const R radial = sinhc(gap_square);
    const R angular = select(get_value(xy) > 0, area() / (a * b + xy), a * b - xy);
    const R polar = gap_square * radial * radial + sinhc_factor * angular * 0.5f;
    // Norms and angles have no derivative at the origin. Near it, and far from the other point,
    // the plain law of cosines does not cancel.
    const auto low = minimum(get_value(xx), get_value(yy)),
               high = maximum(get_value(xx), get_value(yy));
    const auto is_near_origin = (4 * low <= high) && (low <= 0.25f);
    if (!any(is_near_origin)) return polar;
    const R coshm1_x = xx * coshm1c(xx), coshm1_y = yy * coshm1c(yy);
    return select(is_near_origin,
                  (coshm1_x + coshm1_y + coshm1_x * coshm1_y - sinhc_factor * xy) * 0.5f, polar);
  }
};

}  // namespace hk::HK_BACKEND
