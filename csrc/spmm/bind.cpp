#include "common/binding.h"
#include "spmm/kernel.h"

namespace hk {

static const Binding spmm("spmm", []<class S>(const Call& c, S) {
  return Spmm<S>{.offsets = c["offsets"],
                 .columns = c["columns"],
                 .values = c.get_optional("values"),
                 .half_values = c.get_optional("half_values"),
                 .x = c["x"],
                 .rows = c["rows"],
                 .nonzeros = c["nonzeros"],
                 .x_rows = c["x_rows"],
                 .width = c["width"],
                 .scale = c["scale"],
                 .out = c["out"],
                 .segment_size = c["segment_size"],
                 .segment_sums = c.get_optional("segment_sums"),
                 .addend = c.get_optional("addend"),
                 .addend_scale = c.get_optional("addend_scale"),
                 .addend_terms = c.get_optional("addend_terms"),
                 .product = c.get_optional("product"),
                 .dot_operand = c.get_optional("dot_operand"),
                 .dots = c.get_optional("dots"),
                 .row_mask = c.get_optional("row_mask"),
                 .column_mask = c.get_optional("column_mask"),
                 .gate = c.get_optional("gate"),
                 .slope = c.get_optional("slope"),
                 .heads = c.get_optional("heads"),
                 .value_order = c.get_optional("value_order"),
                 .lanes_per_row = c.get_optional("lanes_per_row"),
                 .gather_depth = c.get_optional("gather_depth")};
});

}  // namespace hk
