// Runs a CUDA grid on one CPU thread. Each CUDA thread is a fibre that runs until its next barrier
// or warp operation. Blocks, warps and lanes are scheduled in a seeded random order, and a warp
// runs as far ahead of the others as it can, so a missing barrier reads stale or poisoned data.
#include <algorithm>
#include <bit>
#include <cuda/launch.cuh>
#include <exception>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "fibre.h"
#include "races.h"

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int max_threads = 1024;
constexpr unsigned char poison = 0xff;  // NaN as a float, -1 as an integer

struct Copy {
  void* destination;
  size_t size;
  int group;
  const void* code;  // that started it
  unsigned char bytes[16];
};

struct Thread {
  Fibre fibre;
  Wait wait;
  int line;
  uint64_t word;
  uint32_t operands[6];  // of a tensor-core product, which is added to `sums`
  float sums[4];
  std::vector<Copy> copies;  // started and not yet waited for, oldest first
  int committed_groups;
};

Thread threads[max_threads];
Fibre scheduler;
uint64_t exchanged[32];
MultiplyWords multiply_words;
alignas(16) unsigned char shared_bytes[2 * shared_memory_limit];
size_t shared_size;
const std::function<void()>* running;
std::exception_ptr failure;
std::minstd_rand order;
int launch_count;
std::mutex launch_mutex;

void suspend(Wait wait) {
  if (!failure) check_overwrites();
  threads[threadIdx.x].wait = wait;
  threads[threadIdx.x].fibre.switch_to(scheduler);
}

void enter() {
  (*running)();
  suspend(Wait::exit);
}

std::vector<unsigned> make_permutation(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), order);
  return indices;
}

bool is_converged(const Thread* begin, const Thread* end) {
  return std::all_of(begin, end, [&](const Thread& thread) {
    return thread.wait == begin->wait && (thread.wait == Wait::exit || thread.line == begin->line);
  });
}

float truncate_to_float(double value) {
  const float nearest = value;
  const bool is_rounded_up = std::isfinite(nearest) && std::abs(nearest) > std::abs(value);
  return is_rounded_up ? std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - 1) : nearest;
}

void multiply_operands(Thread* lanes) {
  for (int index = 0; index < 16 * 8; ++index) {
    const int row = index / 8, column = index % 8;
    float& result = lanes[row % 8 * 4 + column / 2].sums[row / 8 * 2 + column % 2];
    double sum = result;
    for (int word = 0; word < 8; ++word) {
      const uint32_t left = lanes[row % 8 * 4 + word % 4].operands[word / 4 * 2 + row / 8];
      const uint32_t right = lanes[column * 4 + word % 4].operands[4 + word / 4];
      if (left | right) sum += multiply_words(left, right);
    }
    result = truncate_to_float(sum);
  }
}

// Runs a warp until all its lanes have exited or reached a block barrier.
void run_warp(unsigned first) {
  Thread* lanes = threads + first;
  begin_scope(Scope::warp);
  do {
    // An odd multiplier permutes the lanes.
    const unsigned multiplier = order() | 1, start = order();
    for (unsigned iteration = 0; iteration < 32; ++iteration) {
      threadIdx.x = first + (start + iteration * multiplier) % 32;
      Fibre& fibre = threads[threadIdx.x].fibre;
      set_running_thread(fibre.get_stack(), fibre.get_stack_size(), threadIdx.x % 32);
      scheduler.switch_to(fibre);
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
    }
    if (!is_converged(lanes, lanes + 32)) {
      throw std::runtime_error("divergent barrier or warp operation: a warp's lanes diverged");
    }
    for (int lane = 0; lane < 32; ++lane) exchanged[lane] = lanes[lane].word;
    if (lanes->wait == Wait::product) multiply_operands(lanes);
    begin_scope(lanes->wait == Wait::warp_barrier ? Scope::warp_barrier_interval
                                                  : Scope::warp_round);
  } while (lanes->wait != Wait::barrier && lanes->wait != Wait::exit);
}

