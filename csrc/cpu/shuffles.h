// Lane permutations, and the loads and reductions that are built on them.
#pragma once

#include "cpu/vector.h"

namespace hk::HK_BACKEND {

template <class T>
using LaneIndices = decltype(lane_indices<T>());

// Lane i of the result is lane `indices[i]` of `v`.
template <class V, class Indices>
HK_INLINE V permute_lanes(V v, Indices indices) {
#ifdef __clang__
  V result{};
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(v[0]); ++lane) result[lane] = v[indices[lane]];
  return result;
#else
  return __builtin_shuffle(v, indices);
#endif
}

// The given lanes of the concatenation of `a` and `b`.
template <int... Source, class V>
HK_INLINE V shuffle_pair(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Source...});
#endif
}

// `deinterleave` in groups of `Unit` lanes, within each span of `Span` lanes.
template <int First, int Unit, int Span, class V, int... Lane>
HK_INLINE V deinterleave_groups(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr auto get_source = [](int lane) {
    const int position = (lane % Span / Unit * 2 + First) * Unit + lane % Unit;
    return lane / Span * Span + position % Span + position / Span * int(sizeof...(Lane));
  };
  return shuffle_pair<get_source(Lane)...>(a, b);
}

// `sum_each` of a vector for each lane. It first adds within 16-byte blocks, where shuffles are
// cheapest.
template <class T, int Count = lanes<T>>
HK_INLINE Vector<T> sum_each_by_blocks(const Vector<T>* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int block = 16 / sizeof(T);
    constexpr int unit = Count <= block ? 1 : block, span = Count <= block ? block : lanes<T>;
    constexpr std::make_integer_sequence<int, lanes<T>> lane;
    const Vector<T> a = sum_each_by_blocks<T, Count / 2>(vectors);
    const Vector<T> b = sum_each_by_blocks<T, Count / 2>(vectors + Count / 2);
    return deinterleave_groups<0, unit, span>(a, b, lane) +
           deinterleave_groups<1, unit, span>(a, b, lane);
  }
}

// The even and the odd ones of 2 · lanes bfloat16 numbers, for one instruction a vector.
HK_INLINE void load_pairs(const BFloat16* from, Floats& even, Floats& odd) {
  Vector<uint32_t> words;
  std::memcpy(&words, from, sizeof(words));
  even = Floats(words << 16), odd = Floats(words & 0xffff0000);
}

// Alternate lanes of `even` and `odd`, from lane `First` of each on. It inverts `load_pairs`.
template <int First, int... Lane>
HK_INLINE Floats interleave(Floats even, Floats odd, std::integer_sequence<int, Lane...>) {
  return shuffle_pair<(First + Lane / 2 + Lane % 2 * lanes<float>)...>(even, odd);
}

// `load`, for loops that are bound by vector instructions. With AVX2 it widens bfloat16 by one byte
// shuffle in place of a zero extension and a shift.
template <class S, class Count>
HK_INLINE auto load_widened(const S* from, Count count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<S, BFloat16> && std::is_same_v<Count, FullVector>) {
    const __m256i halves = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
    // Lane i takes bytes 2i and 2i + 1 as its high half. A selector of 0x80 gives zero.
    return Floats(
        _mm256_shuffle_epi8(halves, __m256i(lane_indices<float>() * 0x02020000 + 0x01008080)));
  }
#endif
  return load(from, count);
}

}  // namespace hk::HK_BACKEND
