// Both passes are register-tiled products in which the node table is read from memory once.
#include "cpu/panel_product.h"
#include "cpu/parallel.h"
#include "cpu/partial_store.h"
#include "hyperedge/math.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int64_t run_length = 64;      // rows summed in registers
constexpr int64_t runs_per_flush = 16;  // runs summed in Real<S>, before they go to float64

template <class V, class Count>
HK_INLINE void add_as_doubles(double* to, V v, Count count) {
  Scalar<V> spilled[lanes<Scalar<V>>];
  store(spilled, v);
  const auto add = [&](int64_t offset, auto part) {
    store(to + offset, load(to + offset, part) + load_doubles(spilled + offset), part);
  };
  HK_UNROLL
  for (int offset = 0; offset < lanes<Scalar<V>>; offset += lanes<double>) {
    if constexpr (std::is_same_v<Count, FullVector>) {
      add(offset, count);
    } else if (offset < count) {
      add(offset, minimum(count - offset, lanes<double>));
    }
  }
}

// One run of an operand's rows at a time, shifted.
template <class T>
struct Run {
  int64_t width, stride;
  T *shift, *rows;
  double* sums;

  // A tile may read a vector past a row's end. An odd count of vectors also spreads a column over
  // the cache's sets.
  static int64_t get_stride(int64_t width) { return (ceil_div(width, lanes<T>) | 1) * lanes<T>; }
  static int64_t get_size(int64_t width) { return (run_length + 2) * get_stride(width); }

  Run(int64_t width, T* memory, double* sums)
      : width(width), stride(get_stride(width)), shift(memory), rows(memory + stride), sums(sums) {
    std::memset(memory, 0, get_size(width) * sizeof(T));
  }

  template <class S>
  void start(Matrix<const S> x, int64_t begin, int64_t end) const {
    for (int64_t j = 0; j < width; ++j) shift[j] = compute_shift(x, j, begin, end), sums[j] = 0;
  }

  template <int Vectors, class S>
  __attribute__((noinline)) void copy_columns(Matrix<const S> x, int64_t column,
                                              int64_t count) const {
    const Matrix<T> to{rows + column, stride};
    const int tail_size = minimum<int64_t>(width - column - (Vectors - 1) * lanes<T>, lanes<T>);
    Vector<T> shifts[Vectors], totals[Vectors] = {};
    HK_UNROLL
    for (int j = 0; j < Vectors; ++j) shifts[j] = load(shift + column + j * lanes<T>);
    for (int64_t i = 0; i < count; ++i) {
      HK_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const S* from = x[i] + column + j * lanes<T>;
        const Vector<T> shifted =
            (j + 1 < Vectors ? load(from) : load(from, tail_size)) - shifts[j];
        store(to[i] + j * lanes<T>, shifted);
        totals[j] += shifted;
      }
    }
    HK_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      add_as_doubles(sums + column + j * lanes<T>, totals[j],
                     j + 1 < Vectors ? lanes<T> : tail_size);
    }
  }

  bool is_shifted() const {
    for (int64_t j = 0; j < width; ++j) {
      if (shift[j] != 0) return true;
    }
    return false;
  }

  // `count` shifted rows of `x`. Unless it `must_copy`, they may be those of `x` itself.
  template <class S>
  Matrix<const T> read(Matrix<const S> x, int64_t count, bool must_copy) const {
    if constexpr (std::is_same_v<S, T>) {
      // Rows that are a multiple of 512 bytes apart would share too few of the cache's sets.
      if (!must_copy && x.stride * sizeof(T) % 512 != 0) return x;
    }
    for (int64_t column = 0; column < width; column += 4 * lanes<T>) {
      dispatch_constant<4>(ceil_div(width - column, lanes<T>),
                           [&](auto vectors) { copy_columns<vectors>(x, column, count); });
    }
    return {rows, stride};
  }

  Shifted column(int64_t j) const { return {shift[j], sums[j]}; }
};

