#include "common/binding.h"
#include "solidity/kernel.h"

namespace hk {

static const Binding solidity_logits("solidity_logits", []<class S>(const Call& c, S) {
  return SolidityLogits<S>{.users = c["users"],
                           .items = c["items"],
                           .user_idx = c["user_idx"],
                           .item_idx = c["item_idx"],
                           .direction = c["direction"],
                           .slope = c["slope"],
                           .edges = c["edges"],
                           .width = c["width"],
                           .out = c["out"]};
});

static const Binding solidity_scatter("solidity_scatter", []<class S>(const Call& c, S) {
  return SolidityScatter<S>{.tables = {c["users"], c["items"]},
                            .endpoints = {c["user_idx"], c["item_idx"]},
                            .row_counts = {c["user_count"], c["item_count"]},
                            .direction = c["direction"],
                            .grad = c["grad"],
                            .slope = c["slope"],
                            .edges = c["edges"],
                            .width = c["width"],
                            .sums = c["sums"],
                            .grad_tables = {c["grad_users"], c["grad_items"]},
                            .grad_direction = c["grad_direction"]};
});

static const Binding solidity_hinge("solidity_hinge", []<std::floating_point T>(const Call& c, T) {
  return SolidityHinge<T>{.predicted = c["predicted"],
                          .logits = c["logits"],
                          .bias = c["bias"],
                          .scale = c["scale"],
                          .pairs = c["pairs"],
                          .out = c["out"]};
});

}  // namespace hk
