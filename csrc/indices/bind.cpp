#include "common/binding.h"
#include "indices/kernel.h"

namespace hk {
namespace {

template <class Index>
constexpr auto read = [](const Call& c) {
  return CheckIndices<Index>{.name = c["name"].get_text(),
                             .indices = c["indices"],
                             .count = c["count"],
                             .size = c["size"],
                             .ascending = c["ascending"]};
};

const Binding narrow("check_int32", read<int32_t>);
const Binding wide("check_int64", read<int64_t>);

const Binding sets("check_sets", [](const Call& c) {
  return CheckSets{.offsets = c["offsets"],
                   .columns = c["columns"],
                   .row_indices = c.get_optional("row_indices"),
                   .count = c["count"],
                   .rows = c["rows"],
                   .nonzeros = c["nonzeros"],
                   .size = c["size"]};
});

}  // namespace

void throw_out_of_range(const char* name, int64_t index, int64_t size) {
  throw std::out_of_range(std::string(name) + " must lie in [0, " + std::to_string(size) +
                          "), got " + std::to_string(index));
}

void throw_decreasing(const char* name, int64_t position) {
  throw std::out_of_range(std::string(name) + " must never decrease, but does at position " +
                          std::to_string(position));
}

void throw_invalid_offset_range(int64_t first, int64_t last, int64_t entries) {
  throw std::out_of_range("offsets must run from 0 to " + std::to_string(entries) + ", got " +
                          std::to_string(first) + " to " + std::to_string(last));
}

void throw_unsorted_row(int64_t row, int64_t size) {
  throw std::out_of_range("offsets must delimit columns that increase strictly within [0, " +
                          std::to_string(size) + "), but do not in row " + std::to_string(row));
}

}  // namespace hk