// product.out += leftᵀ right. If `symmetric`, the tiles below the diagonal are skipped.
template <class T>
void add_products(PanelProduct<T, true>& product, Matrix<const T> left, int64_t height,
                  Matrix<const T> right, int64_t width, bool symmetric, Matrix<T> out) {
  const auto add_block = [&](int64_t row, int64_t row_end, int64_t column, int64_t column_end) {
    product.left = left.from(0, row);
    product.panel = right.from(0, column);
    product.out = out.from(row, column);
    product.run(row_end - row, ceil_div(column_end - column, lanes<T>));
  };
  for (int64_t column = 0; column < width; column += tile_vectors * lanes<T>) {
    const int64_t end = minimum(column + tile_vectors * lanes<T>, width);
    add_block(0, symmetric ? minimum(column + lanes<T>, end) : height, column, end);
    for (int64_t row = column + lanes<T>; symmetric && row < end; row += lanes<T>) {
      add_block(row, minimum(row + lanes<T>, end), row, end);
    }
  }
}

// `partials` has a row of whole vectors for each column of the left operand. It is zero on entry
// and on return.
template <class S, class T>
void sum_slab(const KeyValue<S>& a, int64_t slab, const Run<T>& left, const Run<T>& right,
              Matrix<T> partials) {
  const int64_t begin = a.slab_begin(slab), end = a.slab_begin(slab + 1);
  const auto out = [&](int64_t head) {
    return Matrix<double>{a.slab_sums + slab * a.size() + head * a.head_size(), a.right_width};
  };
  const auto flush_partials = [&] {
    for (int64_t head = 0; head < a.heads; ++head) {
      for (int64_t i = 0; i < a.left_width; ++i) {
        T* from = partials[head * a.left_width + i];
        double* to = out(head)[i];
        HK_SIMD
        for (int64_t j = a.symmetric ? i - i % lanes<T> : 0; j < a.right_width; ++j)
          to[j] += from[j];
      }
    }
    std::memset(partials.data, 0, left.width * partials.stride * sizeof(T));
  };
  left.start(a.left, begin, end);
  if (!a.symmetric) right.start(a.right, begin, end);
  std::memset(out(0).data, 0, a.size() * sizeof(double));
  const int64_t work = run_length * left.width * (partials.stride / lanes<T>) / (1 + a.symmetric);
  // Only the copy of an operand sums its columns, and pads its rows to whole vectors.
  const bool needs_sums = left.is_shifted() || right.is_shifted();
  const bool has_tail = a.right_width % lanes<T> != 0;
  PanelProduct<T, true> product{.accumulates = true};
  for (int64_t first = begin, run = 1; first < end; first += run_length, ++run) {
    const int64_t count = minimum(run_length, end - first), next = first + count;
    const auto left_rows =
        left.read(a.left.from(first, 0), count, needs_sums || (a.symmetric && has_tail));
    const auto right_rows =
        a.symmetric ? left_rows
                    : right.read(a.right.from(first, 0), count, needs_sums || a.biased || has_tail);
    product.depth = count;
    product.streams[0] = PrefetchStream::cover(a.left[next], run_length * a.left.stride, work);
    if (!a.symmetric) {
      product.streams[1] = PrefetchStream::cover(a.right[next], run_length * a.right.stride, work);
    }
    for (int64_t head = 0; head < a.heads; ++head) {
      add_products<T>(product, left_rows.from(0, head * a.left_width), a.left_width,
                      right_rows.from(0, head * a.right_width), a.right_width, a.symmetric,
                      partials.from(head * a.left_width, 0));
    }
    if (run % runs_per_flush == 0 || next == end) flush_partials();
  }
  for (int64_t head = 0; head < a.heads; ++head) {
    for (int64_t i = 0; i < a.left_width + a.biased; ++i) {
      const Shifted left_column =
          i < a.left_width ? left.column(head * a.left_width + i) : ones_column();
      const T* shifts = right.shift + head * a.right_width;
      const double* sums = right.sums + head * a.right_width;
      double* row = out(head)[i];
      HK_SIMD
      for (int64_t j = 0; j < a.right_width; ++j) {
        row[j] = unshift(row[j], left_column, {shifts[j], sums[j]}, end - begin);
      }
    }
  }
}

constexpr int64_t block_rows = 48;  // a multiple of every tile's height

