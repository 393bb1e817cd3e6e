// Row-wise operations on the hyperboloid ⟨x,x⟩ = -k, their gradients, and optimiser steps.
#pragma once

#include "common/backend.h"

namespace hk {

// The ops from `normalize` on take only float32 and float64, which shortens the build.
HK_ENUM(LorentzOp, expmap0, logmap0, projx, expmap, logmap, transp, proju, egrad2rgrad, dist0, dist,
        sqdist, tangent_dist, inner, arcosh, sgd_step, momentum_step, adam_step, normalize, transp0,
        to_poincare, from_poincare, normalize_timelike, expmap0_biased);

template <class T>
struct LorentzSettings {
  Number<T> k;
  // Optimiser steps only. Adam's first β is `momentum`, and `step` counts from 1.
  Number<T> rate, step;
  double weight_decay, momentum, dampening, beta2, epsilon;
  bool nesterov;
};

// The arithmetic of CUDA's sums over a row. The default depends on the device's float64 rate.
HK_ENUM(LoopArithmetic, automatic, float64, compensated);

// Forward:  in[0..2] → out[0] or scalar_out.
// Backward: in[0..2], and the result's gradient in in[3] or scalar_in → each input's gradient in
//           out[0..2], and each row's term of k's gradient in scalar_out.
// Step:     point, gradient and momentum in in[0..2] → point and momentum in out[0..1]; Adam's
//           second moment in scalar_in → scalar_out.
// Any output may be null, and may alias an input.
template <class S>
struct LorentzRows {
  LorentzOp op;
  bool backward;
  int64_t rows, width;
  Matrix<const S> in[4], scalar_in;
  Matrix<S> out[3], scalar_out;
  LorentzSettings<Real<S>> settings;
  // CUDA only, and 0 for the defaults: tests and benchmarks set them.
  LoopArithmetic arithmetic;
  int lane_bytes;  // the shared memory of one lane, which decides how many lanes share a row
};

}  // namespace hk
