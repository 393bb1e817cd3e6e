// One Riemannian optimiser step as one program. The point X, its Euclidean gradient Y and the
// momentum V span every vector involved, so the whole step is arithmetic on their weights.
#pragma once

#include "lorentz/maps.h"

namespace hk::HK_BACKEND {

template <LorentzOp Rule>
struct Step {
  static constexpr bool has_momentum = Rule != LorentzOp::sgd_step;
  static constexpr int space = 1, outputs = 1 + has_momentum;
  static constexpr unsigned products =
      dot(X, X) | dot(X, Y) | dot(Y, Y) | (has_momentum ? dot(X, V) | dot(Y, V) | dot(V, V) : 0);
  static constexpr unsigned times = make_set(Y), terms = get_used_vectors(products);

  template <class R>
  static HK_INLINE Combination<R> mix(R a, const Combination<R>& p, R b, const Combination<R>& q) {
    Combination<R> sum{{}, a * p.time + b * q.time};
    for_each_in<terms>([&](int i) { sum.weight[i] = a * p.weight[i] + b * q.weight[i]; });
    return sum;
  }

  // ⟨p,q⟩ for tangents at X. Their parts along X have no wedge with it.
  template <class R>
  static HK_INLINE R product(const Row<R>& r, const Combination<R>& p, const Combination<R>& q) {
    R euclidean{}, wedge_product{};
    for_products<products>([&](int i, int j) {
      const R both = p.weight[i] * q.weight[j] + (i == j ? R{} : p.weight[j] * q.weight[i]);
      euclidean += both * r.dot[i][j];
      if (i != X) wedge_product += both * (r.dot[X][X] * r.dot[i][j] - r.dot[X][i] * r.dot[X][j]);
    });
    return tangent_product(r, euclidean, wedge_product);
  }

  template <class R, class T>
  static HK_INLINE Result<R> evaluate(const Row<R>& r, const LorentzSettings<T>& s) {
    const R one = R{} + 1.0, x0 = compute_time(r, X);
    const Combination<R> point{{one}, x0};
    // Decay adds λ·x to the Euclidean gradient, whose tangent part is 2λx₀²/k · x in space.
    Combination<R> gradient = ToTangent<-1>::apply(r);
    const R decay = 2 * s.weight_decay * x0 / r.k;
    gradient.weight[X] += decay * x0;
    gradient.time += decay * r.dot[X][X];

    Result<R> result{};
    Combination<R> direction = gradient, momentum{};
    R length = -*s.rate * one;
    if constexpr (has_momentum) {
      const Combination<R> old{{R{}, R{}, one}, r.dot[X][V] / x0};
      direction = momentum = mix(s.momentum * one, old, (1 - s.dampening) * one, gradient);
      if (s.nesterov) direction = mix(one, gradient, s.momentum * one, momentum);
    }
    if constexpr (Rule == LorentzOp::adam_step) {
      const R square = maximum(product(r, gradient, gradient), R{});
      result.scalar = s.beta2 * r.scalar + (1 - s.beta2) * square;
      const R denominator = sqrt(result.scalar / (1 - pow(s.beta2, *s.step))) + s.epsilon;
      length /= (1 - pow(s.momentum, *s.step)) * denominator;
    }

    // Follow the geodesic, and parallel-transport the momentum along it.
    const R square = length * length * maximum(product(r, direction, direction), R{}) / r.k;
    const R coshm1c_term = coshm1c(square), sinhc_term = sinhc(square);
    result.out[0] = mix(square * coshm1c_term + 1.0, point, sinhc_term * length, direction);
    if constexpr (has_momentum) {
      const R projection = length * product(r, direction, momentum) / r.k;
      result.out[1] =
          mix(one, momentum, projection, mix(sinhc_term, point, coshm1c_term * length, direction));
    }
    return result;
  }
};

}  // namespace hk::HK_BACKEND
