// Tensor-core products and asynchronous copies. Compute capability 7.5 lacks most of them and gets
// slower equivalents. The tests' emulator has a header of the same name.
#pragma once

#include <cuda/launch.cuh>

#include "common/half.h"

namespace hk::cuda {

// sums (16 × 8) += left (16 × 8 words) · right (8 words × 8), by all lanes of a warp. A word is one
// TF32 number if S is float, and otherwise two numbers of type S. With q = lane / 4 and
// m = lane % 4, a lane holds
//   left    (q, m), (q + 8, m), (q, m + 4), (q + 8, m + 4)
//   right   (m, q), (m + 4, q)
//   sums    (q, 2m), (q, 2m + 1), (q + 8, 2m), (q + 8, 2m + 1)
// The hardware truncates `sums` instead of rounding, so long sums must be added outside it.
template <class S>
__device__ __forceinline__ void multiply_fragments(float (&sums)[4], const uint32_t (&left)[4],
                                                   uint32_t right0, uint32_t right1) {
#define HK_MMA(shape, type)                                        \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<S, float>) HK_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<S, BFloat16>) HK_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<S, Float16>) HK_MMA("m16n8k16", "f16");
#else
  HK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint32_t right = half ? right1 : right0;
    if constexpr (std::is_same_v<S, Float16>) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
          "{%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(left[2 * half]), "r"(left[2 * half + 1]), "r"(right));
    } else {
#pragma unroll 1
      for (int word = 0; word < 4; ++word) {
        uint32_t rows[2], columns[2];
        HK_UNROLL
        for (int i = 0; i < 2; ++i) {
          rows[i] = __shfl_sync(~0u, left[2 * half + i], word, 4);
          columns[i] = __shfl_sync(~0u, right, (threadIdx.x % 4 * 2 + i) * 4 + word);
        }
        HK_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += multiply_words<S>(rows[i / 2], columns[i % 2]);
      }
    }
  }
#endif
#undef HK_MMA
}

// A rounded product that the compiler may not fuse with an addition.
__device__ __forceinline__ float multiply_unfused(float a, float b) { return __fmul_rn(a, b); }

// Loads data that is read once, and so should be the first to leave the caches.
template <class T>
__device__ __forceinline__ T load_streaming(const T* address) {
  return __ldcs(address);
}

// Stores 16 bytes with one instruction. The compiler may split a plain assignment into four.
template <class Words>
__device__ __forceinline__ void store_global(void* address, const Words& words) {
  __stwb(static_cast<uint4*>(address), __builtin_bit_cast(uint4, words));
}

// Starts to copy 4, 8 or 16 bytes from global to shared memory. Both addresses must be aligned to
// that size. Unless `is_valid`, nothing is read and zeros are written.
template <int Bytes>
__device__ __forceinline__ void copy_async(void* destination, const void* source,
                                           bool is_valid = true) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(destination);
  const int source_bytes = is_valid ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source),
                 "n"(Bytes), "r"(source_bytes)
                 : "memory");
  }
#else
  struct alignas(Bytes) Words {
    uint32_t word[Bytes / 4];
  };
  *static_cast<Words*>(destination) = is_valid ? *static_cast<const Words*>(source) : Words{};
#endif
}

// Makes one group of the copies that this thread has started since its last call.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's latest `PendingGroups` groups. Other threads also need a barrier.
template <int PendingGroups = 0>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PendingGroups) : "memory");
#endif
}

}  // namespace hk::cuda
