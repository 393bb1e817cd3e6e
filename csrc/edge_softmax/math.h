// An entry's softmax or gradient, from the totals of its row.
#pragma once

#include "common/half.h"
#include "edge_softmax/kernel.h"

namespace hk::HK_BACKEND {

// Over some entries: the largest score, the sum of the weights, and that of weight · grad.
template <class R>
struct SoftmaxTotals {
  // A finite start gives a score of -inf the weight 0, even if there is no other score.
  R max = R{} + std::numeric_limits<Scalar<R>>::lowest();
  R sum{}, dot{};

  HK_INLINE R compute_weight(R score) const { return exp(score - max); }
};

template <class R>
struct SoftmaxFormula {
  R inverse_sum, mean_grad;

  HK_INLINE explicit SoftmaxFormula(const SoftmaxTotals<R>& row)
      : inverse_sum(select(row.sum == 0, R{}, 1 / row.sum)), mean_grad(row.dot * inverse_sum) {}

  HK_INLINE R compute_probability(R weight) const { return weight * inverse_sum; }
  HK_INLINE R compute_gradient(R weight, R grad) const {
    return compute_probability(weight) * (grad - mean_grad);
  }
};

}  // namespace hk::HK_BACKEND
