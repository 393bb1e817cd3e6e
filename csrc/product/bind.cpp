#include "common/binding.h"
#include "product/kernel.h"

namespace hk {

static const Binding product("product", []<std::floating_point T>(const Call& c, T) {
  return Product<T>{.left = c["left"],
                    .right = c["right"],
                    .batch = c["batch"],
                    .rows = c["rows"],
                    .depth = c["depth"],
                    .width = c["width"],
                    .out = c["out"]};
});

static const Binding transposed_copy("transposed_copy", []<std::floating_point T>(const Call& c,
                                                                                  T) {
  return TransposedCopy<T>{
      .source = c["source"], .rows = c["rows"], .columns = c["columns"], .out = c["out"]};
});

// `layouts` holds two int32 for each tensor of `buffers`: its batch step and its dtype.
static const Binding matrix_program("matrix_program", [](const Call& c) {
  MatrixProgram program{.steps = static_cast<const ProgramStep*>(c["steps"].get_bytes()),
                        .step_count = c["step_count"],
                        .batch = c["batch"],
                        .slope = c["slope"]};
  const auto* layouts = static_cast<const int32_t*>(c["layouts"].get_bytes());
  const int buffer_count = c["buffer_count"];
  if (buffer_count > MatrixProgram::max_buffers) throw std::logic_error("too many buffers");
  const Field buffers = c["buffers"];
  for (int index = 0; index < buffer_count; ++index) {
    const Dtype dtype = Dtype(layouts[2 * index + 1]);
    const int element_size = dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
    program.buffers[index] = {buffers.get_item(index).address(element_size), layouts[2 * index],
                              dtype};
  }
  return program;
});

}  // namespace hk
