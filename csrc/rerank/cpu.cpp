// affinities: the neighbours of a user's items are added into a dense array with one sum for each
// item. Only the candidates' sums are cleared first, since no others are read.
#include <cstring>

#include "cpu/parallel.h"
#include "rerank/math.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int64_t users_per_task = 16;

void compute_affinities(const Affinities a, int64_t user, float* sums) {
  const int64_t* candidates = a.candidates[user];
  for (int64_t index = 0; index < a.candidate_count; ++index) sums[candidates[index]] = 0;
  const int64_t last = a.history.offsets[user + 1] - 1;
  for (int64_t e = a.history.offsets[user]; e <= last; ++e) {
    const int64_t next = a.neighbors.offsets[a.history.columns[minimum(e + 1, last)]];
    __builtin_prefetch(a.neighbors.offsets + a.history.columns[minimum(e + 2, last)]);
    const int64_t item = a.history.columns[e];
    const int64_t begin = a.neighbors.offsets[item], size = a.neighbors.offsets[item + 1] - begin;
    const int32_t* columns = a.neighbors.columns + begin;
    const float weight = a.history.weights[e], *weights = a.neighbors.weights + begin;
    // The lists are too short for the hardware prefetcher, so each line prefetches one of the next.
    int64_t first = 0;
    for (; first + 16 <= size; first += 16) {
      __builtin_prefetch(a.neighbors.columns + next + first);
      __builtin_prefetch(a.neighbors.weights + next + first);
      HK_UNROLL
      for (int i = 0; i < 16; ++i) sums[columns[first + i]] += weight * weights[first + i];
    }
    __builtin_prefetch(a.neighbors.columns + next + first);
    __builtin_prefetch(a.neighbors.weights + next + first);
    for (; first < size; ++first) sums[columns[first]] += weight * weights[first];
  }
  for (int64_t index = 0; index < a.candidate_count; ++index)
    a.out[user][index] = sums[candidates[index]];
}

}  // namespace

void execute(const Affinities& a, const Context& context) {
  const int64_t size = 1 + a.item_count;  // the first sum is that of the padding, -1
  const PerThread<float> sums(context, size);
  const int thread_count = a.user_count > users_per_task ? context.threads : 1;
  for (int thread = 0; thread < thread_count; ++thread) {
    std::memset(sums.get(thread), 0, size * sizeof(float));
  }
  parallel_for(context, a.user_count, users_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t user = begin; user < end; ++user)
      compute_affinities(a, user, sums.get_local() + 1);
  });
}

template <class T>
void execute(const Rerank<T>& a, const Context& context) {
  const PerThread<T> buffers(context, a.candidate_count);
  parallel_for(context, a.user_count, users_per_task, [&, a](int64_t begin, int64_t end) {
    T* adjusted = buffers.get_local();
    for (int64_t user = begin; user < end; ++user) {
      const float mean = compute_mean_affinity(a, user);
      for (int64_t index = 0; index < a.candidate_count; ++index)
        adjusted[index] = compute_adjusted_score(a, user, index, mean);
      for (int64_t index = 0; index < a.candidate_count; ++index)
        write_at_rank(a, user, index, adjusted);
    }
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT(Affinities)
HK_EXPORT_FLOATS(Rerank)
