// Edges are batched, one per SIMD lane, so that one sum_each reduces all their partial sums.
#include "cpu/parallel.h"
#include "cpu/partial_store.h"
#include "cpu/vector_math.h"
#include "solidity/kernel.h"
#include "solidity/math.h"

namespace hk::HK_BACKEND {

namespace {

constexpr int max_scalar_width = 3;        // above it, masked vectors are faster than scalars
constexpr int64_t prefetch_distance = 32;  // in edges

// Calls body(width), with a compile-time constant for a narrow table.
template <class Body>
HK_INLINE void dispatch_width(int64_t width, Body body) {
  if (width == 0 || width > max_scalar_width) return body(width);
  dispatch_constant<max_scalar_width>(width, body);
}

// σ'(x), by a lookup. A scalar select would compile to a branch, which is unpredictable here.
template <class T>
struct SlopeTable {
  T slopes[2];
  explicit SlopeTable(double slope) : slopes{T(slope), 1} {}
  T operator()(T x) const { return slopes[x > 0]; }
};

template <class S>
void compute_narrow_logits(const SolidityLogits<S> a, auto width, int64_t begin, int64_t end) {
  const SlopeTable<Real<S>> get_slope(a.slope);
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t prefetch_edge = minimum(edge + prefetch_distance, end - 1);
    __builtin_prefetch(a.users[a.user_idx[prefetch_edge]]);
    __builtin_prefetch(a.items[a.item_idx[prefetch_edge]]);
    const S *user = a.users[a.user_idx[edge]], *item = a.items[a.item_idx[edge]];
    Real<S> sum = 0;
    for (int j = 0; j < width; ++j) {
      const Real<S> x = widen(user[j]) + widen(item[j]);
      sum += a.direction[j] * x * get_slope(x);
    }
    a.out[edge] = sum;
  }
}

// sums[row] = Σ grad · σ' over the edges of each row in [begin, end) of one table, in their order.
template <class S>
void scatter_derivatives(const SolidityScatter<S> a, auto width, int side, int64_t begin,
                         int64_t end) {
  const SlopeTable<Real<S>> get_slope(a.slope);
  const double slope = Real<S>(a.slope);
  const Matrix<const S> own = a.tables[side], other = a.tables[1 - side];
  const int64_t *own_idx = a.endpoints[side], *other_idx = a.endpoints[1 - side];
  const Matrix<double> sums{a.sums + side * a.row_counts[0] * width, width};
  for (int64_t index = begin * width; index < end * width; ++index) sums.data[index] = 0;
  for (int64_t edge = 0; edge < a.edges; ++edge) {
    const int64_t prefetch_edge = minimum(edge + prefetch_distance, a.edges - 1);
    if (const int64_t row = own_idx[prefetch_edge]; begin <= row && row < end) {
      prefetch(own[row], width);
      prefetch(sums[row], width);
      prefetch(other[other_idx[prefetch_edge]], width);
    }
    const int64_t row = own_idx[edge];
    if (row < begin || row >= end) continue;
    const S *own_row = own[row], *other_row = other[other_idx[edge]];
    const double grad = a.grad[edge];
    double* out = sums[row];
    if constexpr (std::is_integral_v<decltype(width)>) {
      for_each_vector<lanes<double>>(width, [&](int64_t j, auto count) {
        const Doubles x = load_doubles(own_row + j, count) + load_doubles(other_row + j, count);
        store_partial(out + j, load(out + j, count) + grad * leaky_relu_slope(x, slope), count);
      });
    } else {
      for (int j = 0; j < width; ++j)
        out[j] += grad * get_slope(widen(own_row[j]) + widen(other_row[j]));
    }
  }
}

}  // namespace

