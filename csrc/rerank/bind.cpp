#include "common/binding.h"
#include "rerank/kernel.h"

namespace hk {

static const Binding affinities("affinities", [](const Call& c) {
  return Affinities{.history = {c["history_offsets"], c["history_items"], c["history_weights"]},
                    .neighbors = {c["neighbor_offsets"], c["neighbors"], c["neighbor_weights"]},
                    .candidates = c["candidates"],
                    .user_count = c["user_count"],
                    .candidate_count = c["candidate_count"],
                    .item_count = c["item_count"],
                    .out = c["out"]};
});

static const Binding rerank("rerank", []<std::floating_point T>(const Call& c, T) {
  return Rerank<T>{.scores = c["scores"],
                   .candidates = c["candidates"],
                   .affinities = c["affinities"],
                   .user_count = c["user_count"],
                   .candidate_count = c["candidate_count"],
                   .scale = c["scale"],
                   .out_scores = c["out_scores"],
                   .out_candidates = c["out_candidates"]};
});

}  // namespace hk
