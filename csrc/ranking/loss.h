// The ranking losses of one row.
#pragma once

#include "common/scalar.h"
#include "ranking/kernel.h"

namespace hk::HK_BACKEND {

template <class T>
struct RowLoss {
  T loss, grad_positive, score_term;
};

// `gaps` iterates over the row's negative - positive. sum(f) adds up f(gap), store(f)
// also writes it over the negative score, scale(c) multiplies what was written, and find_max() is
// the largest gap or zero. exclude(indices, item) sets the negative scores of `item` to -∞, which
// gives every loss a zero term and derivative, and returns their count.
template <class T, class Gaps>
HK_INLINE RowLoss<T> compute_row_loss(const ScoreLoss<T>& a, int64_t row, const Gaps& gaps) {
  const int excluded_count = gaps.exclude(a.negative_idx[row], *a.positive_idx[row]);
  const T inverse_temperature = 1 / *a.temperature, grad = *a.weight[row] * inverse_temperature;
  // The derivatives of a row sum to zero, so their products with its gaps and scores sum alike.
  const auto sum_products = [&](auto derivative) {
    const auto multiply = [=](auto gap) {
      const auto factor = derivative(gap);
      return select(factor == 0, factor, factor * gap);
    };
    return a.score_terms ? gaps.sum(multiply) : T{};
  };
  if (a.loss == Loss::softmax) {
    // Scaling after the subtraction keeps the largest term at exactly 1, however large the gaps.
    const T max_gap = gaps.find_max(), positive_term = exp(-max_gap * inverse_temperature);
    const auto term = [=](auto gap) { return exp((gap - max_gap) * inverse_temperature); };
    const T product_sum = sum_products(term), negative_sum = gaps.store(term);
    const T scale = grad / (positive_term + negative_sum);
    gaps.scale(scale);
    return {max_gap * inverse_temperature +
                log1p(max_gap > 0 ? negative_sum - 1 + positive_term : negative_sum),
            -scale * negative_sum, scale * product_sum};
  }
  const T mean_factor = T(1) / maximum<int64_t>(a.columns - excluded_count, 1);
  const T scale = grad * mean_factor, margin = T(a.margin);
  if (a.loss == Loss::margin) {
    const auto hinge = [=](auto gap) {
      return maximum(gap * inverse_temperature + margin, decltype(gap){});
    };
    const auto derivative = [=](auto gap) {
      return select(hinge(gap) > 0, decltype(gap){} + scale, hinge(gap));  // else 0 or NaN
    };
    const T product_sum = sum_products(derivative);
    return {mean_factor * gaps.sum(hinge), -gaps.store(derivative), product_sum};
  }
  const auto softplus = [=](auto gap) {
    gap *= inverse_temperature;
    return maximum(gap, decltype(gap){}) + log1p(exp(minimum(gap, -gap)));
  };
  const auto derivative = [=](auto gap) { return scale / (1 + exp(-gap * inverse_temperature)); };
  const T product_sum = sum_products(derivative);
  return {mean_factor * gaps.sum(softplus), -gaps.store(derivative), product_sum};
}

template <class T>
HK_INLINE void store_row_loss(const ScoreLoss<T>& a, int64_t row, const RowLoss<T>& result) {
  a.out[row] = result.loss, *a.positive[row] = result.grad_positive;
  if (a.score_terms) a.score_terms[row] = result.score_term;
}

}  // namespace hk::HK_BACKEND
