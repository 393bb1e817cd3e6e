#include <cstring>

#include "cpu/parallel.h"
#include "optim/kernel.h"

namespace hk::HK_BACKEND {

template <class S>
void execute(const CopyRows<S>& a, const Context& context) {
  constexpr int prefetch_distance = 12, line_size = 64 / sizeof(S);
  if (a.width == 0) return;
  parallel_for(context, a.count, get_grain_size(a.width + 32), [a](int64_t begin, int64_t end) {
    // The hardware prefetches the rest of a long row.
    const int64_t prefetch_width = minimum<int64_t>(a.width, 8 * line_size);
    for (int64_t i = begin; i < end; ++i) {
      const S* next = a.table + a.indices[minimum(i + prefetch_distance, end - 1)] * a.width;
      for (int64_t column = 0; column < prefetch_width; column += line_size)
        __builtin_prefetch(next + column);
      __builtin_prefetch(next + prefetch_width - 1);
      S *table_row = a.table + a.indices[i] * a.width, *row = a.rows + i * a.width;
      std::memcpy(a.to_table ? table_row : row, a.to_table ? row : table_row, a.width * sizeof(S));
    }
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(CopyRows)
