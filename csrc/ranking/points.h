// Detects points on the hyperboloid in tables that must hold tangents.
#pragma once

#include "common/half.h"
#include "ranking/kernel.h"

namespace hk::HK_BACKEND {

constexpr const char* points_message =
    "both tables hold points on the hyperboloid, but this score takes tangents at the "
    "origin: use the score lorentz_points or lorentz_points_sq in ranking_loss and topk, or pass "
    "lorentz.logmap0(points, k=curvature_k)[:, 1:]";

// Whether all rows of both tables have time = √(k + ‖space‖²), up to rounding. A table of
// tangents fails on its first row. Rows with no space component are valid as either.
template <class S>
HK_INLINE bool contains_points(const CheckTangents<S>& a) {
  constexpr double tolerance = is_half<S> ? 0x1p-6 : 1e-5;
  bool has_space = false;
  for (int side = 0; side < 2; ++side) {
    const int64_t row_count = side ? a.item_count : a.user_count;
    if (row_count == 0 || a.width < 2) return false;
    for (int64_t row = 0; row < row_count; ++row) {
      const S* x = side ? a.items[row] : a.users[row];
      const double time = widen(x[0]);
      if (!(time > 0 && time * time >= *a.k * (1 - 2 * tolerance))) return false;
      double space_square = 0;
      for (int64_t i = 1; i < a.width; ++i) space_square += double(widen(x[i])) * widen(x[i]);
      const double ratio = (*a.k + space_square) / (time * time);
      if (!(ratio >= 1 - 2 * tolerance && ratio <= 1 + 2 * tolerance)) return false;
      has_space |= space_square > 0;
    }
  }
  return has_space;
}

}  // namespace hk::HK_BACKEND
