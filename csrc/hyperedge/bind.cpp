#include "common/binding.h"
#include "hyperedge/kernel.h"

namespace hk {

static const Binding key_value("key_value", []<class S>(const Call& c, S) {
  return KeyValue<S>{.left = c["left"],
                     .right = c["right"],
                     .batch = c["batch"],
                     .rows = c["rows"],
                     .heads = c["heads"],
                     .left_width = c["left_width"],
                     .right_width = c["right_width"],
                     .symmetric = c["symmetric"],
                     .biased = c["biased"],
                     .slabs = c["slabs"],
                     .slab_sums = c["slab_sums"],
                     .out = c["out"]};
});

static const Binding project("project", []<class S>(const Call& c, S) {
  return Project<S>{.tables = {c["table0"], c.get_optional("table1")},
                    .weights = {c["weights0"], c.get_optional("weights1")},
                    .batch = c["batch"],
                    .rows = c["rows"],
                    .heads = c["heads"],
                    .depth = c["depth"],
                    .width = c["width"],
                    .biased = c["biased"],
                    .slope = c["slope"],
                    .gate = c.get_optional("gate"),
                    .out = c["out"]};
});

}  // namespace hk
