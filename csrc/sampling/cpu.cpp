#include "cpu/parallel.h"
#include "sampling/math.h"

namespace hk::HK_BACKEND {

void execute(const SampleNegatives& a, const Context& context) {
  if (a.count == 0) return;
  for (int64_t row = 0; row < a.rows; ++row) {
    if (count_unseen(a, row) <= 0) throw_no_unseen_items(a.user_idx[row], a.items);
  }
  parallel_for(context, a.rows, get_grain_size(16 * a.count), [a](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t first = 0;
      for (; first + 16 <= a.count; first += 16) draw_unseen<16>(a, row, first);
      for (; first < a.count; ++first) draw_unseen<1>(a, row, first);
    }
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT(SampleNegatives)
