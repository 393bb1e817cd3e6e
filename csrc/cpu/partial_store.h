// Stores the first lanes of a vector.
#pragma once

#include "cpu/vector.h"

namespace hk::HK_BACKEND {

template <class S, class V>
HK_INLINE void store_partial(S* to, V v, FullVector) {
  store(to, v);
}

// `store` without a mask, which costs over 20 cycles on Zen 3.
template <class S, class V>
HK_INLINE void store_partial(S* to, V v, int count) {
  if constexpr (vector_bytes == 64) return store(to, v, count);
  S values[lanes<Real<S>>];
  store(values, v);
  HK_UNROLL
  for (int size = lanes<Real<S>>; size > 0; size /= 2) {
    const int offset = count & -(2 * size);
    if (count & size) std::memcpy(to + offset, values + offset, size * sizeof(S));
  }
}

}  // namespace hk::HK_BACKEND
