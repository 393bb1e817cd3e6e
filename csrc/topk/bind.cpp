#include "common/binding.h"
#include "topk/kernel.h"

namespace hk {

static const Binding statistics("row_statistics", []<class S>(const Call& c, S) {
  return TableStatistics<S>{.score = c["score"],
                            .curvature_k = c["curvature_k"],
                            .of_users = c.get_optional("of_users"),
                            .table = c["table"],
                            .rows = c["rows"],
                            .width = c["width"],
                            .out = c["out"],
                            .max_norm = c["max_norm"],
                            .directions = c.get_optional("directions"),
                            .screen_terms = c.get_optional("screen_terms"),
                            .codes = c.get_optional("codes"),
                            .has_unrankable = c.get_optional("has_unrankable")};
});

static const Binding topk("topk", []<class S>(const Call& c, S) {
  return TopK<S>{.score = c["score"],
                 .curvature_k = c["curvature_k"],
                 .users = c["users"],
                 .items = c["items"],
                 .user_statistics = c.get_optional("user_statistics"),
                 .item_statistics = c.get_optional("item_statistics"),
                 .user_count = c["user_count"],
                 .item_count = c["item_count"],
                 .width = c["width"],
                 .k = c["k"],
                 .splits = c["splits"],
                 .excluded_offsets = c.get_optional("excluded_offsets"),
                 .excluded = c.get_optional("excluded"),
                 .scores = c["scores"],
                 .indices = c["indices"],
                 .max_norm = c["max_norm"],
                 .user_directions = c.get_optional("user_directions"),
                 .item_directions = c.get_optional("item_directions"),
                 .user_screen_terms = c.get_optional("user_screen_terms"),
                 .item_screen_terms = c.get_optional("item_screen_terms"),
                 .item_codes = c.get_optional("item_codes"),
                 .item_mask = c.get_optional("item_mask"),
                 .has_unrankable = c.get_optional("has_unrankable")};
});

}  // namespace hk
