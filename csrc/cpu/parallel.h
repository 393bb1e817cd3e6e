// Threads and scratch memory. Standard containers are avoided in CPU kernels: their code is shared
// between instruction sets at link time.
#pragma once

#include <new>

#include "common/scalar.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace hk::HK_BACKEND {

// Calls body(begin, end) on ranges that cover [0, count), each starting at a multiple of `grain`.
// The ranges vary with the thread count, so no result may depend on where they end.
template <class Body>
void parallel_for(const Context& context, int64_t count, int64_t grain, Body body) {
  if (context.threads == 1 || count <= grain) return body(int64_t{0}, count);
  const int64_t size = round_up(ceil_div(count, 16 * context.threads), grain);
#pragma omp parallel for schedule(dynamic) num_threads(context.threads)
  for (int64_t begin = 0; begin < count; begin += size) body(begin, minimum(begin + size, count));
}

// The minimum number of items per task, for items that each process `elements` numbers.
inline int64_t get_grain_size(int64_t elements) { return 1 + 16384 / (1 + elements); }

// Uninitialised, cache-aligned memory.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : data_(static_cast<T*>(operator new(size * sizeof(T), line))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, line); }
  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t line{64};
  T* data_;
};

// A buffer for each thread, allocated in advance because nothing may throw inside parallel_for.
template <class T>
class PerThread {
 public:
  PerThread(const Context& context, int64_t size)
      : size_(round_up(size, 64)), buffer_(size_ * context.threads) {}

  T* get(int thread) const { return buffer_.data() + size_ * thread; }
#ifdef _OPENMP
  T* get_local() const { return get(omp_get_level() > level_ ? omp_get_thread_num() : 0); }

 private:
  int level_ = omp_get_level();
#else
  T* get_local() const { return get(0); }

 private:
#endif
  int64_t size_;
  Buffer<T> buffer_;
};

}  // namespace hk::HK_BACKEND
