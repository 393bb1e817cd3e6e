// Checks index arrays, so that the kernels after them need not. The CPU throws std::out_of_range;
// CUDA stops the device.
#pragma once

#include "common/backend.h"

namespace hk {

// Every index must lie in [0, size) and, if `ascending`, be at least the one before it.
template <class Index>
struct CheckIndices {
  const char* name;
  const Index* indices;
  int64_t count, size;
  bool ascending;

  constexpr bool is_out_of_range(int64_t i) const { return uint64_t(indices[i]) >= uint64_t(size); }
  constexpr bool decreases_at(int64_t i) const { return indices[i] < indices[i - 1]; }
};

// Some rows of a CSR matrix must be sets: their columns increase strictly within [0, size).
struct CheckSets {
  const int64_t* offsets;
  const int32_t* columns;
  const int64_t* row_indices;  // `count` rows, known to exist; null for all of them
  int64_t count, rows, nonzeros, size;

  constexpr bool has_valid_offsets(int64_t row) const {
    return 0 <= offsets[row] && offsets[row] <= offsets[row + 1] && offsets[row + 1] <= nonzeros;
  }
  constexpr bool has_valid_ends(int64_t begin, int64_t end) const {
    return begin == end || (columns[begin] >= 0 && columns[end - 1] < size);
  }
};

[[noreturn]] void throw_out_of_range(const char* name, int64_t index, int64_t size);
[[noreturn]] void throw_decreasing(const char* name, int64_t position);
[[noreturn]] void throw_invalid_offset_range(int64_t first, int64_t last, int64_t entries);
[[noreturn]] void throw_unsorted_row(int64_t row, int64_t size);

}  // namespace hk
