#pragma once

#include "common/scalar.h"
#include "rerank/kernel.h"

namespace hk::HK_BACKEND {

// Over the candidates that are not padding. It is NaN if there are none.
template <class T>
HK_INLINE float compute_mean_affinity(const Rerank<T>& a, int64_t user) {
  float total = 0;
  int32_t count = 0;
  for (int64_t index = 0; index < a.candidate_count; ++index) {
    total += a.affinities[user][index], count += a.candidates[user][index] >= 0;
  }
  return total / count;
}

template <class T>
HK_INLINE T compute_adjusted_score(const Rerank<T>& a, int64_t user, int64_t index, float mean) {
  const float affinity = a.affinities[user][index];
  const T score = a.scores[user][index];
  return affinity > 0 && mean > 0 ? score + T(a.scale * log1p(affinity / mean)) : score;
}

// Writes a candidate at its rank among the `adjusted` scores. For a few hundred candidates,
// counting the better ones is faster than a sort: it has no branches, and no dependencies.
template <class T>
HK_INLINE void write_at_rank(const Rerank<T>& a, int64_t user, int64_t index, const T* adjusted) {
  const T score = adjusted[index];
  int32_t rank = 0;
  for (int64_t other = 0; other < index; ++other) rank += adjusted[other] >= score;
  for (int64_t other = index; other < a.candidate_count; ++other) rank += adjusted[other] > score;
  a.out_scores[user][rank] = score;
  a.out_candidates[user][rank] = a.candidates[user][index];
}

}  // namespace hk::HK_BACKEND