// The weights as [matrix][panel][term][row][column], with the bias after a panel's last term.
template <class T>
struct PackedWeights {
  Panels<T> panels;
  int64_t term_size, panel_size;
  Buffer<T> buffer;

  template <class S>
  PackedWeights(const Project<S>& a, const Context& context)
      : panels{a.width},
        term_size(a.depth * panels.span),
        panel_size(a.count_terms() * term_size + a.biased * panels.span),
        buffer(a.batch * a.heads * panels.count * panel_size) {
    const int64_t count = a.batch * a.heads * panels.count;
    parallel_for(context, count, get_grain_size(panel_size / 4), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t matrix = index / panels.count, panel = index % panels.count;
        T* to = get_panel(matrix, panel);
        for (int term = 0; term < a.count_terms(); ++term, to += term_size) {
          panels.pack(to, a.weights[term], matrix, 0, a.depth, panel);
        }
        if (a.biased) panels.pack(to, a.weights[0], matrix, a.depth, 1, panel);
      }
    });
  }

  T* get_panel(int64_t matrix, int64_t panel) const {
    return buffer.data() + (matrix * panels.count + panel) * panel_size;
  }
};

// The vector multiply-adds of one term of a block.
template <class S>
int64_t count_block_work(const Project<S>& a) {
  return block_rows * a.heads * a.depth * ceil_div(a.width, lanes<Real<S>>);
}

// `count` rows of `table` in the compute type: its own, or a copy in `workspace`.
template <class S, class T>
Matrix<const T> widen_rows(Matrix<const S> table, int64_t count, int64_t width, T* workspace) {
  if constexpr (is_half<S>) {
    const Matrix<T> rows{workspace, round_up(width, lanes<T>)};
    for (int64_t i = 0; i < count; ++i) {
      for_each_vector<lanes<T>>(width, [&](int64_t offset, auto size) {
        store(rows[i] + offset, load(table[i] + offset, size));
      });
    }
    return {rows.data, rows.stride};
  } else {
    return table;
  }
}

// Adds the bias to `count` rows of a panel's `sums`, applies the activation and stores them.
template <class S, class T>
void finish_panel(const Project<S>& a, Matrix<const T> sums, const T* bias, int64_t first,
                  int64_t count, int64_t column, int column_count) {
  const Matrix<S> out = a.out.from(first, column);
  const Matrix<const S> gate = a.gate ? a.gate.from(first, column) : a.gate;
  const T slope = a.slope;
  for_each_vector<lanes<T>>(column_count, [&](int64_t offset, auto size) {
    const Vector<T> addend = a.biased ? load(bias + offset) : Vector<T>{};
    const auto compute_row = [&](int64_t i) {
      if (gate) __builtin_prefetch(gate[i + count] + offset);
      const Vector<T> values = load(sums[i] + offset) + addend;
      return values * leaky_relu_slope(gate ? load(gate[i] + offset, size) : values, slope);
    };
    // Narrow rows that are adjacent take whole vectors, whose excess the next row overwrites.
    const bool is_adjacent = out.stride == column_count && column_count < lanes<T>;
    const int64_t overwritten_count = is_adjacent ? count - (lanes<T> - 1) / column_count : 0;
    int64_t i = 0;
    for (; i < overwritten_count; ++i) store(out[i], compute_row(i));
    for (; i < count; ++i) store_partial(out[i] + offset, compute_row(i), size);
  });
}

