#include "common/binding.h"
#include "motif/kernel.h"

namespace hk {

static const Binding merge_links("merge_links", [](const Call& c) {
  return MergeLinks{.outgoing = {c["outgoing_offsets"], c["outgoing"]},
                    .incoming = {c["incoming_offsets"], c["incoming"]},
                    .users = c["users"],
                    .offsets = c["offsets"],
                    .members = c["members"],
                    .tags = c["tags"]};
});

static const Binding link_counts("link_counts", [](const Call& c) {
  return LinkCounts{.links = {c["link_offsets"], c["links"]},
                    .sources = c.get_optional("sources"),
                    .tags = c.get_optional("tags"),
                    .lists = {c["list_offsets"], c["lists"]},
                    .users = c["users"],
                    .entries = c["entries"],
                    .universe = c["universe"],
                    .counts = c["counts"],
                    .first_user = c["first_user"],
                    .last_user = c["last_user"]};
});

// `outputs` lists the offsets, columns and values of each group.
static const Binding link_matrices("link_matrices", [](const Call& c) {
  LinkMatrices a{.links = {c["link_offsets"], c["links"]},
                 .tags = c["tags"],
                 .triangles = c.get_optional("triangles"),
                 .shared_items = c.get_optional("shared_items"),
                 .first_user = c["first_user"],
                 .rows = c["rows"],
                 .group_count = c["group_count"],
                 .sizes = c.get_optional("sizes"),
                 .ends = c.get_optional("ends")};
  if (a.group_count > a.max_groups) throw std::logic_error("too many groups of motifs");
  const Field groups = c["groups"], outputs = a.ends ? c["outputs"] : c.get_optional("outputs");
  for (int index = 0; index < a.group_count; ++index) {
    const auto get_output = [&](int array) -> int64_t* {
      if (!a.ends) return nullptr;
      return outputs.get_item(3 * index + array);
    };
    a.groups[index] = {groups.get_item(index), get_output(0), get_output(1), get_output(2)};
  }
  return a;
});

static const Binding copurchases("copurchases", [](const Call& c) {
  return Copurchases{.links = {c["link_offsets"], c["links"]},
                     .items_of = {c["item_offsets"], c["items"]},
                     .users_of = {c["buyer_offsets"], c["buyers"]},
                     .row_users = c["row_users"],
                     .rows = c["rows"],
                     .users = c["users"],
                     .min_shared = c["min_shared"],
                     .max_row_size = c["max_row_size"],
                     .keep_diagonal = c["keep_diagonal"],
                     .workers = c["workers"],
                     .scratch = c.get_optional("scratch"),
                     .uses_scratch = c.get_optional("uses_scratch"),
                     .sizes = c.get_optional("sizes"),
                     .offsets = c.get_optional("offsets"),
                     .columns = c.get_optional("columns"),
                     .values = c.get_optional("values"),
                     .scales = c.get_optional("scales"),
                     .neighbors = c.get_optional("neighbors"),
                     .weights = c.get_optional("weights"),
                     .cache = c.get_optional("cache"),
                     .cache_offsets = c.get_optional("cache_offsets"),
                     .cache_size = c.get_optional("cache_size")};
});

}  // namespace hk
