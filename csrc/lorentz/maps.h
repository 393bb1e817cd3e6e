// The operations of hk.lorentz, in the form that program.h describes.
//
// Points and tangent vectors are read by their space coordinates alone. Their time coordinates
// follow from those, and the stored ones are too coarse to use far from the origin.
#pragma once

#include "lorentz/geometry.h"
#include "lorentz/program.h"

namespace hk::HK_BACKEND {

template <int Inputs, unsigned Products, unsigned Terms = 0, unsigned Times = 0, int Space = 1>
struct Reads {
  static constexpr int inputs = Inputs, space = Space;
  static constexpr unsigned products = Products, terms = Terms, times = Times;
};

constexpr unsigned pair_products = dot(X, X) | dot(Y, Y) | dot(X, Y) | dot(D, D) | dot(X, D);

// X and Y rescaled to curvature -1.
template <class R>
HK_INLINE Pair<R> get_unit_pair(const Row<R>& r) {
  const R scale = (R{} + 1.0) / r.k;
  return {r.dot[X][X] * scale, r.dot[Y][Y] * scale, r.dot[X][Y] * scale,
          r.dot[D][D] * scale, r.dot[X][D] * scale, r.fine_area * scale * scale};
}

// Whether a program measures a pair, and then whether this row needs `compute_fine_area`.
template <class Program>
constexpr bool measures_pair = (Program::products & pair_products) == pair_products;

template <class R>
HK_INLINE Pair<R> get_pair(const Row<R>& r) {
  return {r.dot[X][X], r.dot[Y][Y], r.dot[X][Y], r.dot[D][D], r.dot[X][D]};
}

template <class R>
HK_INLINE auto needs_fine_area(const Row<R>& r) {
  return get_pair(r).needs_fine_area();
}

template <class R>
HK_INLINE R compute_time(const Row<R>& r, int point) {
  return sqrt(r.k + r.dot[point][point]);
}

// The Lorentz product of two vectors tangent at x, from the Euclidean products of the vectors and
// of their wedges with x. Unlike -u₀v₀ + u·v it does not cancel.
template <class R>
HK_INLINE R tangent_product(const Row<R>& r, const R& euclidean, const R& wedge_product) {
  return (r.k * euclidean + wedge_product) / (r.k + r.dot[X][X]);
}

struct Expmap0 : Reads<1, dot(X, X), make_set(X)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const R sinhc_factor = sinhc(r.dot[X][X] / r.k);
    const R norm = r.dot[X][X] * sinhc_factor;
    return {{sinhc_factor}, sqrt(r.k + norm * sinhc_factor)};
  }
};

struct Logmap0 : Reads<1, dot(X, X), make_set(X)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    return {{asinhc(r.dot[X][X] / r.k)}, R{}};
  }
};

struct Projx : Reads<1, dot(X, X), make_set(X)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    return {{R{} + 1.0}, compute_time(r, X)};
  }
};

// cosh(n) x + sinh(n)/n · u, where u is Y and n is its Lorentz norm over √k.
struct Expmap : Reads<2, dot(X, X) | dot(X, Y) | dot(Y, Y), make_set(X, Y)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const R area = wedge(r.dot[X][X], r.dot[Y][Y], r.dot[X][Y]);
    const R square = tangent_product(r, r.dot[Y][Y], area) / r.k;
    const R cosh_term = square * coshm1c(square) + 1.0, sinhc_term = sinhc(square),
            x0 = compute_time(r, X);
    return {{cosh_term, sinhc_term}, cosh_term * x0 + sinhc_term * r.dot[X][Y] / x0};
  }
};

// d/sinh(d) · (y - cosh(d) x), with y - cosh(d) x = -δ - 2 sinh²(d/2) x.
struct Logmap : Reads<2, pair_products, make_set(X, D)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const Pair<R> pair = get_unit_pair(r);
    const R s = pair.compute_point_haversine(), x0 = compute_time(r, X);
    Combination<R> out{};
    out.weight[D] = -asinhc(s) / sqrt(s + 1.0);
    out.weight[X] = out.weight[D] * s * 2.0;
    out.time =
        out.weight[X] * x0 + out.weight[D] * pair.norm_gap() * r.k / (x0 + compute_time(r, Y));
    return out;
  }
};

// v + ⟨y,v⟩/(k - ⟨x,y⟩) · (x + y), with ⟨y,v⟩ = -⟨δ,v⟩ because v is tangent at x.
struct Transp : Reads<3, pair_products | dot(X, V) | dot(V, D), make_set(X, Y, V)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const Pair<R> pair = get_unit_pair(r);
    const R x0 = compute_time(r, X), times = x0 + compute_time(r, Y), v0 = r.dot[X][V] / x0;
    const R projection = pair.norm_gap() * v0 / times - r.dot[V][D] / r.k;
    const R coefficient = projection / (pair.compute_point_haversine() + 1.0) * 0.5;
    return {{coefficient, coefficient, R{} + 1.0}, v0 + coefficient * times};
  }
};

