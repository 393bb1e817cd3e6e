// Stands in for csrc/cuda/instructions.cuh, which documents these functions.
#pragma once

#include <cuda/launch.cuh>

#include "common/half.h"

namespace hk::cuda {

// As in the hardware, TF32 ignores an operand's low 13 bits, and the result is truncated.
template <class S>
void multiply_fragments(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0,
                        uint32_t right1) {
  constexpr uint32_t mask = is_half<S> ? ~0u : 0xffffe000;
  const uint32_t words[] = {left[0] & mask, left[1] & mask, left[2] & mask,
                            left[3] & mask, right0 & mask,  right1 & mask};
  emulator::multiply_warp_fragments(sums, words, multiply_words<S, double>);
}

inline float multiply_unfused(float a, float b) {
  const volatile float product = a * b;
  return product;
}

template <class T>
T load_streaming(const T* address) {
  return *address;
}

template <class Words>
void store_global(void* address, const Words& words) {
  static_assert(sizeof(Words) == 16);
  *aligned<Words>(address) = words;
}

template <int Bytes>
void copy_async(void* destination, const void* source, bool is_valid = true) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::start_copy(destination, is_valid ? source : nullptr, Bytes);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int PendingGroups = 0>
void wait_for_copies() {
  emulator::complete_copies(PendingGroups);
}

}  // namespace hk::cuda
