// The direction that the rows of a collapsed table share. The screen's error is relative to the
// norms of the vectors that it rounds, so it would exceed the differences between such rows. Their
// components along this axis are therefore multiplied exactly, and only the rest is rounded. Other
// tables have the axis 0, and skip that work.
#pragma once

#include "cpu/parallel.h"
#include "topk/kernel.h"
#include "topk/quantization.h"

namespace hk::HK_BACKEND {

// An element of the axis, which is padded to whole chunks and stored after the items' terms.
template <class T>
HK_INLINE T& get_axis_element(Matrix<T> terms, int64_t item_count, int64_t column) {
  return terms[column % 4][round_up(item_count, 64) + column / 4];
}

// The axis is the mean direction of a sample of rows, each with the sign that agrees with the rest.
template <class S>
void write_axis(const TableStatistics<S>& a) {
  constexpr double min_mean_cosine = 0.8;
  const int64_t sample_count = minimum<int64_t>(a.rows, 32);
  const Buffer<double> buffer(a.width + 1);
  double *total = buffer.data(), total_square = 0;
  std::memset(total, 0, a.width * sizeof(double));
  for (int64_t sample = 0; sample < sample_count; ++sample) {
    const S* row = a.table[sample * a.rows / sample_count];
    double square = 0, product = 0;
    HK_SIMD_SUM(square, product)
    for (int64_t i = 0; i < a.width; ++i) {
      const double x = widen(row[i]);
      square += x * x, product += x * total[i];
    }
    if (!(square > 0)) continue;
    const double scale = std::copysign(1 / std::sqrt(square), product);
    for (int64_t i = 0; i < a.width; ++i) total[i] += scale * widen(row[i]);
  }
  for (int64_t i = 0; i < a.width; ++i) total_square += total[i] * total[i];
  const double norm = std::sqrt(total_square);
  const bool is_collapsed = norm > min_mean_cosine * sample_count;
  for (int64_t i = 0; i < round_up(a.width, chunk_width); ++i) {
    get_axis_element(a.out, a.rows, i) = is_collapsed && i < a.width ? total[i] / norm : 0;
  }
}

}  // namespace hk::HK_BACKEND
