#include "cpu/parallel.h"
#include "indices/kernel.h"

namespace hk::HK_BACKEND {

// A branch-free scan detects errors. Only an invalid array is scanned again, for the message.
template <class Index>
void execute(const CheckIndices<Index>& a, const Context& context) {
  int is_invalid = 0;
  parallel_for(context, a.count, 1 << 17, [&](int64_t begin, int64_t end) {
    Index low = 0, high = -1;
    for (int64_t i = begin; i < end; ++i) {
      low = minimum(low, a.indices[i]);
      high = maximum(high, a.indices[i]);
    }
    int found = low < 0 || high >= a.size;
    if (a.ascending) {
      for (int64_t i = maximum<int64_t>(begin, 1); i < end; ++i) found |= a.decreases_at(i);
    }
    __atomic_fetch_or(&is_invalid, found, __ATOMIC_RELAXED);
  });
  for (int64_t i = 0; is_invalid && i < a.count; ++i) {
    if (a.is_out_of_range(i)) throw_out_of_range(a.name, a.indices[i], a.size);
    if (a.ascending && i > 0 && a.decreases_at(i)) throw_decreasing(a.name, i);
  }
}

void execute(const CheckSets& a, const Context&) {
  const auto check = [&](int64_t row) {
    if (!a.has_valid_offsets(row)) throw_unsorted_row(row, a.size);
    const int64_t begin = a.offsets[row], end = a.offsets[row + 1];
    int unordered = 0;
    for (int64_t e = begin + 1; e < end; ++e) unordered |= a.columns[e] <= a.columns[e - 1];
    if (unordered || !a.has_valid_ends(begin, end)) throw_unsorted_row(row, a.size);
    return end - begin;
  };
  // `row_indices` may repeat rows. Once they cost as much as a full scan, all rows are checked.
  int64_t done = 0;
  for (int64_t cost = 0; a.row_indices && done < a.count && cost <= a.nonzeros; ++done) {
    cost += check(a.row_indices[done]);
  }
  for (int64_t row = 0; done < a.count && row < a.rows; ++row) check(row);
}

}  // namespace hk::HK_BACKEND

HK_EXPORT(CheckIndices<int32_t>)
HK_EXPORT(CheckIndices<int64_t>)
HK_EXPORT(CheckSets)
