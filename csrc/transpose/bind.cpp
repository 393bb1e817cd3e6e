#include "common/binding.h"
#include "transpose/kernel.h"

namespace hk {

static const Binding transpose("transpose", []<std::floating_point T>(const Call& c, T) {
  return Transpose<T>{.offsets = c.get_optional("offsets"),
                      .columns = c["columns"],
                      .order = c.get_optional("order"),
                      .labels = c.get_optional("labels"),
                      .values = {c.get_optional("values0"), c.get_optional("values1")},
                      .rows = c["rows"],
                      .nonzeros = c["nonzeros"],
                      .size = c["size"],
                      .out_offsets = c["out_offsets"],
                      .out_columns = c["out_columns"],
                      .out_values = {c.get_optional("out_values0"), c.get_optional("out_values1")}};
});

static const Binding product("transposed_product", []<std::floating_point T>(const Call& c, T) {
  return TransposedProduct<T>{.columns = c["columns"],
                              .values = c["values"],
                              .terms = c.get_optional("terms"),
                              .x = c["x"],
                              .rows = c["rows"],
                              .count = c["count"],
                              .size = c["size"],
                              .width = c["width"],
                              .out = c["out"],
                              .sums = c["sums"]};
});

}  // namespace hk
