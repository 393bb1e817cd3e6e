#include "common/binding.h"
#include "ranking/kernel.h"

namespace hk {

static const EnumBinding<Score> score_enum("Score");
static const EnumBinding<Loss> loss_enum("Loss");

template <class Index>
static PackPairs<Index> read_pack_pairs(const Call& c) {
  return {.user_idx = c["user_idx"],
          .pos_idx = c["pos_idx"],
          .neg_idx = c["neg_idx"],
          .rows = c["rows"],
          .count = c["count"],
          .user_count = c["user_count"],
          .item_count = c["item_count"],
          .item_idx = c["item_idx"]};
}

static const Binding pack_int32("pack_int32_pairs",
                                [](const Call& c) { return read_pack_pairs<int32_t>(c); });
static const Binding pack_int64("pack_int64_pairs",
                                [](const Call& c) { return read_pack_pairs<int64_t>(c); });

static const Binding pair_scores("pair_scores", []<class S>(const Call& c, S) {
  return PairScores<S>{.score = c["score"],
                       .k = c["k"],
                       .users = c["users"],
                       .items = c["items"],
                       .user_idx = c.get_optional("user_idx"),
                       .item_idx = c.get_optional("item_idx"),
                       .user_squares = c.get_optional("user_squares"),
                       .item_squares = c.get_optional("item_squares"),
                       .rows = c["rows"],
                       .columns = c["columns"],
                       .width = c["width"],
                       .out = c["out"],
                       .derivatives = c.get_optional("derivatives")};
});

static const Binding scatter_pairs("scatter_pairs", []<std::floating_point T>(const Call& c, T) {
  return ScatterPairs<T>{.users = c["users"],
                         .items = c["items"],
                         .user_idx = c["user_idx"],
                         .item_idx = c["item_idx"],
                         .cross = c["cross"],
                         .user_own = c.get_optional("user_own"),
                         .item_own = c.get_optional("item_own"),
                         .rows = c["rows"],
                         .columns = c["columns"],
                         .user_count = c["user_count"],
                         .item_count = c["item_count"],
                         .width = c["width"],
                         .grad_users = c["grad_users"],
                         .grad_items = c["grad_items"]};
});

static const Binding near_gradients("near_gradients", []<std::floating_point T>(const Call& c, T) {
  return NearGradients<T>{.score = c["score"],
                          .k = c["k"],
                          .own = c["own"],
                          .other = c["other"],
                          .cross = c["cross"],
                          .own_terms = c["own_terms"],
                          .rows = c["rows"],
                          .entries = c["entries"],
                          .own_count = c["own_count"],
                          .width = c["width"],
                          .offsets = c.get_optional("offsets"),
                          .columns = c.get_optional("columns"),
                          .row_indices = c.get_optional("row_indices"),
                          .transposed = c.get_optional("transposed"),
                          .out = c["out"]};
});

static const Binding check_tangents("check_tangents", []<class S>(const Call& c, S) {
  return CheckTangents<S>{.users = c["users"],
                          .items = c["items"],
                          .user_count = c["user_count"],
                          .item_count = c["item_count"],
                          .width = c["width"],
                          .k = c["k"]};
});

void throw_invalid_argument(const char* message) { throw std::invalid_argument(message); }

static const Binding score_loss("score_loss", []<std::floating_point T>(const Call& c, T) {
  return ScoreLoss<T>{.loss = c["loss"],
                      .margin = c["margin"],
                      .temperature = c["temperature"],
                      .positive = c["positive"],
                      .negative = c["negative"],
                      .positive_idx = c["positive_idx"],
                      .negative_idx = c["negative_idx"],
                      .weight = c["weight"],
                      .rows = c["rows"],
                      .columns = c["columns"],
                      .out = c["out"],
                      .score_terms = c.get_optional("score_terms")};
});

}  // namespace hk
