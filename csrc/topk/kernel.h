// The best k items of every user, without the score matrix. Products of low precision, with their
// worst rounding error added, bound the scores from above. This screen is compared with each user's
// threshold, a lower bound on its k-th best score, and only the few items that pass are scored.
#pragma once

#include "common/backend.h"
#include "ranking/kernel.h"

namespace hk {

// Prepares a table for the screen. The outputs have their rows padded to a multiple of 64.
template <class S>
struct TableStatistics {
  Score score;
  double curvature_k;
  bool of_users;  // CUDA only
  Matrix<const S> table;
  int64_t rows, width;
  // CUDA: the four fields of RowStatistics (math.h), unpadded. CPU: the four of ItemTerms,
  // each followed by a quarter of the axis (axis.h).
  Matrix<Real<S>> out;
  double max_norm;  // of a row that can be ranked
  // CUDA only, with the width padded to a multiple of 32.
  Float16* directions;    // width / 32 × rows × 32: the rows at unit length
  Real<S>* screen_terms;  // rows × 2: factor and penalty, as the screen uses them
  // CPU only, with the width padded to a multiple of 4.
  uint8_t* codes;           // rows / 16 × width / 4 × 16 × 4: see quantization.h
  uint8_t* has_unrankable;  // set to 1 if a row's norm is NaN, or near `max_norm` or above it
};

// Each of `splits` item ranges has its own result list, so that few users still fill a device.
template <class S>
struct TopK {
  using T = Real<S>;
  Score score;
  double curvature_k;
  Matrix<const S> users, items;
  Matrix<const T> user_statistics, item_statistics;  // the CPU takes only those of the items
  int64_t user_count, item_count, width, k, splits;
  const int64_t* excluded_offsets;  // optional
  const int32_t* excluded;          // ascending within a user
  T* scores;                        // user_count × splits × k, best first, padded with -inf
  int64_t* indices;                 // likewise, padded with -1
  double max_norm;
  // CUDA only, as in TableStatistics. A user affected by an unrankable row gets NaN and -1.
  const Float16 *user_directions, *item_directions;
  const T *user_screen_terms, *item_screen_terms;
  // CPU only. Without `item_codes` and `item_statistics`, the rows themselves are the screen.
  const uint8_t* item_codes;
  const uint8_t* item_mask;  // optional: 0 for an item that every user skips, and otherwise 1
  uint8_t* has_unrankable;
};

}  // namespace hk
