#include "hyperedge/project.cuh"
#include "hyperedge/sum_products.cuh"

namespace hk::cuda {

template <class S>
void execute(const KeyValue<S>& a, const Context& context) {
  launch_sum_products(a, context);
}

template <class S>
void execute(const Project<S>& a, const Context& context) {
  launch_project(a, context);
}

}  // namespace hk::cuda

HK_EXPORT(KeyValue<float>)
HK_EXPORT(KeyValue<hk::BFloat16>)
HK_EXPORT(KeyValue<hk::Float16>)
HK_EXPORT(Project<float>)
HK_EXPORT(Project<hk::BFloat16>)
HK_EXPORT(Project<hk::Float16>)