template <class S>
void execute(const SolidityScatter<S>& a, const Context& context) {
  constexpr int64_t block_rows = 4096;
  const int64_t part_count = ceil_div(context.threads, 2),
                grain = get_grain_size(a.edges * a.width);
  const int64_t user_blocks = ceil_div(a.row_counts[0], block_rows);
  const int64_t block_count = user_blocks + ceil_div(a.row_counts[1], block_rows);
  // Since σ(x) = x σ'(x), the sums times their rows add up to the direction's gradient.
  const Buffer<double> block_totals(block_count * a.width);
  dispatch_width(a.width, [&](auto width) {
    parallel_for(context, 2 * part_count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t side = task % 2, part = task / 2, row_count = a.row_counts[side];
        scatter_derivatives(a, width, side, row_count * part / part_count,
                            row_count * (part + 1) / part_count);
      }
    });
    parallel_for(context, block_count, 2, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        const int side = block >= user_blocks;
        const int64_t first = (block - side * user_blocks) * block_rows;
        const int64_t last = minimum(first + block_rows, a.row_counts[side]);
        const Matrix<const double> sums{a.sums + side * a.row_counts[0] * width, width};
        double* totals = block_totals.data() + block * width;
        for (int64_t j = 0; j < width; ++j) totals[j] = 0;
        for (int64_t row = first; row < last; ++row) {
          const S* values = a.tables[side][row];
          S* out = a.grad_tables[side] + row * width;
          HK_SIMD
          for (int64_t j = 0; j < int64_t(width); ++j) {
            totals[j] += sums[row][j] * widen(values[j]);
            out[j] = narrow<S>(sums[row][j] * a.direction[j]);
          }
        }
      }
    });
  });
  for (int64_t j = 0; j < a.width; ++j) {
    double total = 0;
    for (int64_t block = 0; block < block_count; ++block)
      total += block_totals.data()[block * a.width + j];
    a.grad_direction[j] = narrow<S>(total);
  }
}

template <class S>
void execute(const SolidityLogits<S>& a, const Context& context) {
  using T = Real<S>;
  parallel_for(context, a.edges, 512, [a](int64_t begin, int64_t end) {
    if (0 < a.width && a.width <= max_scalar_width) {
      return dispatch_constant<max_scalar_width>(
          a.width, [&](auto width) { compute_narrow_logits(a, width, begin, end); });
    }
    for_each_vector<lanes<T>>(end - begin, [&](int64_t first, auto count) {
      Vector<T> sums[lanes<T>];
      for (int lane = 0; lane < lanes<T>; ++lane) {
        const int64_t edge = minimum(begin + first + lane, end - 1),
                      prefetch_edge = minimum(edge + prefetch_distance, end - 1);
        const S *user = a.users[a.user_idx[edge]], *item = a.items[a.item_idx[edge]];
        Vector<T> sum{};
        for_each_vector<lanes<T>>(a.width, [&](int64_t offset, auto size) {
          __builtin_prefetch(a.users[a.user_idx[prefetch_edge]] + offset);
          __builtin_prefetch(a.items[a.item_idx[prefetch_edge]] + offset);
          const Vector<T> x = load(user + offset, size) + load(item + offset, size);
          sum += load(a.direction + offset, size) * x * leaky_relu_slope(x, T(a.slope));
        });
        sums[lane] = sum;
      }
      store(a.out + begin + first, sum_each<lanes<T>>(sums), count);
    });
  });
}

template <class T>
void execute(const SolidityHinge<T>& a, const Context& context) {
  parallel_for(context, a.pairs, 4096, [a](int64_t begin, int64_t end) {
    for_each_vector<lanes<T>>(end - begin, [&](int64_t offset, auto count) {
      T *predicted = a.predicted + begin + offset, *logits = a.logits + begin + offset;
      const auto hinge = compute_hinge(load(predicted, count) - load(predicted + a.pairs, count),
                                       load(logits, count) + *a.bias,
                                       load(logits + a.pairs, count) + *a.bias, T(a.scale));
      store(a.out + begin + offset, hinge.loss, count);
      store(predicted, hinge.grad_predicted, count);
      store(predicted + a.pairs, -hinge.grad_predicted, count);
      store(logits, hinge.grad_logits[0], count);
      store(logits + a.pairs, hinge.grad_logits[1], count);
    });
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(SolidityLogits)
HK_EXPORT_STORED(SolidityScatter)
HK_EXPORT_FLOATS(SolidityHinge)
