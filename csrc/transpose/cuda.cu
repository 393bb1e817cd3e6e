// torch has sorted the columns. Thread i moves entry i of the result, and finds where row i begins.
#include "cuda/warp.cuh"
#include "transpose/kernel.h"

namespace hk::cuda {

template <class T>
__global__ void gather_sorted_entries(Transpose<T> a) {
  const int64_t index = thread_index();
  if (index <= a.size) {
    a.out_offsets[index] = find_first(a.nonzeros, [&](int64_t i) { return a.columns[i] >= index; });
  }
  if (index >= a.nonzeros) return;
  const int64_t entry = a.order[index];
  const int64_t row = a.offsets
                          ? find_first(a.rows, [&](int64_t i) { return a.offsets[i + 1] > entry; })
                          : entry / (a.nonzeros / a.rows);
  a.out_columns[index] = a.labels ? a.labels[row] : row;
  HK_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (a.values[i]) a.out_values[i][index] = a.values[i][entry];
  }
}

template <class T>
void execute(const Transpose<T>& a, const Context& context) {
  launch_threads(gather_sorted_entries<T>, context, maximum(a.nonzeros, a.size + 1), a);
}

}  // namespace hk::cuda

HK_EXPORT_FLOATS(Transpose)
