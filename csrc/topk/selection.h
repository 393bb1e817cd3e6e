// One user's search on the CPU. Items that pass the screen are appended to a buffer, with both
// bounds on their estimate (math.h). Each time it has doubled, the k-th largest lower bound becomes
// the threshold, and the buffer is pruned. So only the items that remain at the end are scored,
// unless so many are within the screen's error of each other that the buffer fills.
#pragma once

#include "cpu/set_bits.h"
#include "topk/scoring.h"
#include "topk/sort.h"

namespace hk::HK_BACKEND {

constexpr int max_batch_items = 512;  // screened at once, in words of 64

// With the product p of a pair, its estimate is at most
// p · user.step · item.step + user.margin · item.margin - item.penalty. A table with an axis
// (axis.h) adds user.axial · item.axial + user.axial_margin · |item.axial|.
template <class T>
struct ItemTerms {
  const T *steps, *margins, *penalties, *axials;  // `axials` is null without an axis

  static ItemTerms read(Matrix<const T> terms, int64_t item, bool has_axis) {
    return {terms[0] + item, terms[1] + item, terms[2] + item,
            has_axis ? terms[3] + item : nullptr};
  }
};

// A relative bound on every error other than quantisation. For the Lorentz scores the largest is
// that of a float32 norm, which sinh multiplies by up to `max_radius`.
template <class Args>
HK_INLINE float get_screen_slack(const Args& a) {
  return minimum((a.score < Score::lorentz ? 2 : 16) * get_rounding_bound<float>(a.width), 0.5f);
}

// A batch of items, and a bit for each that may be returned.
struct ItemBatch {
  int64_t first;
  int count;
  uint64_t allowed[max_batch_items / 64];
};

template <class S>
class Selection {
  using T = Real<S>;

 public:
  T step, margin, axial, axial_margin;  // the user's terms of the screen

  const S* get_row() const { return row_; }

  // The number of entries in each of a user's arrays.
  static int64_t get_capacity(const TopK<S>& a) {
    return round_up(minimum(get_max_size(a) + a.k, a.item_count) + max_batch_items + 16, 16);
  }

  // `bounds` has two arrays, and `items` one. All users of a thread share the two `scratch` lists.
  void start(const TopK<S>& a, int64_t user, int64_t split, int64_t first_item, double square,
             T* bounds, int32_t* items, const ScoredItems<T>* scratch) {
    const T slack = get_screen_slack(a);
    penalty_margin_ = slack / (1 - slack);
    row_ = a.users[user], square_ = square, threshold_ = -infinity<T>;
    lower_bounds_ = bounds, upper_bounds_ = bounds + get_capacity(a), items_ = items;
    scratch_ = scratch, size_ = ranked_count_ = 0, pruning_size_ = get_pruning_size(a.k);
    const int64_t offset = (user * a.splits + split) * a.k;
    scores_ = a.scores + offset, indices_ = a.indices + offset;
    next_excluded_ = end_excluded_ = nullptr;
    if (!a.excluded_offsets) return;
    const int32_t* list = a.excluded + a.excluded_offsets[user];
    end_excluded_ = a.excluded + a.excluded_offsets[user + 1];
    next_excluded_ =
        list + find_first(end_excluded_ - list, [=](int64_t i) { return list[i] >= first_item; });
  }

