// One thread an index, or one warp a set. The check is queued ahead of the kernel that trusts it,
// so the host never waits.
#include "cuda/warp.cuh"
#include "indices/kernel.h"

namespace hk::cuda {

template <class Index>
__global__ void check_indices(CheckIndices<Index> a) {
  const int64_t i = thread_index();
  if (i >= a.count) return;
  require(!a.is_out_of_range(i), "an index is out of range");
  require(!(a.ascending && i > 0 && a.decreases_at(i)), "row offsets must never decrease");
}

template <class Index>
void execute(const CheckIndices<Index>& a, const Context& context) {
  launch_threads(check_indices<Index>, context, a.count, a);
}

static __global__ void check_sets(CheckSets a) {
  if (warp_index() >= a.count) return;
  const int64_t row = a.row_indices ? a.row_indices[warp_index()] : warp_index();
  const char* message = "a row's columns must increase strictly and be in range";
  require(a.has_valid_offsets(row), message);
  const int64_t begin = a.offsets[row], end = a.offsets[row + 1];
  require(a.has_valid_ends(begin, end), message);
  for (int64_t e = begin + 1 + lane_index(); e < end; e += warp_size) {
    require(a.columns[e] > a.columns[e - 1], message);
  }
}

void execute(const CheckSets& a, const Context& context) {
  launch_threads(check_sets, context, a.count * warp_size, a);
}

}  // namespace hk::cuda

HK_EXPORT(CheckIndices<int32_t>)
HK_EXPORT(CheckIndices<int64_t>)
HK_EXPORT(CheckSets)
