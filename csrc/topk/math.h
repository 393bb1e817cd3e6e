// Upper bounds on the scores, and the heap of one user's best items.
#pragma once

#include "ranking/score.h"
#include "topk/kernel.h"

namespace hk::HK_BACKEND {

// Items are compared by factor(user) · factor(item) · cos θ - penalty(item). That is the dot or
// cosine score itself. For the Lorentz scores, with norms a and b at curvature -1, it is
// tanh(a) sinh(b) cos θ - (cosh(b) - 1) = 1 - cosh(d) / cosh(a). `gain` is factor / norm.
template <class R>
struct RowStatistics {
  R norm, gain, factor, penalty;

  static HK_INLINE RowStatistics read(Matrix<const R> statistics, int64_t row) {
    return {statistics[0][row], statistics[1][row], statistics[2][row], statistics[3][row]};
  }
};

constexpr double max_radius = 60;

// The norm has a floor, against underflow, and b a cap, against overflow. Neither lowers an
// estimate.
template <class Args, class R>
HK_INLINE RowStatistics<R> compute_statistics(const Args& a, R square, bool of_users) {
  const R norm = sqrt(square), min_norm = R{} + 1e-15,
          floored = select(norm < min_norm, min_norm, norm);
  R factor = floored, penalty{};
  if (a.score == Score::cosine) {
    factor = floored / floored_length(square);
  } else if (a.score != Score::dot) {
    const double scale = 1 / sqrt(a.curvature_k);
    const R radius = minimum(floored * scale, R{} + max_radius),
            exact = minimum(norm * scale, radius);
    factor = radius * sinhc(radius * radius);
    if (of_users) factor /= sqrt(1 + factor * factor);
    penalty = exact * exact * coshm1c(exact * exact);
  }
  return {floored, factor / floored, factor, penalty};
}

// A bound on the relative rounding error of a product of two rows and of what follows it.
template <class T>
HK_INLINE T get_rounding_bound(int64_t width) {
  return maximum<double>((width + 16) * double(std::numeric_limits<T>::epsilon()), 1e-10);
}

// The score of a pair with this dot product or, for the Lorentz scores, an upper bound as above.
template <class S, class T>
HK_INLINE T estimate(const TopK<S>& a, T product, const RowStatistics<T>& user,
                     const RowStatistics<T>& item) {
  const T rounding_bound = a.score >= Score::lorentz ? get_rounding_bound<T>(a.width) : 0;
  return product * user.gain * item.gain + rounding_bound * user.factor * item.factor -
         (1 - rounding_bound) * item.penalty;
}

// The estimate that an item must exceed to beat a Lorentz score, for a user of this squared norm.
template <class S>
HK_INLINE Real<S> get_lorentz_threshold(const TopK<S>& a, double score, double user_square) {
  const double d = (a.score == Score::lorentz ? -score : sqrt(-score)) / sqrt(a.curvature_k);
  const double radius = sqrt(user_square / a.curvature_k);
  const double ratio = exp(d - radius) * (1 + exp(-2 * d)) / (1 + exp(-2 * radius));
  return 1 - ratio * (1 + 1e-10);
}

// A binary heap with the worst entry on top. Of two equal scores, the higher index is the worse.
template <class T>
struct Heap {
  T* scores;
  int64_t* indices;

  HK_INLINE void clear(int64_t size) {
    for (int64_t i = 0; i < size; ++i) scores[i] = -infinity<T>, indices[i] = -1;
  }

  // Returns whether the entry displaced the worst one.
  HK_INLINE bool offer(T score, int64_t index, int64_t size) {
    if (!is_worse(0, score, index)) return false;
    replace_worst(score, index, size);
    return true;
  }

  // Best first.
  HK_INLINE void sort(int64_t size) {
    for (int64_t last = size - 1; last > 0; --last) {
      const T score = scores[0];
      const int64_t index = indices[0];
      replace_worst(scores[last], indices[last], last);
      scores[last] = score, indices[last] = index;
    }
  }

  HK_INLINE bool is_worse(int64_t position, T score, int64_t index) const {
    return (scores[position] < score) | ((scores[position] == score) & (indices[position] > index));
  }

  HK_INLINE void replace_worst(T score, int64_t index, int64_t size) {
    int64_t hole = 0;
    for (int64_t child = 1; child < size; child = 2 * hole + 1) {
      if (child + 1 < size) child += is_worse(child + 1, scores[child], indices[child]);
      if (!is_worse(child, score, index)) break;
      scores[hole] = scores[child], indices[hole] = indices[child];
      hole = child;
    }
    scores[hole] = score, indices[hole] = index;
  }
};

}  // namespace hk::HK_BACKEND
