// Stands in for csrc/cuda/launch.cuh and for CUDA's built-ins, so that an ordinary C++ compiler
// builds the real cuda.cu files. scheduler.cpp runs them.
#pragma once

#include <cstring>
#include <functional>
#include <stdexcept>
#include <type_traits>

#include "common/scalar.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace emulator {

struct Index {
  unsigned x;
};

enum class Wait { nothing, barrier, shuffle, ballot, warp_barrier, product, exit };

// The lowest limit among supported devices.
constexpr size_t shared_memory_limit = 64 << 10;

void run_grid(int64_t blocks, int threads, size_t shared_bytes,
              const std::function<void()>& kernel);
// Suspends the thread until its warp or block has reached the same operation, and returns the
// word that each lane of the warp passed.
const uint64_t* synchronize_warp(Wait operation, unsigned mask, int line, uint64_t word);
void* shared_memory(size_t bytes);
// mma.sync. `words` holds this lane's four words of the left operand and two of the right one.
using MultiplyWords = double (*)(uint32_t, uint32_t);
void multiply_warp_fragments(float (&sums)[4], const uint32_t (&words)[6], MultiplyWords multiply);
// cp.async. The destination is poisoned at once, and gets its bytes only when the copy is waited
// for. A null source gives zeros.
void start_copy(void* destination, const void* source, size_t bytes);
void commit_copies();
void complete_copies(int pending_groups);
// Tells the race detector of an atomic operation.
void record_atomic(const void* address, size_t bytes);
// Abandons the launch, which then throws: IndexError for a failed assertion, else RuntimeError.
[[noreturn]] void fail(const char* message, bool assertion = false);

template <class T, class Update>
__attribute__((no_sanitize("thread"))) T update_unobserved(T* address, Update update) {
  const T old = *address;
  *address = update(old);
  return old;
}

// Fibres never interleave within a statement, so an atomic is plain code. Returns the old value.
template <class T, class Update>
HK_INLINE T update_atomically(T* address, Update update) {
  record_atomic(address, sizeof(T));
  return update_unobserved(address, update);
}

}  // namespace emulator

extern emulator::Index threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::synchronize_warp(emulator::Wait::barrier, ~0u, line, 0);
}

inline void __syncwarp(int line = __builtin_LINE()) {
  emulator::synchronize_warp(emulator::Wait::warp_barrier, ~0u, line, 0);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = 32) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4);
  if (width < 1 || width > 32 || (width & (width - 1))) emulator::fail("bad shuffle width");
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof(T));
  const uint64_t* words = emulator::synchronize_warp(emulator::Wait::shuffle, mask, width, word);
  std::memcpy(&value, &words[(threadIdx.x % 32 & -width) + (from & (width - 1))], sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bit) {
  return __shfl_sync(mask, value, threadIdx.x ^ bit);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  const uint64_t* words = emulator::synchronize_warp(emulator::Wait::ballot, mask, 0, predicate);
  unsigned set = 0;
  for (int lane = 0; lane < 32; ++lane) set |= unsigned(words[lane]) << lane;
  return set;
}

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }

// There are no atomics for floats: their sums would not repeat.
template <class T>
  requires std::is_same_v<T, int> || std::is_same_v<T, unsigned> ||
           std::is_same_v<T, unsigned long long>
HK_INLINE T atomicAdd(T* address, std::type_identity_t<T> value) {
  return emulator::update_atomically(address, [=](T old) { return old + value; });
}

HK_INLINE unsigned atomicOr(unsigned* address, unsigned value) {
  return emulator::update_atomically(address, [=](unsigned old) { return old | value; });
}

namespace hk::cuda {

inline int get_shared_memory_limit(const Context&) { return emulator::shared_memory_limit; }

inline bool has_fast_float64(const Context&) { return false; }

// Few, so that small inputs take several iterations of a persistent kernel.
template <class Kernel>
int count_resident_blocks(Kernel, const Context&, int, size_t) {
  return 3;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Context&, int64_t blocks, int threads,
            size_t shared_bytes, const Arguments&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
}

template <class T>
T& shared() {
  return *static_cast<T*>(emulator::shared_memory(sizeof(T)));
}

template <class Wide, class T>
Wide* aligned(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(Wide)) emulator::fail("misaligned address");
  return reinterpret_cast<Wide*>(address);
}

inline void require(bool condition, const char* message) {
  if (!condition) emulator::fail(message, true);
}

}  // namespace hk::cuda
