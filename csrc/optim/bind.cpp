#include "common/binding.h"
#include "optim/kernel.h"

namespace hk {

static const Binding copy_rows("copy_rows", []<class S>(const Call& c, S) {
  return CopyRows<S>{.table = c["table"],
                     .rows = c["rows"],
                     .indices = c["indices"],
                     .count = c["count"],
                     .width = c["width"],
                     .to_table = c["to_table"]};
});

}  // namespace hk
