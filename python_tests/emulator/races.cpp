// Detects data races in emulated kernels, whatever order the threads ran in.
//
// The kernels are compiled with -fsanitize=thread, but linked with the hooks below instead of its
// runtime. Shadow memory holds the timestamp and lane of each location's last read, write and
// atomic operation. The scheduler runs each scope (races.h) to its end before the next, so a
// timestamp alone tells whether an earlier access came from another block, warp or barrier
// interval.
//
// Two accesses conflict unless both are reads or both atomic. They are ordered by a kernel
// boundary, by __syncthreads within a block, and by __syncwarp within a warp. Any other warp
// operation also orders a read before a later write, since the warp converges there.
// Threads may write the same value to one location, as when they clear it or set a flag.
#include "races.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cuda/launch.cuh>
#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

// The linker defines these at the two ends of this module.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emulator {
namespace {

using Stamp = uint64_t;  // a multiple of 32 from the clock, plus the lane

struct Cell {
  Stamp last[3];  // by Access
};

// Cells cover 4 bytes each, or 1 byte each once the page has had a narrower access.
struct Page {
  static constexpr size_t size = 1024;
  std::vector<Cell> cells;
  int shift;
};

// Reused pages need no clearing: their stamps are from earlier launches.
std::deque<Page> page_pool;
std::unordered_map<uintptr_t, Page*> pages;
struct CachedPage {
  uintptr_t number;
  Page* page;
} page_cache[256];

// A write that is unordered with an earlier one. Its hook runs before it, so its value is compared
// when the thread is next suspended.
struct Overwrite {
  const void *address, *code;
  const char* accessor;
  uint32_t size, old_value;
};
std::vector<Overwrite> overwrites;

Stamp scope_start[int(Scope::warp_round) + 1], now;
uintptr_t shared_begin, shared_size, stack_begin, stack_size;

Stamp get_start(Scope scope) { return scope_start[int(scope)]; }

Page* find_or_add_page(uintptr_t number) {
  Page*& page = pages[number];
  if (!page) {
    if (page_pool.size() < pages.size()) page_pool.emplace_back();
    page = &page_pool[pages.size() - 1];
    page->cells.resize(Page::size / 4);
    page->shift = 2;
  }
  return page;
}

HK_INLINE Page& find_page(uintptr_t number) {
  CachedPage& cached = page_cache[(number ^ number >> 8) % std::size(page_cache)];
  if (cached.number != number) cached = {number, find_or_add_page(number)};
  return *cached.page;
}

void split_cells(Page& page) {
  page.cells.resize(Page::size);
  for (size_t index = Page::size; index-- > 0;) page.cells[index] = page.cells[index / 4];
  page.shift = 0;
}

// Which thread made an earlier access that is not ordered before the present one; else null.
HK_INLINE const char* find_unordered(Stamp earlier, bool was_read, bool is_shared) {
  if (earlier < get_start(Scope::launch)) return nullptr;
  if (earlier < get_start(Scope::block)) return is_shared ? nullptr : "another block";
  if (earlier < get_start(Scope::barrier_interval)) return nullptr;
  if (earlier < get_start(Scope::warp)) return "another warp, with no __syncthreads between";
  if (earlier < get_start(was_read ? Scope::warp_round : Scope::warp_barrier_interval))
    return nullptr;
  return earlier % 32 == now % 32 ? nullptr : "another lane, with no __syncwarp between";
}

// The file and line of `code` and of the calls that were inlined into it, by addr2line.
std::string describe_location(const void* code) {
  Dl_info module;
  dladdr(code, &module);
  char text[512];
  std::snprintf(text, sizeof(text), "%#tx", (const char*)code - (const char*)module.dli_fbase - 1);
  setenv("HK_EMULATOR_MODULE", module.dli_fname, 1);
  FILE* pipe = popen((std::string("addr2line -i -e \"$HK_EMULATOR_MODULE\" ") + text).c_str(), "r");
  std::string lines;
  while (pipe && std::fgets(text, sizeof(text), pipe)) lines += text;
  if (pipe) pclose(pipe);
  return lines;
}

[[noreturn]] void report_race(Access access, Access earlier, const char* accessor, bool is_shared,
                              const void* code) {
  const char* names[] = {"a read", "a write", "an atomic operation"};
  static std::string message;  // `fail` does not unwind
  message = std::string("data race in ") + (is_shared ? "shared" : "global") +
            " memory: " + names[int(access)] + " by thread " + std::to_string(threadIdx.x) +
            " of block " + std::to_string(blockIdx.x) + " follows " + names[int(earlier)] + " by " +
            accessor + ", at\n" + describe_location(code);
  fail(message.c_str());
}

template <Access Kind>
__attribute__((noinline)) void check_range(uintptr_t begin, size_t size, const void* code) {
  const bool is_shared = begin - shared_begin < shared_size;
  for (uintptr_t address = begin; address < begin + size;) {
    Page& page = find_page(address / Page::size);
    if (page.shift && (begin | size) % 4) split_cells(page);
    Cell& cell = page.cells[address % Page::size >> page.shift];
    HK_UNROLL
    for (const Access earlier : {Access::read, Access::write, Access::atomic}) {
      const char* accessor =
          find_unordered(cell.last[int(earlier)], earlier == Access::read, is_shared);
      if (accessor && earlier != Kind) report_race(Kind, earlier, accessor, is_shared, code);
      if (accessor && earlier == Kind && Kind == Access::write) {
        Overwrite write{reinterpret_cast<const void*>(address), code, accessor, 1u << page.shift,
                        0};
        std::memcpy(&write.old_value, write.address, write.size);
        overwrites.push_back(write);
      }
      // Of two unordered stamps the older stays: what is ordered after it is after both.
      if (earlier == Kind && !accessor) cell.last[int(Kind)] = now;
    }
    address += 1 << page.shift;
  }
}

// Other host threads, and the scheduler, run on other stacks. A thread's own stack is private.
template <Access Kind>
HK_INLINE void check_access(const void* address, size_t size, const void* code) {
  const char marker = 0;
  if (uintptr_t(address) - stack_begin < stack_size) return;
  // threadIdx and the scheduler's other variables.
  const bool is_static = address >= __ehdr_start && address < _end;
  if (is_static && uintptr_t(address) - shared_begin >= shared_size) return;
  if (uintptr_t(&marker) - stack_begin >= stack_size) return;
  check_range<Kind>(uintptr_t(address), size, code);
}

}  // namespace

