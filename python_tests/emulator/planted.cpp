// Small correct kernels with switches that break them, to prove that the emulator notices.
#include <cuda/instructions.cuh>

#include "common/binding.h"
#include "cuda/warp.cuh"

namespace hk::cuda {
namespace {

enum class Bug {
  none,
  no_barrier_after_write,
  no_barrier_before_reuse,
  no_warp_barrier,
  unwritten_shared,
  no_wait_for_copy,
  divergent_barrier,
  divergent_shuffle,
  misaligned,
  shared_overrun,
  shared_too_small,
  block_too_large,
};

constexpr int size = 64;

struct Staged {
  float across_warps[size + 1];
  float within_warp[size];
};

// Each of two iterations reverses 64 numbers and then swaps neighbours, through shared memory.
__global__ void reverse_and_swap(const float* in, float* out, Bug bug) {
  Staged& staged = shared<Staged>();
  const int thread_id = threadIdx.x;
  for (int first = 0; first < 2 * size; first += size) {
    copy_async<4>(staged.across_warps + thread_id, in + first + thread_id);
    commit_copies();
    if (bug != Bug::no_wait_for_copy) wait_for_copies();
    if (bug == Bug::divergent_barrier && thread_id >= warp_size) return;
    if (bug != Bug::no_barrier_after_write) __syncthreads();
    staged.within_warp[thread_id] =
        staged.across_warps[size - 1 - thread_id + (bug == Bug::unwritten_shared)];
    if (bug != Bug::no_warp_barrier) __syncwarp();
    out[first + thread_id] = staged.within_warp[thread_id ^ 1];
    if (bug != Bug::no_barrier_before_reuse) __syncthreads();
  }
  if (bug == Bug::divergent_shuffle && thread_id % 2) out[thread_id] = shuffle(out[thread_id], 1);
  if (bug == Bug::misaligned) out[thread_id] = Pack<float, 4>::load(in + 1)[0];
  if (bug == Bug::shared_overrun) (&staged)[1].across_warps[thread_id] = 0;
}

const int registered =
    (add_kernel("planted",
                [](const Call& call) {
                  const Bug bug = call["bug"];
                  const float* in = call["values"];
                  float* out = call["out"];
                  launch(reverse_and_swap, call.context, 1,
                         bug == Bug::block_too_large ? 2048 : size,
                         sizeof(Staged) - 4 * (bug == Bug::shared_too_small), in, out, bug);
                }),
     0);

enum class Race { none, no_atomic, read_beside_atomic, write_between_blocks, read_between_blocks };

// Counts the threads of a grid. Each thread also increments its own byte, in a word that it shares.
// Fibres never interleave within a statement, so the count is right even without the atomic.
__global__ void count_threads(int* total, uint8_t* visits, int* block_totals, Race race) {
  ++visits[thread_index()];
  if (race == Race::no_atomic) {
    ++*total;
  } else {
    atomicAdd(total, 1);
  }
  if (race == Race::read_beside_atomic && *total == 0) visits[thread_index()] = 0;
  __syncthreads();
  if (threadIdx.x > 0) return;
  block_totals[blockIdx.x] = blockDim.x;
  block_totals[gridDim.x] = race == Race::write_between_blocks ? blockIdx.x : 1;  // a flag
  if (race == Race::read_between_blocks && block_totals[blockIdx.x ^ 1] < 0) visits[0] = 0;
}

const int registered_race = (add_kernel("planted_race",
                                        [](const Call& call) {
                                          int *total = call["total"],
                                              *block_totals = call["block_totals"];
                                          uint8_t* visits = call["visits"];
                                          const Race race = call["race"];
                                          launch(count_threads, call.context, 2, size, 0, total,
                                                 visits, block_totals, race);
                                        }),
                             0);

}  // namespace
}  // namespace hk::cuda
