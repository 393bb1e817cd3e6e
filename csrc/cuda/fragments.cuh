// Tensor-core products with float32 accuracy. A float32 number is split into two TF32 numbers,
// high + low, and the product of the two low parts, below 2⁻²² of the whole, is dropped.
#pragma once

#include <cuda/instructions.cuh>

#include "cuda/warp.cuh"

namespace hk::cuda {

// The position of a lane in the fragments of multiply_fragments: lane / 4 and lane % 4.
__device__ inline int get_quad_index() { return lane_index() / 4; }
__device__ inline int get_quad_member() { return threadIdx.x % 4; }

// One word of a fragment. A 16-bit table is exact in `high`, and its `low` is unused.
struct SplitWord {
  uint32_t high, low;
};

__device__ inline SplitWord split_tf32(float value) {
  const uint32_t high = (__builtin_bit_cast(uint32_t, value) + 0x1000) & 0xffffe000;
  return {high, __builtin_bit_cast(uint32_t, value - __builtin_bit_cast(float, high))};
}

template <class S>
__device__ uint32_t pack_halves(S first, S second) {
  return first.bits | uint32_t{second.bits} << 16;
}

// Two float32 numbers, each as the sum of two numbers of the 16-bit type S.
template <class S>
__device__ SplitWord split_halves(float first, float second) {
  const S first_high = narrow<S>(first), second_high = narrow<S>(second);
  return {
      pack_halves(first_high, second_high),
      pack_halves(narrow<S>(first - widen(first_high)), narrow<S>(second - widen(second_high)))};
}

// Adds the product of the high parts to `main`, and the two mixed products to `correction`.
template <class S, bool IsRightSplit = true>
__device__ void multiply_split(float (&main)[4], float (&correction)[4], const SplitWord (&left)[4],
                               SplitWord right0, SplitWord right1) {
  const uint32_t high[4] = {left[0].high, left[1].high, left[2].high, left[3].high};
  if constexpr (!is_half<S>) {
    const uint32_t low[4] = {left[0].low, left[1].low, left[2].low, left[3].low};
    multiply_fragments<S>(correction, low, right0.high, right1.high);
  }
  if constexpr (IsRightSplit) multiply_fragments<S>(correction, high, right0.low, right1.low);
  multiply_fragments<S>(main, high, right0.high, right1.high);
}

}  // namespace hk::cuda
