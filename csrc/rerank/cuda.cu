// affinities: a thread takes a candidate, and searches for it among the neighbours of each of the
// user's items. A warp's lanes search the same list, and nothing is scattered.
// rerank: a warp takes a user, whose adjusted scores it keeps in shared memory.
#include "cuda/warp.cuh"
#include "rerank/math.h"

namespace hk::cuda {
namespace {

__global__ void compute_affinities(Affinities a) {
  const int64_t user = thread_index() / a.candidate_count;
  const int64_t index = thread_index() % a.candidate_count;
  if (user >= a.user_count) return;
  const int32_t candidate = a.candidates[user][index];
  float sum = 0;
  for (int64_t e = a.history.offsets[user]; e < a.history.offsets[user + 1]; ++e) {
    const int64_t item = a.history.columns[e], begin = a.neighbors.offsets[item];
    const int64_t size = a.neighbors.offsets[item + 1] - begin;
    const int32_t* neighbors = a.neighbors.columns + begin;
    const int64_t offset = find_first(size, [=](int64_t i) { return neighbors[i] >= candidate; });
    if (offset < size && neighbors[offset] == candidate) {
      sum += a.history.weights[e] * a.neighbors.weights[begin + offset];
    }
  }
  a.out[user][index] = sum;
}

template <class T>
__global__ void rerank_candidates(Rerank<T> a) {
  T* adjusted = &shared<T>();
  const int64_t user = blockIdx.x;
  const float mean = compute_mean_affinity(a, user);
  for (int64_t index = lane_index(); index < a.candidate_count; index += warp_size)
    adjusted[index] = compute_adjusted_score(a, user, index, mean);
  __syncwarp();
  for (int64_t index = lane_index(); index < a.candidate_count; index += warp_size)
    write_at_rank(a, user, index, adjusted);
}

}  // namespace

void execute(const Affinities& a, const Context& context) {
  launch_threads(compute_affinities, context, a.user_count * a.candidate_count, a);
}

template <class T>
void execute(const Rerank<T>& a, const Context& context) {
  launch(rerank_candidates<T>, context, a.user_count, warp_size, a.candidate_count * sizeof(T), a);
}

}  // namespace hk::cuda

HK_EXPORT(Affinities)
HK_EXPORT_FLOATS(Rerank)