void begin_scope(Scope scope) {
  std::fill(scope_start + int(scope), std::end(scope_start), get_start(Scope::warp_round) + 32);
  if (scope != Scope::launch) return;
  overwrites.clear();
  pages.clear();
  std::fill(std::begin(page_cache), std::end(page_cache), CachedPage{});
}

void set_shared_range(const void* begin, size_t size) {
  shared_begin = uintptr_t(begin), shared_size = size;
}

void set_running_thread(const void* stack, size_t size, int lane) {
  stack_begin = uintptr_t(stack), stack_size = size;
  now = get_start(Scope::warp_round) + lane;
}

void check_overwrites() {
  while (!overwrites.empty()) {
    const Overwrite write = overwrites.back();
    overwrites.pop_back();
    if (std::memcmp(&write.old_value, write.address, write.size) == 0) continue;
    overwrites.clear();
    const bool is_shared = uintptr_t(write.address) - shared_begin < shared_size;
    report_race(Access::write, Access::write, write.accessor, is_shared, write.code);
  }
}

void record_access(const void* address, size_t size, Access access, const void* code) {
  if (access == Access::read) check_access<Access::read>(address, size, code);
  if (access == Access::write) check_access<Access::write>(address, size, code);
  if (access == Access::atomic) check_access<Access::atomic>(address, size, code);
}

}  // namespace emulator

#define HK_HOOK(name, kind, size, ...)                                                          \
  extern "C" void __tsan_##name(void* address __VA_OPT__(, ) __VA_ARGS__) {                     \
    emulator::check_access<emulator::Access::kind>(address, size, __builtin_return_address(0)); \
  }
#define HK_HOOKS(kind)        \
  HK_HOOK(kind##1, kind, 1)   \
  HK_HOOK(kind##2, kind, 2)   \
  HK_HOOK(kind##4, kind, 4)   \
  HK_HOOK(kind##8, kind, 8)   \
  HK_HOOK(kind##16, kind, 16) \
  HK_HOOK(kind##_range, kind, size, size_t size)

HK_HOOKS(read)
HK_HOOKS(write)
extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void**, void*) {}
