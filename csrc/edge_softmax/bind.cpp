#include "common/binding.h"
#include "edge_softmax/kernel.h"

namespace hk {

static const Binding edge_softmax("edge_softmax", []<class S>(const Call& c, S) {
  return EdgeSoftmax<S>{.offsets = c["offsets"],
                        .rows = c["rows"],
                        .nonzeros = c["nonzeros"],
                        .heads = c["heads"],
                        .scores = c["scores"],
                        .grad = c.get_optional("grad"),
                        .out = c["out"],
                        .segment_size = c["segment_size"],
                        .segment_totals = c.get_optional("segment_totals")};
});

}  // namespace hk
