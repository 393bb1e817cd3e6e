// The indices of a byte's set bits, for compacting eight lanes without a branch.
#pragma once

#include "cpu/vector.h"

namespace hk::HK_BACKEND {

template <class Index>
struct SetBitTable {
  alignas(32) Index of[256][8] = {};
  constexpr SetBitTable() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) of[byte][count++] = bit;
      }
    }
  }
};

// Ascending, and padded with zeros.
template <class Index>
HK_INLINE Vector<Index, 8 * sizeof(Index)> get_set_bits(unsigned byte) {
  static constexpr SetBitTable<Index> table;
  Vector<Index, 8 * sizeof(Index)> indices;
  std::memcpy(&indices, table.of[byte], sizeof(indices));
  return indices;
}

}  // namespace hk::HK_BACKEND
