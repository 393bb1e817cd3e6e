// One thread a draw: the work is logarithmic in the user's degree, neighbouring threads search the
// same list, and the writes are coalesced.
#include "cuda/warp.cuh"
#include "sampling/math.h"

namespace hk::cuda {

static __global__ void sample(SampleNegatives a) {
  const int64_t row = thread_index() / a.count;
  if (row >= a.rows) return;
  require(count_unseen(a, row) > 0, "user_idx must name users with an unseen item");
  draw_unseen<1>(a, row, thread_index() % a.count);
}

void execute(const SampleNegatives& a, const Context& context) {
  launch_threads(sample, context, a.rows * a.count, a);
}

}  // namespace hk::cuda

HK_EXPORT(SampleNegatives)
