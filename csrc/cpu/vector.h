// The widest SIMD vectors of the instruction set being compiled, on GCC/Clang vector extensions.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/half.h"

#ifdef __SSE2__
// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace hk::HK_BACKEND {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <class T, int Bytes = vector_bytes>
using Vector = typename VectorOf<T, Bytes>::type;

template <class T>
constexpr int lanes = vector_bytes / sizeof(T);

using Floats = Vector<float>;
using Doubles = Vector<double>;

// Loads and stores take a lane count: an int, or FullVector when it is known at compile time.
struct FullVector {};

// Calls body(first, count) on each vector-sized chunk of [0, size).
template <int Lanes, class Body>
HK_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t first = 0;
  for (; first + Lanes <= size; first += Lanes) body(first, FullVector{});
  if (first < size) body(first, int(size - first));
}

// Calls body with `count`, between 1 and Max, as a compile-time constant.
template <int Max, class Body>
HK_INLINE void dispatch_constant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return dispatch_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

template <class T>
HK_INLINE Vector<T> broadcast(T x) {
  return x - Vector<T>{};
}

template <class T, int Bytes = vector_bytes>
HK_INLINE auto lane_indices() {
  Vector<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, Bytes> numbers{};
  HK_UNROLL
  for (unsigned lane = 0; lane < Bytes / sizeof(T); ++lane) numbers[lane] = lane;
  return numbers;
}

template <int Bytes = vector_bytes, class T>
  requires(!is_half<T>)
HK_INLINE Vector<T, Bytes> load(const T* from, FullVector = {}) {
  Vector<T, Bytes> v;
  std::memcpy(&v, from, Bytes);
  return v;
}

// The first `count` lanes, and zeros; memory past them is not touched.
template <int Bytes = vector_bytes, class T>
  requires(!is_half<T>)
HK_INLINE Vector<T, Bytes> load(const T* from, int count) {
  using V = Vector<T, Bytes>;
  [[maybe_unused]] const int words = count * int(sizeof(T) / 4);
#if defined(__AVX512F__)
  if constexpr (Bytes == 64) return V(_mm512_maskz_loadu_epi32(_bzhi_u32(~0u, words), from));
  if constexpr (Bytes == 32) return V(_mm256_maskz_loadu_epi32(_bzhi_u32(~0u, words), from));
#elif defined(__AVX2__)
  const auto mask = lane_indices<int32_t, Bytes>() < words;
  if constexpr (Bytes == 32) return V(_mm256_maskload_epi32((const int*)from, __m256i(mask)));
  if constexpr (Bytes == 16) return V(_mm_maskload_epi32((const int*)from, __m128i(mask)));
#endif
  V v{};
  HK_UNROLL
  for (int lane = 0; lane < int(Bytes / sizeof(T)); ++lane) v[lane] = lane < count ? from[lane] : 0;
  return v;
}

template <class T, class V>
  requires(!is_half<T>)
HK_INLINE void store(T* to, V v, FullVector = {}) {
  std::memcpy(to, &v, sizeof(V));
}

template <class T, class V>
  requires(!is_half<T>)
HK_INLINE void store(T* to, V v, int count) {
  [[maybe_unused]] const int words = count * int(sizeof(T) / 4);
#if defined(__AVX512F__)
  const unsigned mask = _bzhi_u32(~0u, words);
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi32(to, mask, __m512i(v));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi32(to, mask, __m256i(v));
#elif defined(__AVX2__)
  const auto mask = lane_indices<int32_t, sizeof(V)>() < words;
  if constexpr (sizeof(V) == 32) return _mm256_maskstore_epi32((int*)to, __m256i(mask), __m256i(v));
  if constexpr (sizeof(V) == 16) return _mm_maskstore_epi32((int*)to, __m128i(mask), __m128i(v));
#endif
  HK_UNROLL
  for (int lane = 0; lane < int(sizeof(V) / sizeof(T)); ++lane) {
    if (lane < count) to[lane] = v[lane];
  }
}

// 16-bit numbers are loaded as floats, and floats are stored as them.
template <int Bytes = vector_bytes, class S, class Count = FullVector>
  requires is_half<S>
HK_INLINE Vector<float, Bytes> load(const S* from, Count count = {}) {
  using F = Vector<float, Bytes>;
  using U = Vector<uint32_t, Bytes>;
  Vector<uint16_t, Bytes / 2> halves{};
  if constexpr (std::is_same_v<Count, FullVector>) {
    std::memcpy(&halves, from, sizeof(halves));
  } else {
#ifdef __AVX512F__
    const __m256i partial = _mm256_maskz_loadu_epi16(_bzhi_u32(~0u, count), from);
    std::memcpy(&halves, &partial, sizeof(halves));
#else
    for (int lane = 0; lane < count; ++lane) halves[lane] = from[lane].bits;
#endif
  }
  [[maybe_unused]] constexpr bool ieee = std::is_same_v<S, Float16>;
#ifdef __AVX512F__
  if constexpr (Bytes == 64) {
    const auto packed = __m256i(halves);
    return ieee ? F(_mm512_cvtph_ps(packed)) : from_bits<S, F>(U(_mm512_cvtepu16_epi32(packed)));
  }
#endif
#ifdef __AVX2__
  if constexpr (Bytes == 32) {
    const auto packed = __m128i(halves);
    return ieee ? F(_mm256_cvtph_ps(packed)) : from_bits<S, F>(U(_mm256_cvtepu16_epi32(packed)));
  }
#endif
  return from_bits<S, F>(__builtin_convertvector(halves, U));
}

