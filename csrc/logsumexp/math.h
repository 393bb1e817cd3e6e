// A pair's score and gradient from its dot product, and the online softmax.
#pragma once

#include "logsumexp/kernel.h"
#include "lorentz/geometry.h"

namespace hk::HK_BACKEND {

using std::exp2;

// Element `index` of an array of RowTerms or Normalizers, which tensors hold as plain numbers.
template <template <class> class Record, class T>
HK_INLINE Record<T>& get_record(T* array, int64_t index) {
  return reinterpret_cast<Record<T>*>(array)[index];
}

template <class R>
HK_INLINE RowTerms<R> compute_row_terms(R squared_norm, double k) {
  const auto square = Dual<R, 1>::variable(squared_norm * (1 / k), 0);
  const auto sinhc_term = sinhc(square);
  // cosh(n) - 1 = sinh²(n) / (cosh(n) + 1), which does not cancel.
  const R sinh_square = square.value * sinhc_term.value * sinhc_term.value;
  return {sinhc_term.value * (1 / sqrt(k)), sinh_square / (sqrt(sinh_square + 1) + 1),
          sinhc_term.partial[0] / sinhc_term.value * (2 / k), sinhc_term.value * (1 / k)};
}

// The factor that turns a score at curvature -1 into a logit.
template <class T>
HK_INLINE T get_logit_scale(const MatmulLogSumExp<T>& a) {
  const double factor = a.score == Score::dot ? 1 : a.score == Score::lorentz ? sqrt(a.k) : a.k;
  return minimum<double>(factor / *a.temperature, std::numeric_limits<T>::max() / 2);
}

// On CUDA the correctly rounded forms of these two branch, which stops a thread from overlapping
// its pairs. Both are within 3 ulp for normal numbers.
template <class R>
HK_INLINE R compute_fast_sqrt(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<R, float>) return x * rsqrtf(x);
#endif
  return sqrt(x);
}

template <class R>
HK_INLINE R compute_fast_quotient(R x, R y) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<R, float>) return __fdividef(x, y);
#endif
  return x / y;
}

// See LorentzPair::get_radial_factor. It is linear, so the last two arguments may be sums of pairs.
template <class R>
HK_INLINE R compute_radial_factor(const RowTerms<R>& own, R space_product, R other_time) {
  return own.log_scale_slope * space_product - own.height_slope * other_time;
}

// Two points at curvature -1 and distance d. Every formula is symmetric in them.
template <class R>
struct LorentzPair {
  R scale, space_product;  // the product of the points' space coordinates is scale · dot_product
  R excess, sinh;          // cosh(d) - 1 and sinh(d)

  LorentzPair() = default;
  HK_INLINE LorentzPair(R dot_product, const RowTerms<R>& x, const RowTerms<R>& y) {
    constexpr auto epsilon = std::numeric_limits<Scalar<R>>::epsilon();
    scale = x.scale * y.scale;
    space_product = scale * dot_product;
    const R time_excess = x.height * y.height + (x.height + y.height);
    // The floor is the rounding error of the difference. It bounds the gradient of a near pair.
    constexpr auto min_excess = epsilon * epsilon * epsilon * epsilon;
    excess = maximum(time_excess - space_product, time_excess * epsilon + min_excess);
    // Above 2 / epsilon, sinh(d) rounds to `excess`, whose square could overflow.
    const R bounded = minimum(excess, R{} + 2 / epsilon);
    sinh = maximum(compute_fast_sqrt(bounded * (bounded + 2)), excess);
  }

  HK_INLINE R compute_distance() const { return log1p(excess + sinh); }

  static HK_INLINE R get_score(Score score, R distance) {
    return score == Score::lorentz ? -distance : -distance * distance;
  }

  // The derivative of the score by `space_product`.
  HK_INLINE R compute_slope(Score score, R distance) const {
    return compute_fast_quotient(score == Score::lorentz ? R{} + 1 : distance + distance, sinh);
  }

  // With g the gradient of `space_product`, the pair adds to the gradient of the row `own`
  // g · (scale · other + get_radial_factor(own, other) · own).
  HK_INLINE R get_radial_factor(const RowTerms<R>& own, const RowTerms<R>& other) const {
    return compute_radial_factor(own, space_product, other.height + 1);
  }
};

// exp(logit - largest logit). Subtracting before scaling gives exactly 1 for the largest score,
// however large.
template <class R>
HK_INLINE R compute_softmax_term(R score, R max_score, Scalar<R> logit_scale) {
  const Scalar<R> base2_scale = logit_scale * Scalar<R>(1.44269504088896340736);
  return exp2((score - max_score) * base2_scale);
}

// The minimum allows for a score that the two passes round differently.
template <class R>
HK_INLINE R compute_score_gradient(R score, R max_score, R weight, Scalar<R> logit_scale) {
  return weight * compute_softmax_term(minimum(score, max_score), max_score, logit_scale);
}

// The normalizer of no keys. Its maximum is finite, so that a score of -∞ adds 0 and not NaN.
template <class R>
HK_INLINE Normalizer<R> make_empty_normalizer() {
  return {R{} + std::numeric_limits<Scalar<R>>::lowest(), R{}};
}

template <class R>
HK_INLINE void raise_maximum(Normalizer<R>& normalizer, R score, Scalar<R> logit_scale) {
  const R max_score = maximum(normalizer.max_score, score);
  normalizer.sum *= compute_softmax_term(normalizer.max_score, max_score, logit_scale);
  normalizer.max_score = max_score;
}

template <class T>
HK_INLINE Normalizer<T> merge_normalizers(Normalizer<T> a, Normalizer<T> b, T logit_scale) {
  raise_maximum(a, b.max_score, logit_scale);
  a.sum += b.sum * compute_softmax_term(b.max_score, a.max_score, logit_scale);
  return a;
}

// Merges the parts of the query at `index` of batch × queries, and writes its result.
template <class T>
HK_INLINE void finish_query(const MatmulLogSumExp<T>& a, int64_t index, T logit_scale) {
  const int64_t total_count = a.batch * a.queries.count;
  Normalizer<T> total = get_record<Normalizer>(a.partial_normalizers, index);
  for (int64_t part = 1; part < a.keys.parts; ++part) {
    total = merge_normalizers(
        total, get_record<Normalizer>(a.partial_normalizers, part * total_count + index),
        logit_scale);
  }
  get_record<Normalizer>(a.normalizers, index) = total;
  const bool has_overflow = total.max_score == infinity<T>;
  a.out[index] = has_overflow ? infinity<T> : total.max_score * logit_scale + std::log(total.sum);
}

// The `weight` of compute_score_gradient.
template <class T>
HK_INLINE T compute_query_weight(const MatmulLogSumExp<T>& a, int64_t index, T logit_scale) {
  return a.grad[index] * logit_scale / get_record<Normalizer>(a.normalizers, index).sum;
}

}  // namespace hk::HK_BACKEND
