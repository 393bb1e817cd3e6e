// Transposes a small matrix, one square of SIMD registers at a time.
#pragma once

#include "cpu/shuffles.h"

namespace hk::HK_BACKEND {

// Alternating groups of Size lanes from `a` and `b`: their even groups, or their odd ones.
template <int Size, int IsOdd, class V, int... Lane>
HK_INLINE V interleave_groups(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int b_offset = sizeof...(Lane) - Size;
  return shuffle_pair<(Lane + IsOdd * Size + (Lane & Size ? b_offset : 0))...>(a, b);
}

// Transposes the squares of 2 · Size lanes within `block`.
template <int Size, class V, int Count>
HK_INLINE void transpose_registers(V (&block)[Count]) {
  constexpr std::make_integer_sequence<int, Count> lane;
  HK_UNROLL
  for (int i = 0; i < Count; ++i) {
    if (i & Size) continue;
    const V a = block[i], b = block[i | Size];
    block[i] = interleave_groups<Size, 0>(a, b, lane);
    block[i | Size] = interleave_groups<Size, 1>(a, b, lane);
  }
  if constexpr (Size > 1) transpose_registers<Size / 2>(block);
}

// to[j][i] = from[i][j], for `row_count` rows of `from`.
template <class T>
void transpose(Matrix<T> to, Matrix<const T> from, int64_t row_count, int64_t column_count) {
  constexpr int size = lanes<T>;
  if (row_count < size || column_count < size) {
    for (int64_t i = 0; i < row_count; ++i) {
      for (int64_t j = 0; j < column_count; ++j) to[j][i] = from[i][j];
    }
    return;
  }
  // The last square of each dimension overlaps the previous one, so no access is masked.
  for (int64_t i = 0; i < row_count; i += size) {
    for (int64_t j = 0; j < column_count; j += size) {
      const int64_t row = minimum(i, row_count - size), column = minimum(j, column_count - size);
      Vector<T> block[size];
      HK_UNROLL
      for (int k = 0; k < size; ++k) block[k] = load(from[row + k] + column);
      transpose_registers<size / 2>(block);
      HK_UNROLL
      for (int k = 0; k < size; ++k) store(to[column + k] + row, block[k]);
    }
  }
}

}  // namespace hk::HK_BACKEND
