#pragma once

#include "common/scalar.h"

namespace hk::HK_BACKEND {

template <class R>
struct Hinge {
  R loss, grad_predicted, grad_logits[2];  // the second prediction's gradient is the negated first
};

// max(0, 1 - scale · (gap in predictions) · (gap in labels)) for two edges.
template <class R, class T>
HK_INLINE Hinge<R> compute_hinge(R predicted_gap, R first_logit, R second_logit, T scale) {
  const R first = 1 / (1 + exp(-first_logit)), second = 1 / (1 + exp(-second_logit));
  const R loss = maximum(1 - scale * predicted_gap * (first - second), R{});
  const R derivative = select(loss > 0, R{} - scale, loss);  // else 0 or NaN
  return {loss,
          derivative * (first - second),
          {derivative * predicted_gap * first * (1 - first),
           derivative * predicted_gap * second * (second - 1)}};
}

}  // namespace hk::HK_BACKEND
