#include "common/binding.h"
#include "sddmm/kernel.h"

namespace hk {

static Pattern read_pattern(const Call& c) {
  return {.offsets = c["offsets"],
          .columns = c["columns"],
          .rows = c["rows"],
          .column_count = c["column_count"],
          .nonzeros = c["nonzeros"]};
}

// The tensor is contiguous, with three columns.
template <class T>
static RadialTerms<T>* read_radial_terms(const Field& field) {
  return static_cast<RadialTerms<T>*>(field.address(sizeof(T)));
}

static const Binding sddmm("sddmm", []<class S>(const Call& c, S) {
  return Sddmm<S>{.pattern = read_pattern(c),
                  .left = c["left"],
                  .right = c["right"],
                  .heads = c["heads"],
                  .width = c["width"],
                  .out = c["out"]};
});

static const Binding gather_values("gather_values", []<std::floating_point T>(const Call& c, T) {
  return GatherValues<T>{.values = c["values"],
                         .order = c["order"],
                         .nonzeros = c["nonzeros"],
                         .heads = c["heads"],
                         .scale = c["scale"],
                         .out = c["out"]};
});

static const Binding radial_terms("radial_terms", []<std::floating_point T>(const Call& c, T) {
  return ComputeRadialTerms<T>{
      .norms = c["norms"], .rows = c["rows"], .k = c["k"], .out = read_radial_terms<T>(c["out"])};
});

static const Binding edge_loss("edge_loss", []<class S>(const Call& c, S) {
  return EdgeLoss<S>{.pattern = read_pattern(c),
                     .score = c["score"],
                     .k = c["k"],
                     .temperature = c["temperature"],
                     .users = c["users"],
                     .items = c["items"],
                     .width = c["width"],
                     .user_offsets = c["user_offsets"],
                     .factors = c.get_optional("factors"),
                     .user_terms = read_radial_terms<Real<S>>(c.get_optional("user_terms")),
                     .item_terms = read_radial_terms<Real<S>>(c.get_optional("item_terms")),
                     .losses = c["losses"],
                     .grad_offsets = c["grad_offsets"],
                     .grad_users = c["grad_users"],
                     .weights = c["weights"],
                     .segment_size = c["segment_size"],
                     .segment_sums = c["segment_sums"]};
});

}  // namespace hk
