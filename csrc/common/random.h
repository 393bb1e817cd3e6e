// Counter-based random numbers: a draw is a pure function of a key and its own position, so every
// device and thread count gives the same ones.
#pragma once

#include "common/scalar.h"

namespace hk::HK_BACKEND {

// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
HK_INLINE uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// A number in [0, bound), uniform to within bound / 2⁶⁴.
HK_INLINE uint32_t draw_below(uint32_t bound, uint64_t key, uint64_t counter) {
  const uint64_t word = mix_bits(mix_bits(key) + (counter + 1) * 0x9e3779b97f4a7c15);
  return ((word >> 32) * bound + ((word & 0xffffffff) * bound >> 32)) >> 32;
}

}  // namespace hk::HK_BACKEND