void run_block() {
  begin_scope(Scope::block);
  std::memset(shared_bytes, poison, shared_size + 1024);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    threads[i].fibre.start(enter);
    threads[i].copies.clear();
    threads[i].committed_groups = 0;
  }
  do {
    begin_scope(Scope::barrier_interval);
    for (const unsigned warp : make_permutation(blockDim.x / 32)) run_warp(32 * warp);
    if (!is_converged(threads, threads + blockDim.x)) {
      throw std::runtime_error("divergent barrier: a block's warps diverged");
    }
  } while (threads->wait != Wait::exit);
  const unsigned char* guard_zone = shared_bytes + shared_size;
  if (std::count(guard_zone, guard_zone + 1024, poison) != 1024) {
    throw std::runtime_error("write past the end of shared memory");
  }
}

}  // namespace

void run_grid(int64_t blocks, int block_threads, size_t shared,
              const std::function<void()>& kernel) {
  if (blocks < 0 || blocks > INT32_MAX || block_threads < 32 || block_threads > max_threads ||
      block_threads % 32 || shared > shared_memory_limit) {
    throw std::runtime_error("launch outside CUDA's limits");
  }
  const std::lock_guard lock(launch_mutex);
  launch_count += blocks > 0;
  gridDim.x = blocks;
  blockDim.x = block_threads;
  shared_size = shared;
  running = &kernel;
  set_shared_range(shared_bytes, sizeof(shared_bytes));
  begin_scope(Scope::launch);
  for (const unsigned block : make_permutation(blocks)) {
    blockIdx.x = block;
    run_block();
  }
}

const uint64_t* synchronize_warp(Wait operation, unsigned mask, int line, uint64_t word) {
  if (mask != ~0u) fail("only whole-warp masks are emulated");
  threads[threadIdx.x].line = line;
  threads[threadIdx.x].word = word;
  suspend(operation);
  return exchanged;
}

void* shared_memory(size_t bytes) {
  if (bytes > shared_size) fail("the kernel uses more shared memory than was launched");
  return shared_bytes;
}

void multiply_warp_fragments(float (&sums)[4], const uint32_t (&words)[6], MultiplyWords multiply) {
  Thread& thread = threads[threadIdx.x];
  std::memcpy(thread.operands, words, sizeof(words));
  std::memcpy(thread.sums, sums, sizeof(sums));
  multiply_words = multiply;
  synchronize_warp(Wait::product, ~0u, 0, 0);
  std::memcpy(sums, thread.sums, sizeof(sums));
}

void start_copy(void* destination, const void* source, size_t bytes) {
  const size_t offset = static_cast<unsigned char*>(destination) - shared_bytes;
  if (offset > shared_size || offset + bytes > shared_size) fail("copy outside shared memory");
  if ((offset | reinterpret_cast<uintptr_t>(source)) % bytes) fail("misaligned address");
  Thread& thread = threads[threadIdx.x];
  const void* code = __builtin_return_address(0);
  // The hardware may write at any time from here to the wait.
  if (source) record_access(source, bytes, Access::read, code);
  record_access(destination, bytes, Access::write, code);
  Copy& copy =
      thread.copies.emplace_back(Copy{destination, bytes, thread.committed_groups, code, {}});
  if (source) std::memcpy(copy.bytes, source, bytes);
  std::memset(destination, poison, bytes);
}

void record_atomic(const void* address, size_t bytes) {
  record_access(address, bytes, Access::atomic, __builtin_return_address(0));
}

void commit_copies() { ++threads[threadIdx.x].committed_groups; }

void complete_copies(int pending_groups) {
  Thread& thread = threads[threadIdx.x];
  std::erase_if(thread.copies, [&](const Copy& copy) {
    if (copy.group >= thread.committed_groups - pending_groups) return false;
    record_access(copy.destination, copy.size, Access::write, copy.code);
    std::memcpy(copy.destination, copy.bytes, copy.size);
    return true;
  });
}

void fail(const char* message, bool assertion) {
  failure = assertion ? std::make_exception_ptr(std::out_of_range(message))
                      : std::make_exception_ptr(std::runtime_error(message));
  suspend(Wait::exit);
  std::terminate();
}

}  // namespace emulator

// Called through ctypes.
extern "C" __attribute__((visibility("default"))) void hk_emulator_seed(unsigned seed) {
  emulator::order.seed(std::mt19937(seed)());
}

extern "C" __attribute__((visibility("default"))) int hk_emulator_get_launch_count() {
  return emulator::launch_count;
}