template <class S, class V, class Count = FullVector>
  requires is_half<S>
HK_INLINE void store(S* to, V v, Count count = {}) {
  using Halves = Vector<uint16_t, sizeof(V) / 2>;
  auto halves = __builtin_convertvector((to_bits<S, Vector<uint32_t, sizeof(V)>>(v)), Halves);
  [[maybe_unused]] constexpr bool ieee = std::is_same_v<S, Float16>;
#ifdef __AVX512F__
  if constexpr (ieee && sizeof(V) == 64) halves = Halves(_mm512_maskz_cvtps_ph(0xffff, v, 0));
#endif
#ifdef __AVX2__
  if constexpr (ieee && sizeof(V) == 32) halves = Halves(_mm256_cvtps_ph(v, 0));
#endif
  if constexpr (std::is_same_v<Count, FullVector>) {
    std::memcpy(to, &halves, sizeof(halves));
  } else {
#ifdef __AVX512F__
    __m256i partial{};
    std::memcpy(&partial, &halves, sizeof(halves));
    _mm256_mask_storeu_epi16(to, _bzhi_u32(~0u, count), partial);
#else
    for (int lane = 0; lane < count; ++lane) to[lane].bits = halves[lane];
#endif
  }
}

// Loads lanes<double> values of any stored type as doubles.
template <class S, class Count = FullVector>
HK_INLINE Doubles load_doubles(const S* from, Count count = {}) {
  const auto v = load<lanes<double> * sizeof(Real<S>)>(from, count);
  // GCC would convert the two halves apart.
#if defined(__AVX512F__)
  if constexpr (sizeof(S) < 8) return _mm512_cvtps_pd(v);
#elif defined(__AVX2__)
  if constexpr (sizeof(S) < 8) return _mm256_cvtps_pd(v);
#endif
  return __builtin_convertvector(v, Doubles);
}

template <class S, class Count = FullVector>
HK_INLINE void store_doubles(S* to, Doubles v, Count count = {}) {
  using Stored = Vector<Real<S>, lanes<double> * sizeof(Real<S>)>;
  store(to, __builtin_convertvector(v, Stored), count);
}

// A store of an aligned vector that bypasses the cache, and so need not first fetch its line. Other
// threads see it only after `finish_streaming`.
template <class T, class V>
HK_INLINE void stream(T* to, V v) {
#if defined(__AVX512F__)
  if constexpr (!is_half<T>) return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(v));
#elif defined(__AVX2__)
  if constexpr (!is_half<T>) return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(v));
#endif
  store(to, v);
}

HK_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Prefetches the cache lines of `count` elements.
template <class S>
HK_INLINE void prefetch(const S* from, int64_t count) {
  for (int64_t offset = 0; offset < count; offset += 64 / sizeof(S))
    __builtin_prefetch(from + offset);
}

// `v` with zeros from lane `count` on.
template <class V>
HK_INLINE V mask_tail(V v, FullVector) {
  return v;
}

template <class V>
HK_INLINE V mask_tail(V v, int count) {
  return lane_indices<Scalar<V>>() < count ? v : V{};
}

// Bit i is set where lane i of a comparison is true.
template <class Mask>
HK_INLINE unsigned to_bitmask(Mask mask) {
  constexpr bool wide = sizeof(mask[0]) == 8;
#if defined(__AVX512F__)
  return wide ? _mm512_movepi64_mask(__m512i(mask)) : _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return wide ? _mm256_movemask_pd(__m256d(mask)) : _mm256_movemask_ps(__m256(mask));
#else
  unsigned set = 0;
  for (int lane = 0; lane < (wide ? 2 : 4); ++lane) set |= (mask[lane] & 1u) << lane;
  return set;
#endif
}

// to_bitmask(a > b), which GCC would route through a vector register.
template <class V>
HK_INLINE unsigned compare_greater(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(a[0]) == 4) return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#endif
  return to_bitmask(a > b);
}

HK_INLINE bool any(decltype(Doubles{} < 0) mask) { return to_bitmask(mask) != 0; }
HK_INLINE bool any(decltype(Floats{} < 0) mask) { return to_bitmask(mask) != 0; }

// Every second lane of `a` and then of `b`, starting at First.
template <int First, class V, int... Lane>
HK_INLINE V deinterleave(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * Lane + First)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(2 * Lane + First)...});
#endif
}

// Lane i of the result is the sum of vector i's lanes: far cheaper than summing each alone.
template <int Count, class V>
HK_INLINE V sum_each(const V* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const V a = sum_each<Count / 2>(vectors), b = sum_each<Count / 2>(vectors + Count / 2);
    constexpr std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])> lane;
    return deinterleave<0>(a, b, lane) + deinterleave<1>(a, b, lane);
  }
}

// Reduces the lanes of `v` into one number.
template <class V, class Combine>
HK_INLINE auto reduce_lanes(V v, Combine combine) {
  constexpr int count = sizeof(V) / sizeof(v[0]);
  constexpr std::make_integer_sequence<int, count> lane;
  HK_UNROLL
  for (int left = count; left > 1; left /= 2) {
    v = combine(deinterleave<0>(v, v, lane), deinterleave<1>(v, v, lane));
  }
  return v[0];
}

template <class V>
HK_INLINE auto sum(V v) {
  return reduce_lanes(v, [](V a, V b) { return a + b; });
}

}  // namespace hk::HK_BACKEND