  // Batches must come in ascending order. `products` and `terms` are padded to whole words.
  template <class Product>
  HK_INLINE void screen(const TopK<S>& a, const ItemBatch& batch, const Product* products,
                        ItemTerms<T> terms) {
    uint64_t passed[max_batch_items / 64];
    const int word_count = ceil_div(batch.count, 64);
    const T user_step = step, user_margin = margin;
    // An item passes unless `get_excess`, which has the sign of bound - threshold, is negative.
    const auto test_items = [&](auto get_excess) {
      for (int word = 0; word < word_count; ++word) {
        uint64_t failed = 0;
        HK_UNROLL
        for (int bit = 0; bit < 64; bit += lanes<T>) {
          const int i = 64 * word + bit;
          const auto product =
              __builtin_convertvector(load<sizeof(Product) * lanes<T>>(products + i), Vector<T>);
          const auto excess = typename Format<T>::Integers(get_excess(i, product));
          failed |= uint64_t(to_bitmask(excess < 0)) << bit;
        }
        passed[word] = batch.allowed[word] & ~failed;
      }
    };
    if (terms.axials) {
      test_items([&, threshold = threshold_, axial = axial, axial_margin = axial_margin](
                     int i, Vector<T> product) {
        const Vector<T> axials = load(terms.axials + i);
        return product * load(terms.steps + i) * user_step +
               (load(terms.margins + i) * user_margin - threshold - load(terms.penalties + i)) +
               (axials * axial + maximum(axials, -axials) * axial_margin);
      });
    } else if (a.score < Score::lorentz) {  // the penalties are 0
      const T relative_margin = user_margin / user_step, threshold = threshold_ / user_step;
      test_items([&](int i, Vector<T> product) {
        return product * load(terms.steps + i) +
               (load(terms.margins + i) * relative_margin - threshold);
      });
    } else {
      test_items([&, threshold = threshold_](int i, Vector<T> product) {
        return product * load(terms.steps + i) * user_step +
               (load(terms.margins + i) * user_margin - threshold - load(terms.penalties + i));
      });
    }
    for (; next_excluded_ < end_excluded_ && *next_excluded_ < batch.first + batch.count;
         ++next_excluded_) {
      const uint64_t i = *next_excluded_ - batch.first;
      passed[i / 64] &= ~(uint64_t{1} << i % 64);
    }
    // Writing indices in fixed groups avoids most mispredicted branches.
    int32_t* __restrict items = items_;
    int64_t size = size_;
    for (int word = 0; word < word_count; ++word) {
      uint64_t bits = passed[word];
      int32_t* to = items + size;
      size += __builtin_popcountll(bits);
      do {
        HK_UNROLL
        for (int i = 0; i < 3; ++i, bits &= bits - 1) {
          *to++ = 64 * word + __builtin_ctzll(bits | uint64_t{1} << 63);
        }
      } while (bits);
    }
    T* __restrict lower_bounds = lower_bounds_, * __restrict upper_bounds = upper_bounds_;
    for (int64_t index = std::exchange(size_, size); index < size; ++index) {
      const int i = items[index];
      T error = terms.margins[i] * user_margin,
        product = T(products[i]) * terms.steps[i] * user_step;
      if (terms.axials) {
        error += std::abs(terms.axials[i]) * axial_margin, product += terms.axials[i] * axial;
      }
      const T bound = product + error - terms.penalties[i];
      items[index] = batch.first + i, upper_bounds[index] = bound;
      lower_bounds[index] = bound - 2 * (error + terms.penalties[i] * penalty_margin_);
    }
    if (size < pruning_size_) return;
    prune(a);
    if (2 * size_ > get_max_size(a)) rank_buffered_items(a);
    pruning_size_ = minimum(get_pruning_size(maximum(size_, a.k)), get_max_size(a));
  }

  // Skips the items below `threshold` from now on. The result is then right only if `finish`
  // returns at least that.
  void assume_threshold(T threshold) { threshold_ = threshold; }

  // Writes the result, and returns a threshold below which no item could have changed it.
  T finish(const TopK<S>& a) {
    prune(a);
    rank_buffered_items(a);
    for (int64_t i = ranked_count_; i < a.k; ++i) scores_[i] = -infinity<T>, indices_[i] = -1;
    const T score = scores_[a.k - 1];
    if (a.score < Score::lorentz || ranked_count_ < a.k) return score;
    return widen_for_rounding(a, get_lorentz_threshold(a, score, square_));
  }

 private:
  static int64_t get_max_size(const TopK<S>& a) { return 6 * a.k + 1024; }
  static int64_t get_pruning_size(int64_t size) { return 2 * size; }

  // Nearly the largest number that k lower bounds reach, by bisection. A NaN bound counts as -∞.
  HK_INLINE T find_kth_lower_bound(int64_t k) const {
    const T* bounds = lower_bounds_;
    store(lower_bounds_ + size_, broadcast(T(NAN)));
    Vector<T> lows = broadcast(infinity<T>), highs = -lows;
    for (int64_t i = 0; i < size_; i += lanes<T>) {
      lows = minimum(lows, load(bounds + i)), highs = maximum(highs, load(bounds + i));
    }
    T low = maximum(threshold_, reduce_lanes(lows, [](auto x, auto y) { return minimum(x, y); }));
    T high = reduce_lanes(highs, [](auto x, auto y) { return maximum(x, y); });
    T result = -infinity<T>;
    for (int iteration = 0; iteration < 20; ++iteration) {
      const T middle = low / 2 + high / 2;
      typename Format<T>::Integers counts{};
      for (int64_t i = 0; i < size_; i += lanes<T>) counts -= load(bounds + i) >= middle;
      const int64_t count = sum(counts);
      if (count >= k) {
        result = low = middle;
        if (count <= k + 1 + k / 32) break;
      } else {
        high = middle;
      }
    }
    return result;
  }

