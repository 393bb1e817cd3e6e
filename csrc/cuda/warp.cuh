// Cooperation within a warp. All 32 lanes must reach each of these calls together.
#pragma once

#include <cuda/instructions.cuh>
#include <cuda/launch.cuh>

#include "common/half.h"

namespace hk::cuda {

constexpr int warp_size = 32;
constexpr int block_size = 256;
constexpr unsigned all_lanes = 0xffffffffu;

// For kernels that need many registers. By default, the compiler spills some for occupancy.
#define HK_BLOCK_BOUNDS __launch_bounds__(block_size, 1)

__device__ inline int lane_index() { return threadIdx.x % warp_size; }
__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int64_t warp_index() { return thread_index() / warp_size; }

// Launches at least `threads` threads, in whole blocks, without shared memory.
template <class Kernel, class... Arguments>
void launch_threads(Kernel kernel, const Context& context, int64_t threads,
                    const Arguments&... arguments) {
  launch(kernel, context, ceil_div(threads, block_size), block_size, 0, arguments...);
}

// The smallest power of two, up to a warp, that is at least `min_size`. Consecutive lanes of that
// number form a group that shares a row.
inline int group_size(int64_t min_size) {
  int group = 1;
  while (group < min_size && group < warp_size) group *= 2;
  return group;
}

// The value held by member `from` of this lane's group.
template <class T>
__device__ T shuffle(T value, int from, int group = warp_size) {
  return __shfl_sync(all_lanes, value, from, group);
}

// Bit i is set where lane i passed true.
__device__ inline unsigned ballot(bool vote) { return __ballot_sync(all_lanes, vote); }

// How many lanes before this one are in a ballot.
__device__ inline int count_votes_before(unsigned votes) {
  return __popc(votes & ((1u << lane_index()) - 1));
}

// Combines the lanes whose indices differ only in the bits from `low` up to but excluding `high`,
// both powers of two. Each of them gets the result.
template <class T, class Combine>
__device__ T butterfly(T value, int low, int high, Combine combine) {
  for (int bit = low; bit < high; bit *= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, bit));
  }
  return value;
}

template <class T>
__device__ T group_sum(T value, int group = warp_size) {
  return butterfly(value, 1, group, [](T a, T b) { return a + b; });
}

// find_first, with 32 probes at a time.
template <class Predicate>
__device__ int64_t search_with_warp(int64_t count, Predicate has_passed) {
  int64_t low = 0;
  while (count > 0) {
    const int64_t step = ceil_div(count, warp_size), probe = (lane_index() + 1) * step - 1;
    const int64_t skipped = __popc(ballot(probe < count && !has_passed(low + probe))) * step;
    low += skipped, count = minimum(step - 1, count - skipped);
  }
  return low;
}

// Neighbouring elements moved by one instruction.
template <class T, int Size>
struct alignas(sizeof(T) * Size < 16 ? sizeof(T) * Size : 16) Pack {
  T element[Size];

  static __device__ Pack load(const T* from) { return *aligned<const Pack>(from); }
  __device__ void store(T* to) const { *aligned<Pack>(to) = *this; }

  // The first `count` elements, and zeros. With `is_packed`, the address is aligned and `count` is
  // never between 0 and Size.
  static __device__ Pack load(const T* from, int count, bool is_packed) {
    if (is_packed) return count > 0 ? load(from) : Pack{};
    Pack pack;
    HK_UNROLL
    for (int i = 0; i < Size; ++i) pack.element[i] = i < count ? from[i] : T{};
    return pack;
  }
  __device__ void store(T* to, int count, bool is_packed) const {
    if (is_packed && count > 0) store(to);
    HK_UNROLL
    for (int i = 0; i < Size; ++i) {
      if (!is_packed && i < count) to[i] = element[i];
    }
  }

  __device__ Real<T> operator[](int i) const { return widen(element[i]); }
  __device__ void set(int i, Real<T> x) { element[i] = narrow<T>(x); }
};

template <class T>
constexpr int widest_pack = 16 / sizeof(T);

// Pack::load into shared memory, to be awaited like copy_async.
template <class T, int Size>
__device__ void copy_pack_async(Pack<T, Size>* to, const T* from, int count, bool is_packed) {
  if (is_packed) {
    copy_async<sizeof(*to)>(to, from, count > 0);
  } else if constexpr (is_half<T>) {
    *to = Pack<T, Size>::load(from, count, false);
  } else {
    HK_UNROLL
    for (int i = 0; i < Size; ++i) copy_async<sizeof(T)>(to->element + i, from + i, i < count);
  }
}

// Whether every row of the matrices, `width` long, divides into aligned packs of `Size` elements.
template <int Size, class... T>
bool is_packable(int64_t width, Matrix<T>... matrices) {
  return width % Size == 0 &&
         (... && (matrices.stride % Size == 0 &&
                  reinterpret_cast<uintptr_t>(matrices.data) % alignof(Pack<T, Size>) == 0));
}

}  // namespace hk::cuda
