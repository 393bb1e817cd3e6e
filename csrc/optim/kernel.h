// Moves the rows of a row-sparse optimiser step. Their positions are random and known in advance,
// so they are prefetched. CUDA uses torch's index_select and index_copy_.
#pragma once

#include "common/backend.h"

namespace hk {

// rows[i] = table[indices[i]], or the reverse if `to_table`. Both are contiguous, and the indices
// are distinct and in range.
template <class S>
struct CopyRows {
  static constexpr bool cpu_only = true;
  S *table, *rows;
  const int64_t* indices;
  int64_t count, width;
  bool to_table;
};

}  // namespace hk
