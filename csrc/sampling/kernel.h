// Negative sampling without retries: draw a rank among the user's unseen items, then find by
// binary search how many seen items come before it.
#pragma once

#include "common/backend.h"

namespace hk {

// A user with no unseen item is an error: the CPU throws, and CUDA stops the device.
struct SampleNegatives {
  const int64_t* offsets;
  const int32_t* seen;  // ascending and unique within a user
  const int64_t* user_idx;
  const uint64_t* key;
  int64_t rows, count, items;
  int64_t* out;  // rows × count
};

[[noreturn]] void throw_no_unseen_items(int64_t user, int64_t items);

}  // namespace hk
