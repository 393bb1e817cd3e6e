#include "common/binding.h"
#include "logsumexp/kernel.h"

namespace hk {

static const Binding logsumexp("logsumexp", []<std::floating_point T>(const Call& c, T) {
  return MatmulLogSumExp<T>{.forward = c["forward"],
                            .backward = c["backward"],
                            .score = c["score"],
                            .k = c["k"],
                            .temperature = c["temperature"],
                            .batch = c["batch"],
                            .width = c["width"],
                            .queries = {.rows = c["queries"],
                                        .count = c["query_count"],
                                        .parts = c["query_parts"],
                                        .terms = c["query_terms"],
                                        .gradient = c.get_optional("grad_queries")},
                            .keys = {.rows = c["keys"],
                                     .count = c["key_count"],
                                     .parts = c["key_parts"],
                                     .terms = c["key_terms"],
                                     .gradient = c.get_optional("grad_keys")},
                            .normalizers = c["normalizers"],
                            .partial_normalizers = c.get_optional("partial_normalizers"),
                            .out = c.get_optional("out"),
                            .grad = c.get_optional("grad"),
                            .temperature_terms = c.get_optional("temperature_terms"),
                            .kept_terms = c.get_optional("kept_terms")};
});

}  // namespace hk
