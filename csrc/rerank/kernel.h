// Re-ranks each user's candidates by their affinity to the user's items. The affinities are the
// entries of a sparse product, history · neighbours, at the candidates alone. Each is summed in the
// order of the history, so results repeat.
#pragma once

#include "common/backend.h"

namespace hk {

// A CSR matrix whose columns ascend within a row.
struct WeightedLists {
  const int64_t* offsets;
  const int32_t* columns;
  const float* weights;
};

// out[u][c] = Σ_i history[u, i] · neighbors[i, candidates[u][c]], or 0 if that candidate is -1.
struct Affinities {
  WeightedLists history, neighbors;
  Matrix<const int64_t> candidates;
  int64_t user_count, candidate_count, item_count;
  Matrix<float> out;
};

// Adds scale · log(1 + affinity / the user's mean affinity) to each score, and sorts each user's
// candidates by the result, best first and stably. Padding, -1 with the score -inf, stays last.
template <class T>
struct Rerank {
  Matrix<const T> scores;
  Matrix<const int64_t> candidates;
  Matrix<const float> affinities;
  int64_t user_count, candidate_count;
  double scale;
  Matrix<T> out_scores;
  Matrix<int64_t> out_candidates;
};

}  // namespace hk
