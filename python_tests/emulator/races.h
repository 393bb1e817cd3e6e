// The race detector's interface to the scheduler. races.cpp explains the method.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

enum class Access { read, write, atomic };

// The scheduler's loops, outermost first. Beginning one begins all those within it.
enum class Scope {
  launch,
  block,
  barrier_interval,       // up to the next __syncthreads
  warp,                   // one warp's part of that interval
  warp_barrier_interval,  // up to the next __syncwarp
  warp_round,             // up to the next warp operation of any kind
};

void begin_scope(Scope scope);
// Accesses to this range belong to one block only.
void set_shared_range(const void* begin, size_t size);
// Names the thread that is about to run. Only accesses by code on its `stack` are checked.
void set_running_thread(const void* stack, size_t stack_size, int lane);
// Fails the launch if the access races with an earlier one. `code` is the caller's address.
void record_access(const void* address, size_t size, Access access, const void* code);
// Completes the checks of the running thread's writes. It must precede each suspension.
void check_overwrites();

}  // namespace emulator