template <class S, class T>
void project_block(const Project<S>& a, const PackedWeights<T>& weights, int64_t batch_index,
                   int64_t first, int64_t count, T* workspace) {
  const Panels<T>& panels = weights.panels;
  const auto cover_next_block = [&](auto table) {
    return PrefetchStream::cover(table[first + count], block_rows * table.stride,
                                 count_block_work(a));
  };
  PanelProduct<T> products[2] = {{.depth = a.depth}, {.depth = a.depth, .accumulates = true}};
  Matrix<const T> tables[2];
  for (int term = 0; term < a.count_terms(); ++term) {
    tables[term] = widen_rows(
        a.tables[term].from(first, 0), count, a.heads * a.depth,
        workspace + is_half<S> * term * block_rows * round_up(a.heads * a.depth, lanes<T>));
    products[term].streams[0] = cover_next_block(a.tables[term]);
  }
  products[0].streams[1] = cover_next_block(a.out);
  const bool is_direct = !is_half<S> && !panels.is_narrow() && !a.biased && !a.gate && a.slope == 1;
  alignas(64) T sums[block_rows * tile_vectors * lanes<T>];
  for (int64_t head = 0; head < a.heads; ++head) {
    for (int64_t panel = 0; panel < panels.count; ++panel) {
      const int64_t column = head * a.width + panels.get_column(panel);
      const int vector_count = panels.get_vector_count(panel);
      const T* packed = weights.get_panel(batch_index * a.heads + head, panel);
      Matrix<T> out{sums, panels.span};
      if constexpr (!is_half<S>) out = is_direct ? a.out.from(first, column) : out;
      for (int term = 0; term < a.count_terms(); ++term, packed += weights.term_size) {
        products[term].left = tables[term].from(0, head * a.depth);
        products[term].panel = {packed, panels.span};
        products[term].out = out;
        products[term].run(count, vector_count);
      }
      if (is_direct) continue;
      finish_panel<S, T>(a, {sums, panels.span}, packed, first, count, column,
                         minimum<int64_t>(vector_count * lanes<T>, a.width));
    }
  }
}

}  // namespace

template <class S>
void execute(const KeyValue<S>& a, const Context& context) {
  using T = Real<S>;
  if (a.batch * a.size() == 0) return;
  const int64_t left_width = a.heads * a.left_width, right_width = a.heads * a.right_width;
  const int64_t left_size = Run<T>::get_size(left_width);
  const PerThread<T> runs(context, left_size + Run<T>::get_size(right_width));
  const PerThread<double> sums(context, left_width + right_width);
  const int64_t partials_stride = round_up(a.right_width, lanes<T>);
  const PerThread<T> partials(context, left_width * partials_stride);
  const int64_t grain = get_grain_size(a.rows / a.slabs * (a.size() / 16 + 4));
  parallel_for(context, a.batch * a.slabs, grain, [&](int64_t begin, int64_t end) {
    const Run<T> left(left_width, runs.get_local(), sums.get_local());
    const Run<T> right = a.symmetric ? left
                                     : Run<T>(right_width, runs.get_local() + left_size,
                                              sums.get_local() + left_width);
    std::memset(partials.get_local(), 0, left_width * partials_stride * sizeof(T));
    for (int64_t slab = begin; slab < end; ++slab) {
      sum_slab(a, slab, left, right, Matrix<T>{partials.get_local(), partials_stride});
    }
  });
  for (int64_t batch_index = 0; a.slab_sums != a.out && batch_index < a.batch; ++batch_index) {
    const Matrix<const double> slab_sums{a.slab_sums + batch_index * a.slabs * a.size(), a.size()};
    double* out = a.out + batch_index * a.size();
    parallel_for(context, a.size(), get_grain_size(a.slabs), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) out[i] = slab_sums[0][i];
      for (int64_t slab = 1; slab < a.slabs; ++slab) {
        for (int64_t i = begin; i < end; ++i) out[i] += slab_sums[slab][i];
      }
    });
  }
  for (int64_t i = 0; a.symmetric && i < a.left_width; ++i) {
    for (int64_t j = 0; j < i; ++j) a.out[i * a.left_width + j] = a.out[j * a.left_width + i];
  }
}

template <class S>
void execute(const Project<S>& a, const Context& context) {
  using T = Real<S>;
  const PackedWeights<T> weights(a, context);
  const int64_t widened_size = a.count_terms() * block_rows * round_up(a.heads * a.depth, lanes<T>);
  const PerThread<T> widened(context, is_half<S> * widened_size);
  const int64_t blocks = ceil_div(a.rows, block_rows);
  const int64_t grain = get_grain_size(a.count_terms() * count_block_work(a) / 4);
  parallel_for(context, a.batch * blocks, grain, [&, a](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t batch_index = block / blocks, row = block % blocks * block_rows;
      project_block(a, weights, batch_index, batch_index * a.rows + row,
                    minimum(block_rows, a.rows - row), widened.get_local());
    }
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(KeyValue)
HK_EXPORT_STORED(Project)