  // An estimate below the result has a lower Lorentz score than `bound` even after rounding. That
  // moves cosh d by a relative d · tanh d · ε, and d · tanh d ≤ 2 ln cosh d.
  HK_INLINE T widen_for_rounding(const TopK<S>& a, double bound) const {
    const double square = square_ / a.curvature_k;
    const double log_cosh =
        minimum(maximum(-bound, 0.0), 710.0) + minimum(std::sqrt(square), square / 2);
    return bound - std::abs(1 - bound) * log_cosh * get_rounding_bound<T>(0);
  }

  __attribute__((noinline)) void prune(const TopK<S>& a) {
    if (size_ <= a.k) return;
    const T bound = find_kth_lower_bound(a.k);
    const T threshold = threshold_ =
        maximum(threshold_, a.score < Score::lorentz ? bound : widen_for_rounding(a, bound));
    T *lower_bounds = lower_bounds_, *upper_bounds = upper_bounds_;
    int32_t* items = items_;
    int64_t kept = 0, i = 0;
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4) {
      for (; i + 8 <= size_; i += 8) {
        const unsigned mask =
            ~_mm256_movemask_ps(__m256(load<32>(upper_bounds + i) < threshold)) & 255;
        const __m256i order = __m256i(get_set_bits<int32_t>(mask));
        const auto compress = [&](auto* array) {
          store(array + kept, _mm256_permutevar8x32_epi32(__m256i(load<32>(array + i)), order));
        };
        compress(lower_bounds), compress(upper_bounds), compress(items);
        kept += __builtin_popcount(mask);
      }
    }
#endif
    for (const int64_t size = size_; i < size; ++i) {
      const T upper_bound = upper_bounds[i];
      lower_bounds[kept] = lower_bounds[i], upper_bounds[kept] = upper_bound,
      items[kept] = items[i];
      kept += !(upper_bound < threshold);
    }
    size_ = kept;
  }

  // Scores the buffer and merges it into the output. Its items have higher indices than those
  // already there, so a stable sort gives ties to the lower index.
  __attribute__((noinline)) void rank_buffered_items(const TopK<S>& a) {
    T* scores = upper_bounds_;
    score_items(a, row_, square_, items_, size_, scores);
    const ScoredItems<T> list = scratch_[0];
    const T min_score = ranked_count_ == a.k ? scores_[a.k - 1] : -infinity<T>;
    int64_t count = ranked_count_;
    for (int64_t i = 0, size = std::exchange(size_, 0); i < size; ++i) {
      list.scores[count] = scores[i] + 0, list.items[count] = items_[i];  // -0 becomes 0
      count += scores[i] > min_score;
    }
    if (count == ranked_count_) return;
    for (int64_t i = 0; i < ranked_count_; ++i) {
      list.scores[i] = scores_[i], list.items[i] = indices_[i];
    }
    const ScoredItems<T> sorted = sort_descending(list, scratch_[1], count);
    ranked_count_ = minimum(count, a.k);
    for (int64_t i = 0; i < ranked_count_; ++i) {
      scores_[i] = sorted.scores[i], indices_[i] = sorted.items[i];
    }
    if (ranked_count_ < a.k) return;
    const T score = scores_[a.k - 1];
    threshold_ = maximum(
        threshold_, a.score < Score::lorentz ? score : get_lorentz_threshold(a, score, square_));
  }

  const S* row_;
  double square_;
  T threshold_, penalty_margin_, *lower_bounds_, *upper_bounds_, *scores_;
  int32_t* items_;
  int64_t* indices_;
  const ScoredItems<T>* scratch_;
  const int32_t *next_excluded_, *end_excluded_;
  int64_t size_, pruning_size_, ranked_count_;
};

}  // namespace hk::HK_BACKEND