// Transp from the origin to X, of the tangent Y.
struct Transp0 : Reads<2, dot(X, X) | dot(X, Y), make_set(X, Y)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const R root = sqrt(r.k), time = r.dot[X][Y] / root;
    return {{time / (root + compute_time(r, X)), R{} + 1.0}, time};
  }
};

// expmap(p, transp0(p, Y)) with p = expmap0(X). The transport keeps the norm of the bias Y.
struct Expmap0Biased : Reads<2, dot(X, X) | dot(X, Y) | dot(Y, Y), make_set(X, Y)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const R scale = (R{} + 1.0) / r.k, xx = r.dot[X][X] * scale, yy = r.dot[Y][Y] * scale;
    const R sinhc_x = sinhc(xx), sinhc_y = sinhc(yy);
    const R cosh_x = sqrt(xx * sinhc_x * sinhc_x + 1.0);
    const R cosh_y = sqrt(yy * sinhc_y * sinhc_y + 1.0);
    const R product = r.dot[X][Y] * scale * sinhc_x * sinhc_y;
    return {{(cosh_y + product / (cosh_x + 1.0)) * sinhc_x, sinhc_y},
            (cosh_x * cosh_y + product) * sqrt(r.k)};
  }
};

// v + ⟨x,v⟩/k · x for any v, which is Y. A Euclidean gradient has its time negated first.
template <int TimeSign>
struct ToTangent : Reads<2, dot(X, X) | dot(X, Y), make_set(X, Y), make_set(Y)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const R x0 = compute_time(r, X), v0 = r.time[Y] * double(TimeSign);
    const R projection = (r.dot[X][Y] - x0 * v0) / r.k;
    return {{projection, R{} + 1.0}, (r.dot[X][Y] + projection * r.dot[X][X]) / x0};
  }
};

// In these two, the coordinates in the unit ball take the positions of the space coordinates.
struct ToPoincare : Reads<1, dot(X, X), make_set(X)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    return {{(R{} + 1.0) / (compute_time(r, X) + sqrt(r.k))}, R{}};
  }
};

struct FromPoincare : Reads<1, dot(X, X), make_set(X)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const R gap = -r.dot[X][X] + 1.0, nan = R{} + std::numeric_limits<double>::quiet_NaN();
    const R scale = sqrt(r.k) / select(get_value(gap) > 0, gap, nan);
    return {{scale * 2.0}, scale * (r.dot[X][X] + 1.0)};
  }
};

// The multiple of X that is a point, for any timelike X. The zero vector gives the origin.
struct NormalizeTimelike : Reads<1, dot(X, X), make_set(X), make_set(X)> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    const auto is_zero = (get_value(r.time[X]) == 0) && (get_value(r.dot[X][X]) == 0);
    const R inverse = select(is_zero, R{}, (R{} + 1.0) / r.time[X]);
    const R time = sqrt(r.k / (-(r.dot[X][X] * inverse * inverse) + 1.0));
    return {{time * inverse}, time};
  }
};

struct Dist0 : Reads<1, dot(X, X)> {
  template <class R>
  static HK_INLINE R apply(const Row<R>& r) {
    return sqrt(r.k) * distance(r.dot[X][X] / r.k) * 0.5;
  }
};

struct Dist : Reads<2, pair_products> {
  template <class R>
  static HK_INLINE R apply(const Row<R>& r) {
    return sqrt(r.k) * distance(get_unit_pair(r).compute_point_haversine());
  }
};

struct Sqdist : Reads<2, pair_products> {
  template <class R>
  static HK_INLINE R apply(const Row<R>& r) {
    return r.k * squared_distance(get_unit_pair(r).compute_point_haversine());
  }
};

struct TangentDist : Reads<2, pair_products, 0, 0, 0> {
  template <class R>
  static HK_INLINE R apply(const Row<R>& r) {
    return sqrt(r.k) * distance(get_unit_pair(r).compute_tangent_haversine());
  }
};

struct Inner : Reads<2, dot(X, Y), 0, make_set(X, Y)> {
  template <class R>
  static HK_INLINE R apply(const Row<R>& r) {
    return r.dot[X][Y] - r.time[X] * r.time[Y];
  }
};

// Each element is a row that has only a time coordinate.
struct Arcosh : Reads<1, 0, 0, make_set(X)> {
  template <class R>
  static HK_INLINE R apply(const Row<R>& r) {
    return distance((r.time[X] + -1.0) * 0.5);
  }
};

// X over its Euclidean length, for the cosine score.
struct Normalize : Reads<1, dot(X, X), make_set(X), 0, 0> {
  template <class R>
  static HK_INLINE Combination<R> apply(const Row<R>& r) {
    return {{(R{} + 1.0) / floored_length(r.dot[X][X])}, R{}};
  }
};

}  // namespace hk::HK_BACKEND
