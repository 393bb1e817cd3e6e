// Rows go in blocks, through three loops: products, the scalar formula, and weighted sums. The
// first and last are vectorised along each row, or across a batch of rows if those are narrow, and
// the formula always across a batch. The loops are separate functions, so that the formula is
// compiled once for all stored types, and the other two once for all programs of the same shape.
#include "cpu/parallel.h"
#include "cpu/vector_math.h"
#include "lorentz/math.h"

#define HK_LOOP __attribute__((flatten, noinline))

namespace hk::HK_BACKEND {
namespace {

constexpr int batch = lanes<double>;
constexpr int max_block_batches = 8;
// The bytes of one table in a block, so that the last loop finds the rows in the L1 cache.
constexpr int block_bytes = 4096;
constexpr int prefetch_bytes = 2048;

// What the first and the last loop use of a program.
template <int Space, unsigned Products, unsigned Times>
struct ReadShape {
  static constexpr int space = Space;
  static constexpr unsigned products = Products, times = Times;
};

template <int Space, unsigned Terms, int Outputs>
struct WriteShape {
  static constexpr int space = Space, outputs = Outputs;
  static constexpr unsigned terms = Terms;
};

struct Block {
  int64_t first;
  int batch_count;
  int distinct_rows;  // in a batch: all, or 1 if the strides are 0
  Row<Doubles> rows[max_block_batches];
  Result<Doubles> results[max_block_batches];
};

HK_INLINE bool is_narrow(int64_t space_width) { return space_width < maximum(batch, 4); }

// One coordinate of each row of a batch.
template <class S>
HK_INLINE Doubles load_column(Matrix<const S> x, int64_t first, int64_t column) {
  Vector<Real<S>, batch * sizeof(Real<S>)> values;
  HK_UNROLL
  for (int lane = 0; lane < batch; ++lane) values[lane] = widen(x[first + lane][column]);
  return load_doubles(reinterpret_cast<const Real<S>*>(&values));
}

template <class S>
HK_INLINE void store_column(Matrix<S> x, int64_t first, int64_t column, Doubles values) {
  if (!x) return;
  S stored[batch];
  store_doubles(stored, values);
  HK_UNROLL
  for (int lane = 0; lane < batch; ++lane) x[first + lane][column] = stored[lane];
}

template <class S>
HK_INLINE void prefetch_ahead(const S* address) {
  __builtin_prefetch(reinterpret_cast<const char*>(address) + prefetch_bytes);
}

// Calls body(column) on the vectors that start in [begin, end), and prefetch(column) about once a
// cache line. Only float32 is unrolled, which shortens the build.
template <class S, class Prefetch, class Body>
HK_INLINE void for_each_column(int64_t begin, int64_t end, Prefetch prefetch, Body body) {
  constexpr bool is_unrolled = sizeof(S) == 4;
  for (; is_unrolled && begin + 3 * batch < end; begin += 4 * batch) {
    prefetch(begin);
    HK_UNROLL
    for (int i = 0; i < 4; ++i) body(begin + i * batch);
  }
  if (is_unrolled) prefetch(begin);
#pragma GCC unroll 1
  for (; begin < end; begin += batch) {
    if (!is_unrolled) prefetch(begin);
    body(begin);
  }
}

// Only the products that are used are zeroed: GCC would clear the whole array in memory.
template <unsigned Products>
struct Sums {
  Doubles dot[basis_size][basis_size];
  HK_INLINE Sums() {
    for_products<Products>([&](int i, int j) { dot[i][j] = Doubles{}; });
  }
};

// The products of a batch of rows that have at least one vector of space coordinates. The last
// vector ends with the row, and its lanes that overlap the one before are zeroed.
template <class Shape, class S>
HK_INLINE void reduce_wide_rows(const LorentzRows<S>& a, int64_t first, Row<Doubles>& rows) {
  // Enough independent sums to hide the latency of an addition, within the registers.
  constexpr int group = std::popcount(Shape::products) > 3 ? 1 : 2;
  constexpr unsigned vectors = get_stored_vectors(get_used_vectors(Shape::products));
  const int64_t last = a.width - batch;
  const auto is_new = lane_indices<double>() >= ((Shape::space - a.width) & (batch - 1));
  Doubles unsummed[basis_size][basis_size][batch];
#pragma GCC unroll 1
  for (int lane = 0; lane < batch; lane += group) {
    Sums<Shape::products> sums[group];
    const auto add_vector = [&](int64_t column, auto mask) {
      HK_UNROLL
      for (int j = 0; j < group; ++j) {
        accumulate<Shape>(sums[j].dot, [&](int i) {
          return mask(load_doubles(a.in[i][first + lane + j] + column));
        });
      }
    };
    for_each_column<S>(
        Shape::space, last,
        [&](int64_t column) {
          HK_UNROLL
          for (int j = 0; j < group; ++j)
            for_each_in<vectors>(
                [&](int i) { prefetch_ahead(a.in[i][first + lane + j] + column); });
        },
        [&](int64_t column) { add_vector(column, [](Doubles v) { return v; }); });
    add_vector(last, [&](Doubles v) { return is_new ? v : Doubles{}; });
    HK_UNROLL
    for (int j = 0; j < group; ++j) {
      for_products<Shape::products>(
          [&](int p, int q) { unsummed[p][q][lane + j] = sums[j].dot[p][q]; });
    }
  }
  for_products<Shape::products>(
      [&](int i, int j) { rows.dot[i][j] = sum_each<batch>(unsummed[i][j]); });
}

template <class S>
__attribute__((noinline)) void refine_areas(const LorentzRows<S>& a, int64_t first, int space,
                                            unsigned lane_mask, Row<Doubles>& rows) {
  for (; lane_mask; lane_mask &= lane_mask - 1) {
    const int lane = __builtin_ctz(lane_mask);
    rows.fine_area[lane] =
        compute_fine_area(a.in[X][first + lane] + space, a.in[Y][first + lane] + space,
                          a.width - space, rows.dot[X][X][lane], rows.dot[X][Y][lane]);
  }
}

template <class Shape, class S>
HK_LOOP void read_block(const LorentzRows<S>& __restrict a, Block& __restrict block) {
  for (int index = 0; index < block.batch_count; ++index) {
    const int64_t first = block.first + index * batch;
    Row<Doubles>& rows = block.rows[index];
    for_each_in<Shape::times>([&](int i) { rows.time[i] = load_column(a.in[i], first, 0); });
    if (a.scalar_in) rows.scalar = load_column(a.scalar_in, first, 0);
    if (is_narrow(a.width - Shape::space)) {
      Sums<Shape::products> sums;
#pragma GCC unroll 1
      for (int64_t column = Shape::space; column < a.width; ++column)
        accumulate<Shape>(sums.dot, [&](int i) { return load_column(a.in[i], first, column); });
      for_products<Shape::products>([&](int i, int j) { rows.dot[i][j] = sums.dot[i][j]; });
    } else if constexpr (Shape::products != 0) {
      reduce_wide_rows<Shape>(a, first, rows);
    }
    if constexpr (measures_pair<Shape>) {
      rows.fine_area = broadcast(-1.0);
      if (const unsigned lane_mask = to_bitmask(needs_fine_area(rows)))
        refine_areas(a, first, Shape::space, lane_mask, rows);
    }
  }
}

template <class Program>
HK_LOOP void evaluate_block(const LorentzSettings<double>& __restrict settings,
                            Block& __restrict block) {
  for (int index = 0; index < block.batch_count; ++index) {
    const Result<Doubles> result = Program::evaluate(block.rows[index], settings);
    Result<Doubles>& stored = block.results[index];
    stored.scalar = result.scalar;
    HK_UNROLL
    for (int o = 0; o < Program::outputs; ++o) {
      stored.out[o].time = result.out[o].time;
      for_each_in<Program::terms>(
          [&](int i) { stored.out[o].weight[i] = result.out[o].weight[i]; });
    }
  }
}

// The last vector overlaps the one before, since masked stores are slow. It is computed first,
// because an output may overwrite an input.
template <class Shape, class S>
HK_INLINE void write_wide_row(const LorentzRows<S>& a, int64_t row, const Result<Doubles>& results,
                              int lane) {
  Result<Doubles> weights;
  HK_UNROLL
  for (int o = 0; o < Shape::outputs; ++o) {
    for_each_in<Shape::terms>(
        [&](int i) { weights.out[o].weight[i] = broadcast(results.out[o].weight[i][lane]); });
  }
  const auto combine_vector = [&](int64_t column, auto store_sum) {
    combine<Shape>(weights, [&](int i) { return load_doubles(a.in[i][row] + column); }, store_sum);
  };
  const int64_t last = a.width - batch;
  Doubles last_sums[max_outputs];
  combine_vector(last, [&](int o, Doubles sum) { last_sums[o] = sum; });
  for_each_column<S>(
      Shape::space, last,
      [&](int64_t column) {
        HK_UNROLL
        for (int o = 0; o < Shape::outputs; ++o) prefetch_ahead(a.out[o][row] + column);
      },
      [&](int64_t column) {
        combine_vector(column, [&](int o, Doubles sum) {
          if (a.out[o]) store_doubles(a.out[o][row] + column, sum);
        });
      });
  HK_UNROLL
  for (int o = 0; o < Shape::outputs; ++o) {
    if (a.out[o]) store_doubles(a.out[o][row] + last, last_sums[o]);
  }
}

template <class Shape, class S>
HK_LOOP void write_block(const LorentzRows<S>& __restrict a, const Block& __restrict block) {
  for (int index = 0; index < block.batch_count; ++index) {
    const int64_t first = block.first + index * batch;
    const Result<Doubles>& results = block.results[index];
    store_column(a.scalar_out, first, 0, results.scalar);
    if constexpr (Shape::outputs > 0) {
      if (is_narrow(a.width - Shape::space)) {
#pragma GCC unroll 1
        for (int64_t column = Shape::space; column < a.width; ++column) {
          combine<Shape>(
              results, [&](int i) { return load_column(a.in[i], first, column); },
              [&](int o, Doubles sum) { store_column(a.out[o], first, column, sum); });
        }
      } else {
#pragma GCC unroll 1
        for (int lane = 0; lane < block.distinct_rows; ++lane)
          write_wide_row<Shape>(a, first + lane, results, lane);
      }
      HK_UNROLL
      for (int o = 0; o < Shape::outputs * Shape::space; ++o)
        store_column(a.out[o], first, 0, results.out[o].time);
    }
  }
}

template <class S>
struct Loops {
  void (*read)(const LorentzRows<S>&, Block&);
  void (*evaluate)(const LorentzSettings<double>&, Block&);
  void (*write)(const LorentzRows<S>&, const Block&);
  LorentzSettings<double> settings;

