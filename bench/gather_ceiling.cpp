// The memory reads of a sparse product and nothing else: one load from each cache line of each
// indexed row, prefetched `distance` rows ahead. `indices` has that many elements after `count`.
#include <cstdint>

namespace {

constexpr int line_bytes = 64, line_count = (ROW_BYTES + line_bytes - 1) / line_bytes;

// Descending order avoids the hardware's stream prefetcher.
template <bool IsDescending>
int sum_lines(const char* table, const int32_t* indices, int64_t count, int distance, int threads) {
  unsigned total = 0;
#pragma omp parallel for schedule(dynamic, 1 << 14) num_threads(threads) reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 16
    for (int j = 0; j < line_count; ++j) {
      const int line = IsDescending ? line_count - 1 - j : j;
      const int offset = line + 1 < line_count ? line * line_bytes : ROW_BYTES - 1;
      __builtin_prefetch(table + int64_t{indices[i + distance]} * ROW_BYTES + offset);
      total += table[int64_t{indices[i]} * ROW_BYTES + offset];
    }
  }
  return total;
}

}  // namespace

extern "C" int read_rows(const char* table, const int32_t* indices, int64_t count, int distance,
                         bool is_descending, int threads) {
  return (is_descending ? sum_lines<true> : sum_lines<false>)(table, indices, count, distance,
                                                              threads);
}
