// The only file that calls the CUDA runtime. The tests' emulator has a header of the same name.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>

#include "common/scalar.h"

// <cassert> leaves this out of release builds.
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned,
                                                  const char*) noexcept;

namespace hk::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// A block may use 64 KB of shared memory on every supported device, and 227 KB on an H100.
inline int get_shared_memory_limit(const Context& context) {
  int bytes;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device));
  return bytes;
}

// Data-centre cards have half as many float64 units as float32 ones, and the others 1/32 or 1/64.
// The query takes up to a millisecond, so each thread remembers the answers.
inline bool has_fast_float64(const Context& context) {
  thread_local std::map<int, int> ratios;
  int& ratio = ratios[context.device];
  if (ratio == 0) {
    check(cudaDeviceGetAttribute(&ratio, cudaDevAttrSingleToDoublePrecisionPerfRatio,
                                 context.device));
  }
  return ratio <= 4;
}

// Lets a kernel use more than the default 48 KB. Every call sets the same limit, so concurrent
// launches cannot lower each other's.
template <class Kernel>
void prepare_kernel(Kernel kernel, const Context& context, size_t shared_bytes) {
  check(cudaSetDevice(context.device));  // native.py restores the previous device
  if (shared_bytes <= 48 << 10) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             get_shared_memory_limit(context)));
}

// How many blocks of a kernel the device runs at once: the grid size of a persistent kernel.
template <class Kernel>
int count_resident_blocks(Kernel kernel, const Context& context, int threads, size_t shared_bytes) {
  prepare_kernel(kernel, context, shared_bytes);
  int multiprocessors, blocks;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, context.device));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return multiprocessors * blocks;
}

// Queues a kernel on torch's current stream. Grids and blocks have one dimension.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Context& context, int64_t blocks, int threads,
            size_t shared_bytes, const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the input needs more than 2^31 CUDA blocks");
  prepare_kernel(kernel, context, shared_bytes);
  kernel<<<unsigned(blocks), threads, shared_bytes, cudaStream_t(context.stream)>>>(arguments...);
  check(cudaGetLastError());
}

// The block's shared memory, of the size given to launch.
template <class T>
__device__ T& shared() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// `address` as a pointer to a wider type, to whose size it must be aligned.
template <class Wide, class T>
__device__ Wide* aligned(T* address) {
  return reinterpret_cast<Wide*>(address);
}

// Stops the device, as an index out of range does in PyTorch.
__device__ inline void require(bool condition, const char* message) {
  if (condition) return;
  __assert_fail(message, __FILE__, __LINE__, "hyperrec_kernels");
}

}  // namespace hk::cuda