  void run_block(const LorentzRows<S>& a, Block& block) const {
    read(a, block), evaluate(settings, block), write(a, block);
  }
};

// The arguments in which every row is `row`.
template <class S>
LorentzRows<S> repeat_row(LorentzRows<S> a, int64_t row) {
  const auto repeat = [row](auto& matrix) { matrix = {matrix[row], 0}; };
  for (auto& matrix : a.in) repeat(matrix);
  for (auto& matrix : a.out) repeat(matrix);
  repeat(a.scalar_in), repeat(a.scalar_out);
  return a;
}

template <class S>
void run_rows(const LorentzRows<S>& a, const Loops<S>& loops, int64_t begin, int64_t end) {
  const int64_t block_batches =
      minimum<int64_t>(ceil_div(block_bytes, batch * a.width * sizeof(S)), max_block_batches);
  Block block;
  for (Row<Doubles>& rows : block.rows) rows.k = broadcast(*a.settings.k);
  block.distinct_rows = batch;
  for (block.first = begin; block.first + batch <= end; block.first += block.batch_count * batch) {
    block.batch_count = minimum(block_batches, (end - block.first) / batch);
    loops.run_block(a, block);
  }
  // Each remaining row fills a batch, so that the loops need no partial one.
  int64_t row = block.first;
  block.first = 0, block.batch_count = block.distinct_rows = 1;
  for (; row < end; ++row) loops.run_block(repeat_row(a, row), block);
}

}  // namespace

template <class S>
void execute(const LorentzRows<S>& a, const Context& context) {
  Loops<S> loops{};
  dispatch_program<S>(a.op, a.backward, [&]<class P>(P) {
    loops = {read_block<ReadShape<P::space, P::products, P::times>, S>, evaluate_block<P>,
             write_block<WriteShape<P::space, P::terms, P::outputs>, S>};
  });
  const auto& s = a.settings;
  loops.settings = {{nullptr, *s.k}, {nullptr, *s.rate}, {nullptr, *s.step},
                    s.weight_decay,  s.momentum,         s.dampening,
                    s.beta2,         s.epsilon,          s.nesterov};
  parallel_for(context, a.rows, round_up(get_grain_size(a.width + 8), batch),
               [&](int64_t begin, int64_t end) { run_rows(a, loops, begin, end); });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(LorentzRows)
