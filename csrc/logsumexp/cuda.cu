// float32 runs on tensor cores, in tiles.cuh. For float64 a warp owns one row, and its lanes each
// score one row of the other table.
#include "logsumexp/tiles.cuh"

namespace hk::cuda {
namespace {

constexpr int row_group_size = 8;  // the lanes that share a row in write_row_terms

template <class T>
__global__ void write_row_terms(MatmulLogSumExp<T> a) {
  int64_t index = thread_index() / row_group_size;
  const bool is_query = index < a.batch * a.queries.count;
  if (!is_query) index -= a.batch * a.queries.count;
  const ScoredTable<T> table = is_query ? a.queries : a.keys;
  const bool is_valid = index < a.batch * table.count;
  T squared_norm = 0;
  if (is_valid) {
    const T* values = table.get_matrix(index / table.count)[index % table.count];
    HK_UNROLL_4
    for (int64_t i = threadIdx.x % row_group_size; i < a.width; i += row_group_size) {
      squared_norm += values[i] * values[i];
    }
  }
  squared_norm = group_sum(squared_norm, row_group_size);
  if (!is_valid || threadIdx.x % row_group_size) return;
  const RowTerms<double> terms = compute_row_terms<double>(squared_norm, a.k);
  get_record<RowTerms>(table.terms, index) = {T(terms.scale), T(terms.height),
                                              T(terms.log_scale_slope), T(terms.height_slope)};
}

template <bool IsLorentz>
__global__ void __launch_bounds__(warp_size, 1)
    visit_rows(const __grid_constant__ MatmulLogSumExp<double> a) {
  const Task<double> task(a, blockIdx.x, 1);
  const double logit_scale = get_logit_scale(a);
  const int row = task.own_begin;
  const double* own = task.own.rows[row];
  const RowState<double> own_state = task.own.load_state(a, row, logit_scale);
  double* gradient = a.backward ? task.get_gradient(a, row) : nullptr;
  auto& weights = shared<double[warp_size]>();
  Normalizer<double> normalizer = make_empty_normalizer<double>();
  RowSums<double> sums{};
  for (int64_t i = lane_index(); a.backward && i < a.width; i += warp_size) gradient[i] = 0;

  for (int first = task.other_begin; first < task.other.end; first += warp_size) {
    const int count = minimum(warp_size, task.other.end - first);
    if (lane_index() < count) {
      const double* other = task.other.rows[first + lane_index()];
      const RowState<double> state = task.other.load_state(a, first + lane_index(), logit_scale);
      double dot_product = 0;
      for (int64_t i = 0; i < a.width; ++i) dot_product += own[i] * other[i];
      if (a.backward) {
        weights[lane_index()] = compute_pair_gradient<IsLorentz>(a.score, dot_product, own_state,
                                                                 state, logit_scale, sums);
      } else {
        const double score = compute_score<IsLorentz>(a.score, dot_product, own_state, state);
        normalizer = merge_normalizers(normalizer, {score, 1}, logit_scale);
      }
    }
    if (!a.backward) continue;
    __syncwarp();
    for (int64_t i = lane_index(); i < a.width; i += warp_size) {
      double sum = 0;
      for (int j = 0; j < count; ++j) sum += weights[j] * task.other.rows[first + j][i];
      gradient[i] += sum;
    }
    __syncwarp();
  }

  if (!a.backward) return task.store_normalizer(a, row, normalizer, warp_size, logit_scale);
  const double radial = task.finish_sums(a, row, sums, warp_size);
  for (int64_t i = lane_index(); i < a.width; i += warp_size) gradient[i] += radial * own[i];
}

template <class T>
__global__ void finish_queries(MatmulLogSumExp<T> a) {
  if (thread_index() < a.batch * a.queries.count) {
    finish_query(a, thread_index(), get_logit_scale(a));
  }
}

// Runs the pass that `a.backward` selects.
template <class T>
void run_pass(const MatmulLogSumExp<T>& a, const Context& context) {
  if (a.score != Score::dot && !a.backward) {
    const int64_t row_count = a.batch * (a.queries.count + a.keys.count);
    launch_threads(write_row_terms<T>, context, row_count * row_group_size, a);
  }
  if constexpr (std::is_same_v<T, float>) {
    (a.width <= 32   ? launch_tiles<32>
     : a.width <= 64 ? launch_tiles<64>
                     : launch_tiles<128>)(a, context);
  } else {
    launch(a.score == Score::dot ? visit_rows<false> : visit_rows<true>, context, count_tasks(a, 1),
           warp_size, sizeof(double[warp_size]), a);
  }
  if (!a.backward) launch_threads(finish_queries<T>, context, a.batch * a.queries.count, a);
}

}  // namespace

template <class T>
void execute(MatmulLogSumExp<T> a, const Context& context) {
  const bool has_backward = a.backward;
  a.backward = false;
  if (a.forward) run_pass(a, context);
  a.backward = has_backward;
  if (a.backward) run_pass(a, context);
}

}  // namespace hk::cuda

HK_EXPORT_FLOATS(MatmulLogSumExp)
