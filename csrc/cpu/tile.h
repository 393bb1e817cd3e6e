// What the register tiles of the dense products and of the top-k screen share.
#pragma once

#include "cpu/vector.h"

namespace hk::HK_BACKEND {

// Sized so that the sums and one row of B fill the register file.
constexpr int tile_vectors = vector_bytes == 64 ? 4 : 2;

// Each int32 lane holds two int16 values, and the result's lane is the sum of their two products.
HK_INLINE Vector<int32_t> multiply_pairs(Vector<int32_t> a, Vector<int32_t> b) {
#if defined(__AVX512F__)
  return Vector<int32_t>(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Vector<int32_t>(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Vector<int32_t>(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

}  // namespace hk::HK_BACKEND
