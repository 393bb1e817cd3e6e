#pragma once

#include "common/random.h"
#include "sampling/kernel.h"

namespace hk::HK_BACKEND {

HK_INLINE int64_t count_unseen(const SampleNegatives& a, int64_t row) {
  return a.items - (a.offsets[a.user_idx[row] + 1] - a.offsets[a.user_idx[row]]);
}

// Makes draws [first, first + Draws) of a row. They share a list, so their searches advance in
// step, which lets the CPU run them as SIMD lanes.
template <int Draws>
HK_INLINE void draw_unseen(const SampleNegatives& a, int64_t row, int64_t first) {
  const int32_t* seen = a.seen + a.offsets[a.user_idx[row]];
  const int32_t unseen = count_unseen(a, row);
  const uint64_t key = *a.key;
  const int64_t position = row * a.count + first;
  int32_t rank[Draws], passed[Draws] = {};
  HK_SIMD
  for (int i = 0; i < Draws; ++i) rank[i] = draw_below(unseen, key, position + i);
  // seen[j] - j unseen items come before seen[j]. All lanes can compare themselves with every
  // entry of a short list for less than the gathers of a search.
  const int32_t size = a.items - unseen, scanned = size <= 16 * (Draws - 1) ? size : 0;
  for (int32_t j = 0; j < scanned; ++j) {
    HK_SIMD
    for (int i = 0; i < Draws; ++i) passed[i] += seen[j] - j <= rank[i];
  }
  for (int32_t remaining = size - scanned + 1; remaining > 1; remaining -= remaining / 2) {
    HK_SIMD
    for (int i = 0; i < Draws; ++i) {
      const int32_t j = passed[i] + remaining / 2 - 1;
      passed[i] += (seen[j] - j <= rank[i]) * (remaining / 2);
    }
  }
  for (int i = 0; i < Draws; ++i) a.out[position + i] = rank[i] + passed[i];
}

}  // namespace hk::HK_BACKEND
