// A group of lanes reads an edge's two rows, coalesced, and sums by shuffles.
#include "cuda/warp.cuh"
#include "solidity/kernel.h"
#include "solidity/math.h"

namespace hk::cuda {

template <class S>
__global__ void edge_logits(SolidityLogits<S> a, int group) {
  using T = Real<S>;
  const int64_t edge = minimum(thread_index() / group, a.edges - 1);
  const S *user = a.users[a.user_idx[edge]], *item = a.items[a.item_idx[edge]];
  T sum = 0;
  HK_UNROLL_4
  for (int64_t offset = threadIdx.x % group; offset < a.width; offset += group) {
    const T x = widen(user[offset]) + widen(item[offset]);
    sum += a.direction[offset] * x * leaky_relu_slope(x, T(a.slope));
  }
  sum = group_sum(sum, group);
  if (thread_index() == edge * group) a.out[edge] = sum;
}

template <class S>
void execute(const SolidityLogits<S>& a, const Context& context) {
  const int group = group_size(a.width / 4);
  launch_threads(edge_logits<S>, context, a.edges * group, a, group);
}

template <class T>
__global__ void hinges(SolidityHinge<T> a) {
  const int64_t first = thread_index(), second = first + a.pairs;
  if (first >= a.pairs) return;
  const Hinge<T> hinge =
      compute_hinge(a.predicted[first] - a.predicted[second], a.logits[first] + *a.bias,
                    a.logits[second] + *a.bias, T(a.scale));
  a.out[first] = hinge.loss;
  a.predicted[first] = hinge.grad_predicted, a.predicted[second] = -hinge.grad_predicted;
  a.logits[first] = hinge.grad_logits[0], a.logits[second] = hinge.grad_logits[1];
}

template <class T>
void execute(const SolidityHinge<T>& a, const Context& context) {
  launch_threads(hinges<T>, context, a.pairs, a);
}

}  // namespace hk::cuda

HK_EXPORT_STORED(SolidityLogits)
HK_EXPORT_FLOATS(SolidityHinge)
