// A pair's score, and its derivatives, from dot products.
#pragma once

#include "common/half.h"
#include "lorentz/geometry.h"
#include "ranking/kernel.h"

namespace hk::HK_BACKEND {

template <class S>
HK_INLINE Pair<double> compute_exact_pair(const S* x, const S* y, int64_t width) {
  double xx = 0, yy = 0, xy = 0, dd = 0, xd = 0;
  HK_SIMD_SUM(xx, yy, xy, dd, xd)
  for (int64_t i = 0; i < width; ++i) {
    const double a = widen(x[i]), b = widen(y[i]), d = a - b;
    xx += a * a, yy += b * b, xy += a * b, dd += d * d, xd += a * d;
  }
  Pair<double> pair{xx, yy, xy, dd, xd};
  if (pair.needs_fine_area()) pair.fine_area = compute_fine_area(x, y, width, xx, xy);
  return pair;
}

template <class R>
HK_INLINE Pair<R> make_pair_products(const R& xx, const R& yy, const R& xy) {
  return {xx, yy, xy, xx + yy - xy * 2.0f, xx - xy};
}

// Whether a Lorentz pair needs compute_exact_pair and float64: three rounded products lose the
// angle of a near pair, and float32 cannot hold the formula's terms for very short or very long
// rows.
template <class R>
HK_INLINE auto needs_exact_pair(Score score, const Pair<R>& p, double k) {
  using T = Scalar<R>;
  constexpr T max_cosine_squared = sizeof(T) == 4 ? 0.95 : 0.9999;
  const auto near = (p.xy > 0) && (p.xy * p.xy > max_cosine_squared * p.xx * p.yy);
  if constexpr (sizeof(T) == 8) {
    return near;
  } else {
    const double max_square = score < Score::lorentz_points ? 900 : 1e8;
    const T low = 1e-12 * maximum(k, 1.0), high = minimum(max_square * k, 1e12);
    return near || (minimum(p.xx, p.yy) < low) || (maximum(p.xx, p.yy) > high);
  }
}

template <class R>
HK_INLINE R compute_score_value(Score score, const Pair<R>& p, double k) {
  using T = Scalar<R>;
  if (score == Score::dot) return p.xy;
  if (score == Score::cosine) return p.xy / (floored_length(p.xx) * floored_length(p.yy));
  const T scale = 1 / k;
  const Pair<R> unit{p.xx * scale, p.yy * scale, p.xy * scale,
                     p.dd * scale, p.xd * scale, p.fine_area * scale * scale};
  const R haversine = score < Score::lorentz_points ? unit.compute_tangent_haversine()
                                                    : unit.compute_point_haversine();
  if (score == Score::lorentz_sq || score == Score::lorentz_points_sq)
    return squared_distance(haversine) * T(-k);
  return distance(haversine) * (score == Score::points ? sqrt(T(k)) : -sqrt(T(k)));
}

template <class R>
struct ScoreResult {
  R score, derivatives[3];  // as PairScores has them
};

template <bool WithDerivatives, class R>
HK_INLINE ScoreResult<R> compute_score_result(Score score, const Pair<R>& p, double k) {
  if constexpr (WithDerivatives) {
    using Variable = Dual<R, 3>;
    Pair<Variable> seeded = make_pair_products(
        Variable::variable(p.xx, 1), Variable::variable(p.yy, 2), Variable::variable(p.xy, 0));
    seeded.dd.value = p.dd;
    seeded.xd.value = p.xd;
    seeded.fine_area.value = p.fine_area;
    const Variable s = compute_score_value(score, seeded, k);
    return {s.value, {s.partial[0], 2 * s.partial[1], 2 * s.partial[2]}};
  } else {
    return {compute_score_value(score, p, k), {}};
  }
}

// See PairScores. Its product with a pair's weight stays a normal number.
template <class T>
constexpr T near_marker = sizeof(T) == 4 ? 0x1p-50 : 0x1p-200;

// Replaces the derivatives of the pairs whose gradient, summed in S, would lose over four bits, or
// eight in float64. Two 16-bit rows are never so near that float32 sums limit their gradient.
template <class S, class R>
HK_INLINE void mark_near_pairs(ScoreResult<R>& result, const Pair<R>& p) {
  if constexpr (!is_half<S>) {
    constexpr double min_ratio = sizeof(S) == 4 ? 0x1p-8 : 0x1p-16;  // of the squared norms
    auto& [cross, user_own, item_own] = result.derivatives;
    const auto does_cancel = [&](R own, R own_square, R other_square) {
      const R ratio = own / result.derivatives[0];
      return other_square + ratio * (2 * p.xy + ratio * own_square) < min_ratio * other_square;
    };
    const auto is_near = does_cancel(user_own, p.xx, p.yy) || does_cancel(item_own, p.yy, p.xx);
    const R marker = select(p.dd == 0, R{}, R{} + double(near_marker<S>));
    cross = select(is_near, R{}, cross);
    user_own = select(is_near, marker, user_own), item_own = select(is_near, marker, item_own);
  }
}

template <class R>
HK_INLINE auto is_marked(R cross, R own_term) {
  return (cross == 0) && (own_term != 0);
}

// What a marked pair adds to the gradient of x: own · x + other · y + delta · (x - y).
template <class R>
struct NearTerms {
  R own, other, delta;

  HK_INLINE R combine(R x, R y) const { return own * x + other * y + delta * (x - y); }
};

// `own_term` is the pair's scaled marker, whose product with x the gradient already holds.
template <class T, class R>
HK_INLINE NearTerms<R> compute_near_terms(const NearGradients<T>& a, const Pair<R>& p, R own_term) {
  using Variable = Dual<R, 3>;  // the partials are the three coefficients of the gradient
  const R zero{}, one = zero + 1, two = zero + 2;
  const Pair<Variable> seeded{{p.xx, {two, zero, zero}}, {p.yy, {zero, zero, zero}},
                              {p.xy, {zero, one, zero}}, {p.dd, {zero, zero, two}},
                              {p.xd, {one, zero, one}},  {p.fine_area, {zero, zero, zero}}};
  const Variable score = compute_score_value(a.score, seeded, *a.k);
  const R weight = own_term * (1 / double(near_marker<T>));
  return {weight * score.partial[0] - own_term, weight * score.partial[1],
          weight * score.partial[2]};
}

}  // namespace hk::HK_BACKEND
