// A task copies one panel of a right operand and multiplies a block of the left one's rows by it.
#include "cpu/panel_product.h"
#include "cpu/parallel.h"
#include "cpu/partial_store.h"
#include "product/math.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int64_t block_rows = 96;  // a multiple of every tile's height

template <bool IsTransposed, class T>
void multiply_panels(const Product<T>& a, const Context& context) {
  const Panels<T> panels{a.width};
  const int64_t blocks = ceil_div(a.rows, block_rows);
  const PerThread<T> copies(context, a.depth * panels.span);
  const int64_t grain = get_grain_size(minimum(block_rows, a.rows) * a.depth * panels.span / 16);
  parallel_for(context, a.batch * panels.count * blocks, grain, [&, a](int64_t begin, int64_t end) {
    alignas(64) T sums[block_rows * tile_vectors * lanes<T>];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / blocks / panels.count, panel = task / blocks % panels.count;
      const int64_t first = task % blocks * block_rows, count = minimum(block_rows, a.rows - first);
      if (task == begin || first == 0) {
        panels.pack(copies.get_local(), a.right, batch, 0, a.depth, panel);
      }
      const int vector_count = panels.get_vector_count(panel);
      const int64_t column = panel * panels.span;
      const int64_t size = minimum(panels.span, a.width - column);
      const Matrix<T> out{a.out + (batch * a.rows + first) * a.width + column, a.width};
      const bool is_direct = size % lanes<T> == 0;
      PanelProduct<T, IsTransposed>{
          .left = {a.left.data + batch * a.left.batch_step + first * a.left.row_step,
                   IsTransposed ? a.left.column_step : a.left.row_step},
          .panel = {copies.get_local(), panels.span},
          .out = is_direct ? out : Matrix<T>{sums, panels.span},
          .depth = a.depth}
          .run(count, vector_count);
      // The columns that overlap the previous panel are left to its task.
      const T* own_sums = sums + (column - panels.get_column(panel));
      for (int64_t i = 0; !is_direct && i < count; ++i) {
        for_each_vector<lanes<T>>(size, [&](int64_t offset, auto lane_count) {
          const Vector<T> values = load(own_sums + i * panels.span + offset, lane_count);
          store_partial(out[i] + offset, values, lane_count);
        });
      }
    }
  });
}

}  // namespace

template <class T>
void execute(const Product<T>& a, const Context& context) {
  const bool is_transposed = a.left.column_step != 1 && a.depth > 1;
  is_transposed ? multiply_panels<true>(a, context) : multiply_panels<false>(a, context);
}

template <class T>
void execute(const TransposedCopy<T>& a, const Context& context) {
  constexpr int64_t block_size = 256;
  const int64_t grain = round_up(get_grain_size(a.rows / 4), block_size);
  parallel_for(context, a.columns, grain, [a](int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; column += block_size) {
      transpose(a.out.from(column, 0), a.source.from(0, column), a.rows,
                minimum(block_size, end - column));
    }
  });
}

namespace {

// An operand of `size` elements as T, converted into `scratch` if it is stored otherwise.
template <class T>
Strided<T> read_operand(const MatrixProgram& a, Operand operand, int64_t batch, int64_t size,
                        T* scratch) {
  Strided<T> matrix{scratch, 0, operand.row_step, operand.column_step};
  if (!operand) return matrix;
  visit_operand(a, operand, batch, [&]<class S>(S* data) {
    if constexpr (std::is_same_v<S, T>) {
      matrix.data = data;
    } else {
      HK_SIMD
      for (int64_t index = 0; index < size; ++index) scratch[index] = widen(data[index]);
    }
  });
  return matrix;
}

// Replaces the `products` of a step with its results.
template <class T>
void add_terms(const MatrixProgram& a, const ProgramStep& step, int64_t batch, T* products,
               T* scratch) {
  const int64_t width = step.width, size = step.rows * width;
  if (step.addend || step.residual) {
    const auto read_term = [&](Operand term, int index) {
      return term ? read_operand(a, term, batch, size, scratch + index * size).data : nullptr;
    };
    const T *addend = read_term(step.addend, 0), *gate = read_term(step.gate, 1);
    const T *residual = read_term(step.residual, 2), slope = a.slope;
    for_each_vector<lanes<T>>(size, [&](int64_t index, auto count) {
      const auto load_term = [&](const T* term, T value_if_absent) {
        return term ? load(term + index, count) : broadcast(value_if_absent);
      };
      store(products + index,
            combine_terms(load_term(step.left ? products : nullptr, 0), load_term(addend, 0),
                          load_term(gate, 1), load_term(residual, 0), slope),
            count);
    });
  }
  for (int64_t i = 0; step.adds_identity && i < step.rows; ++i) products[i * width + i] += 1;
  for (int64_t i = 0; step.head_size && i < step.rows; ++i) {
    const int64_t begin = i - i % step.head_size, end = begin + step.head_size;
    std::memset(products + i * width, 0, begin * sizeof(T));
    std::memset(products + i * width + end, 0, (width - end) * sizeof(T));
  }
}

template <class T>
void run_step(const MatrixProgram& a, const ProgramStep& step, const Context& context) {
  const int64_t rows = step.rows, depth = step.depth, width = step.width, size = rows * width;
  const Buffer<T> buffer(size + maximum((rows + width) * depth, 3 * size));
  T* scratch = buffer.data() + size;
  for (int64_t batch = 0; batch < a.batch; ++batch) {
    T* results = buffer.data();
    visit_operand(a, step.out, batch, [&]<class S>(S* out) {
      if constexpr (std::is_same_v<S, T>) results = out;
    });
    if (step.left) {
      const auto left = read_operand(a, step.left, batch, rows * depth, scratch);
      const auto right = read_operand(a, step.right, batch, depth * width, scratch + rows * depth);
      execute(Product<T>{left, right, 1, rows, depth, width, results}, context);
    }
    add_terms(a, step, batch, results, scratch);
    if (results != buffer.data()) continue;
    visit_operand(a, step.out, batch, [&]<class S>(S* out) {
      HK_SIMD
      for (int64_t index = 0; index < size; ++index) out[index] = narrow<S>(results[index]);
    });
  }
}

}  // namespace

void execute(const MatrixProgram& a, const Context& context) {
  for (const ProgramStep* step = a.steps; step < a.steps + a.step_count; ++step) {
    (step->is_double ? run_step<double> : run_step<float>)(a, *step, context);
  }
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_FLOATS(Product)
HK_EXPORT_FLOATS(TransposedCopy)
HK_EXPORT(MatrixProgram)
