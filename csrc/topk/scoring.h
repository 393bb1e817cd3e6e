// The CPU's products and exact scores of one user with a vector's worth of items.
#pragma once

#include "cpu/vector_math.h"
#include "topk/math.h"

namespace hk::HK_BACKEND {

template <class T>
struct RowProducts {
  Vector<T> products, squares;
};

// Lane i has the product of `user` and `get_row(i)`, and that row's squared norm.
template <class S, class GetRow>
HK_INLINE RowProducts<Real<S>> multiply_rows(const S* user, int64_t width, GetRow get_row) {
  using T = Real<S>;
  constexpr int batch = lanes<T> < 4 ? lanes<T> : 4;
  Vector<T> products[lanes<T>], squares[lanes<T>];
  HK_UNROLL
  for (int first = 0; first < lanes<T>; first += batch) {
    const S* rows[batch];
    HK_UNROLL
    for (int i = 0; i < batch; ++i) {
      rows[i] = get_row(first + i), products[first + i] = squares[first + i] = Vector<T>{};
    }
    for_each_vector<lanes<T>>(width, [&](int64_t column, auto size) {
      const Vector<T> x = load(user + column, size);
      HK_UNROLL
      for (int i = 0; i < batch; ++i) {
        const Vector<T> y = load(rows[i] + column, size);
        products[first + i] += x * y, squares[first + i] += y * y;
      }
    });
  }
  return {sum_each<lanes<T>>(products), sum_each<lanes<T>>(squares)};
}

// Writes the scores of `count` items, padded to whole vectors. A score does not depend on its lane.
template <class S>
__attribute__((flatten, noinline)) void score_items(const TopK<S>& a, const S* user,
                                                    double user_square, const int32_t* items,
                                                    int64_t count, Real<S>* scores) {
  using T = Real<S>;
  const auto get_row = [&](int64_t index) { return a.items[items[minimum(index, count - 1)]]; };
  const auto prefetch_rows = [&](int64_t first, int64_t row_count) {
    for (int64_t index = first; index < minimum(first + row_count, count); ++index) {
      prefetch(get_row(index), minimum<int64_t>(a.width, 128));
    }
  };
  constexpr int lookahead = 16;
  prefetch_rows(0, lookahead);
  if (a.score < Score::lorentz) {
    for (int64_t first = 0; first < count; first += lanes<T>) {
      prefetch_rows(first + lookahead, lanes<T>);
      const auto [products, squares] =
          multiply_rows(user, a.width, [&](int lane) { return get_row(first + lane); });
      store(scores + first, a.score == Score::dot ? products
                                                  : products / (T(floored_length(user_square)) *
                                                                floored_length(squares)));
    }
    return;
  }
  for (int64_t first = 0; first < count; first += lanes<double>) {
    prefetch_rows(first + lookahead, lanes<double>);
    Pair<Doubles> pairs{};
    for (int lane = 0; lane < lanes<double>; ++lane) {
      const Pair<double> pair = compute_exact_pair(user, get_row(first + lane), a.width);
      pairs.xx[lane] = pair.xx, pairs.yy[lane] = pair.yy, pairs.xy[lane] = pair.xy;
      pairs.dd[lane] = pair.dd, pairs.xd[lane] = pair.xd, pairs.fine_area[lane] = pair.fine_area;
    }
    store_doubles(scores + first, compute_score_value(a.score, pairs, a.curvature_k));
  }
}

}  // namespace hk::HK_BACKEND
