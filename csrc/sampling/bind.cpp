#include "common/binding.h"
#include "sampling/kernel.h"

namespace hk {

static const Binding sample_negatives("sample_negatives", [](const Call& c) {
  return SampleNegatives{.offsets = c["offsets"],
                         .seen = c["seen"],
                         .user_idx = c["user_idx"],
                         .key = c["key"],
                         .rows = c["rows"],
                         .count = c["count"],
                         .items = c["items"],
                         .out = c["out"]};
});

void throw_no_unseen_items(int64_t user, int64_t items) {
  throw std::invalid_argument("user_idx must name users with an unseen item, but user " +
                              std::to_string(user) + " has all " + std::to_string(items));
}

}  // namespace hk
