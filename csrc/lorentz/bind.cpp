#include "common/binding.h"
#include "lorentz/kernel.h"

namespace hk {

static const EnumBinding<LorentzOp> op_enum("LorentzOp");
static const EnumBinding<LoopArithmetic> arithmetic_enum("LoopArithmetic");

static const Binding lorentz("lorentz", []<class S>(const Call& c, S) {
  const LorentzOp op = c["op"];
  if (is_half<S> && op >= LorentzOp::normalize)
    throw std::logic_error("this op takes float32 or float64");
  return LorentzRows<S>{
      .op = op,
      .backward = c.get_optional("backward"),
      .rows = c["rows"],
      .width = c["width"],
      .in = {c["in0"], c.get_optional("in1"), c.get_optional("in2"), c.get_optional("in3")},
      .scalar_in = c.get_optional("scalar_in"),
      .out = {c.get_optional("out0"), c.get_optional("out1"), c.get_optional("out2")},
      .scalar_out = c.get_optional("scalar_out"),
      .settings = {.k = c["k"],
                   .rate = c.get_optional("rate"),
                   .step = c.get_optional("step"),
                   .weight_decay = c.get_optional("weight_decay"),
                   .momentum = c.get_optional("momentum"),
                   .dampening = c.get_optional("dampening"),
                   .beta2 = c.get_optional("beta2"),
                   .epsilon = c.get_optional("epsilon"),
                   .nesterov = c.get_optional("nesterov")},
      .arithmetic = c.get_optional("arithmetic"),
      .lane_bytes = c.get_optional("lane_bytes")};
});

}  // namespace hk
