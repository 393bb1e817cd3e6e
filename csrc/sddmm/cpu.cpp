// Entries go in blocks. Each product is first summed to one vector, and the block's vectors are
// then reduced together, so the reduction and the loss use every lane however short the rows are.
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "cpu/vector_math.h"
#include "indices/kernel.h"
#include "sddmm/math.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int sddmm_block_size = 256;  // products
constexpr int loss_block_size = 32;    // entries, whose items must stay in the L1 cache
constexpr int64_t prefetch_entries = 32, prefetch_rows = 4;
constexpr int max_vectors = 8;
constexpr Backend backend = Backend::HK_BACKEND;

void check_pattern(const Pattern& a, const Context& context) {
  if (a.offsets[0] != 0 || a.offsets[a.rows] != a.nonzeros)
    throw_invalid_offset_range(a.offsets[0], a.offsets[a.rows], a.nonzeros);
  run<backend>(CheckIndices<int64_t>{"offsets", a.offsets, a.rows + 1, a.nonzeros + 1, true},
               context);
  run<backend>(CheckIndices<int32_t>{"columns", a.columns, a.nonzeros, a.column_count, false},
               context);
}

// Calls body(first column, vector count, lane count) on ranges of columns that fit the registers.
template <class T, class Body>
HK_INLINE void for_each_panel(int64_t width, Body body) {
  const int64_t vectors = width / lanes<T>;
  for (int64_t first = 0; first < vectors; first += max_vectors) {
    dispatch_constant<max_vectors>(
        vectors - first, [&](auto count) { body(first * lanes<T>, count, FullVector{}); });
  }
  if (const int remainder = width % lanes<T>; remainder > 0 || width == 0)
    body(width - remainder, std::integral_constant<int, 1>{}, remainder);
}

// `prefetch` in descending order, which does not trigger the hardware's stream prefetcher.
template <class S>
HK_INLINE void prefetch_backward(const S* from, int64_t count) {
  constexpr int64_t line = 64 / sizeof(S);
  for (int64_t offset = round_up(count, line) - line; offset >= 0; offset -= line)
    __builtin_prefetch(from + offset);
}

// Consecutive entries. No earlier row than `row` holds any of them.
struct Block {
  int64_t row, begin, end;

  // Calls body(row, first, last) on each row's positions in the block, and returns the last row.
  template <class Body>
  HK_INLINE int64_t for_each_row(const int64_t* offsets, Body body) const {
    for (int64_t current = row, first = 0;; ++current) {
      const int64_t last = minimum(offsets[current + 1], end) - begin;
      if (last > first) body(current, first, last);
      if ((first = last) == end - begin) return current;
    }
  }
};

enum class Mode { plain, heads, loss };

// Writes a vector for each product, whose lanes add up to it, and for the loss each entry's row.
// Returns the block's last row. The loss prefetches the first half of each row as it accumulates.
template <Mode BlockMode, class S, class T = Real<S>>
__attribute__((noinline, flatten)) int64_t multiply_block(const Sddmm<S>& a, const Block block,
                                                          T* partial_sums, int64_t* rows) {
  constexpr bool has_heads = BlockMode == Mode::heads;
  const int64_t heads = has_heads ? a.heads : 1, width = a.width, last_head = (heads - 1) * width;
  const int32_t* columns = a.pattern.columns + block.begin;
  const int32_t* prefetch_columns =
      columns + minimum(prefetch_entries, a.pattern.nonzeros - block.end);
  int64_t last_row = 0;
  for_each_panel<T>(width, [&](int64_t column, auto vector_count, auto size) {
    constexpr int vectors = decltype(vector_count)::value;
    constexpr int prefetched = BlockMode == Mode::loss ? vectors / 2 * lanes<T> : 0;
    const Matrix<const S> right = a.right.from(0, column);
    last_row = block.for_each_row(a.pattern.offsets, [&](int64_t row, int64_t first, int64_t last) {
      const S* left = a.left[row] + column;
      prefetch(left + prefetch_rows * a.left.stride, vectors * lanes<T>);
      Vector<T> x[vectors];
      const auto load_left = [&](int64_t offset) {
        HK_UNROLL
        for (int j = 0; j < vectors; ++j) x[j] = load(left + offset + j * lanes<T>, size);
      };
      if (!has_heads) load_left(0);
      T* out = partial_sums + first * heads * lanes<T>;
      for (int64_t i = first; i < last; ++i) {
        const S *y = right[columns[i]], *prefetch_row = right[prefetch_columns[i]];
        if (BlockMode == Mode::loss) rows[i] = row;
        for (int64_t head = 0, offset = 0; head < heads; ++head, offset += width, out += lanes<T>) {
          prefetch_backward(prefetch_row + last_head - offset + prefetched,
                            vectors * lanes<T> - prefetched);
          if (has_heads) load_left(offset);
          Vector<T> sums = x[0] * load(y + offset, size);
          HK_UNROLL
          for (int j = 1; j < vectors; ++j) sums += x[j] * load(y + offset + j * lanes<T>, size);
          store(out, column > 0 ? sums + load(out) : sums);
        }
      }
    });
  });
  return last_row;
}

// The sums of `lanes` consecutive groups of terms. A sum does not depend on its group's position.
template <int Terms, class T>
HK_INLINE Vector<T> reduce_terms(const T* partial_sums) {
  const auto* vectors = reinterpret_cast<const Vector<T>*>(partial_sums);
  return Terms < lanes<T> ? sum_each<Terms>(vectors) : sum_each_by_blocks<T>(vectors);
}

// `multiply_block` for `Heads` heads of `Vectors` whole vectors, which together fit the registers.
template <int Heads, int Vectors, class S, class T = Real<S>>
__attribute__((noinline, flatten)) int64_t multiply_heads(const Sddmm<S>& a, const Block block,
                                                          T* partial_sums, int64_t*) {
  const int32_t* columns = a.pattern.columns + block.begin;
  const int32_t* prefetch_columns =
      columns + minimum(prefetch_entries, a.pattern.nonzeros - block.end);
  const Matrix<const S> right = a.right;
  return block.for_each_row(a.pattern.offsets, [&](int64_t row, int64_t first, int64_t last) {
    prefetch(a.left[row + prefetch_rows], Heads * Vectors * lanes<T>);
    Vector<T> x[Heads * Vectors];
    HK_UNROLL
    for (int j = 0; j < Heads * Vectors; ++j) x[j] = load(a.left[row] + j * lanes<T>);
    for (int64_t i = first; i < last; ++i) {
      const S* y = right[columns[i]];
      prefetch_backward(right[prefetch_columns[i]], Heads * Vectors * lanes<T>);
      HK_UNROLL
      for (int head = 0; head < Heads; ++head) {
        Vector<T> sums{};
        HK_UNROLL
        for (int j = head * Vectors; j < (head + 1) * Vectors; ++j)
          sums += x[j] * load_widened(y + j * lanes<T>, FullVector{});
        store(partial_sums + (i * Heads + head) * lanes<T>, sums);
      }
    }
  });
}

// For heads of which several fit a vector: writes the elementwise products of
// each entry consecutively, and returns the block's last row.
template <class S, class T = Real<S>>
__attribute__((noinline, flatten)) int64_t multiply_elements(const Sddmm<S>& args,
                                                             const Block block, T* products,
                                                             int64_t*) {
  const Sddmm<S> a = args;
  const int64_t width = a.heads * a.width;
  const int32_t* columns = a.pattern.columns + block.begin;
  const int32_t* prefetch_columns =
      columns + minimum(prefetch_entries, a.pattern.nonzeros - block.end);
  return block.for_each_row(a.pattern.offsets, [&](int64_t row, int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const S *x = a.left[row], *y = a.right[columns[i]];
      prefetch_backward(a.right[prefetch_columns[i]], width);
      for_each_vector<lanes<T>>(width, [&](int64_t offset, auto size) {
        store(products + i * width + offset, load(x + offset, size) * load(y + offset, size));
      });
    }
  });
}

template <class S>
auto choose_block_function(const Sddmm<S>& a) {
  auto function = a.heads == 1 ? multiply_block<Mode::plain, S> : multiply_block<Mode::heads, S>;
  dispatch_constant<max_vectors>(a.heads, [&](auto heads) {
    dispatch_constant<max_vectors / heads>(a.width / lanes<Real<S>>, [&](auto vectors) {
      if constexpr (heads > 1) {
        if (a.heads == heads && a.width == vectors * lanes<Real<S>>)
          function = multiply_heads<heads, vectors, S>;
      }
    });
  });
  return function;
}

// Each result is the sum of `Terms` consecutive numbers: a head's elements, or a vector's lanes.
template <int Terms, class S, class T = Real<S>>
__attribute__((flatten)) void multiply_entries(const Sddmm<S> a, int64_t begin, int64_t end,
                                               int64_t block_size, T* partial_sums) {
  const auto multiply = Terms < lanes<T> ? multiply_elements<S> : choose_block_function(a);
  int64_t row =
      find_first(a.pattern.rows, [&](int64_t i) { return a.pattern.offsets[i + 1] > begin; });
  for (int64_t first = begin; first < end; first += block_size) {
    const int64_t last = minimum(first + block_size, end), count = (last - first) * a.heads;
    row = multiply(a, {row, first, last}, partial_sums, nullptr);
    for (int64_t i = count; i % lanes<T>; ++i) store(partial_sums + i * Terms, Vector<T>{});
    for_each_vector<lanes<T>>(count, [&](int64_t i, auto size) {
      store(a.out + first * a.heads + i, reduce_terms<Terms>(partial_sums + i * Terms), size);
    });
  }
}

// The edge loss of one block at a time. Lanes past a block's end hold stale, valid inputs.
template <class S>
struct LossWorkspace {
  using T = Real<S>;
  using Array = T[loss_block_size];
  Vector<T> partial_sums[loss_block_size];
  int64_t rows[loss_block_size];
  Array offsets;
  RadialTerms<Array> user_terms, item_terms;
  EdgeFunction<Array> results;
  Array grad_offsets;

  static HK_INLINE void set_terms(RadialTerms<Array>& terms, int i, const RadialTerms<T>& value) {
    terms.coshm1[i] = value.coshm1, terms.sinhc[i] = value.sinhc;
    terms.sinhc_derivative[i] = value.sinhc_derivative;
  }

  static HK_INLINE RadialTerms<Vector<T>> load_terms(const RadialTerms<Array>& terms, int i) {
    return {load(terms.coshm1 + i), load(terms.sinhc + i), load(terms.sinhc_derivative + i)};
  }

  HK_INLINE void store_results(int i, const EdgeFunction<Vector<T>>& f) {
    store(results.value + i, f.value), store(results.cross + i, f.cross);
    store(results.user_own + i, f.user_own), store(results.item_own + i, f.item_own);
  }

  // Fills `results` and the weights from the products.
  HK_INLINE void evaluate(const EdgeLoss<S>& a, const EdgeFormula<T>& formula, Block block) {
    const int count = block.end - block.begin;
    const bool is_dot = a.score == Score::dot;
    for (int i = 0; i < count; ++i) offsets[i] = a.user_offsets[rows[i]];
    for (int i = 0; i < count && !is_dot; ++i) {
      set_terms(user_terms, i, a.user_terms[rows[i]]);
      set_terms(item_terms, i, a.item_terms[a.pattern.columns[block.begin + i]]);
    }
    // The formulas are long dependency chains. In two loops, more of their iterations overlap.
    for (int i = 0; i < count; i += lanes<T>) {
      const Vector<T> offset = load(offsets + i), dot = sum_each<lanes<T>>(partial_sums + i);
      store_results(i, is_dot
                           ? formula.compute_dot_logit(offset, dot)
                           : formula.compute_lorentz_logit(offset, dot, load_terms(user_terms, i),
                                                           load_terms(item_terms, i)));
    }
    for (int i = 0; i < count; i += lanes<T>) {
      EdgeFunction<Vector<T>> f{load(results.value + i), load(results.cross + i),
                                load(results.user_own + i), load(results.item_own + i)};
      const Vector<T> factor =
          a.factors ? load(a.factors + block.begin + i, minimum<int>(lanes<T>, count - i))
                    : Vector<T>{} + 1;
      store(grad_offsets + i, apply_softplus(f, factor));
      store_results(i, f);
    }
    T* weights = a.weights[block.begin];
    if (is_dot) return void(std::memcpy(weights, results.cross, count * sizeof(T)));
    for (int i = 0; i < count; ++i)
      weights[2 * i] = results.cross[i], weights[2 * i + 1] = results.item_own[i];
  }

  // Adds the block's entries to their rows' outputs.
  __attribute__((noinline, flatten)) void accumulate(const EdgeLoss<S>& a,
                                                     const Block block) const {
    const int32_t* columns = a.pattern.columns + block.begin;
    const int32_t* prefetch_columns =
        columns + minimum(prefetch_entries, a.pattern.nonzeros - block.end);
    for_each_panel<T>(a.width, [&](int64_t column, auto vector_count, auto size) {
      constexpr int vectors = decltype(vector_count)::value;
      const Matrix<const S> items = a.items.from(0, column);
      block.for_each_row(a.pattern.offsets, [&](int64_t row, int64_t first, int64_t last) {
        prefetch(a.grad_users[row + prefetch_rows] + column, vectors * lanes<T>);
        Vector<T> sums[vectors] = {};
        T loss = 0, grad_offset = 0, own = 0;
        for (int64_t i = first; i < last; ++i) {
          const S* item = items[columns[i]];
          prefetch(items[prefetch_columns[i]], vectors / 2 * lanes<T>);
          HK_UNROLL
          for (int j = 0; j < vectors; ++j)
            sums[j] += results.cross[i] * load(item + j * lanes<T>, size);
          loss += results.value[i], grad_offset += grad_offsets[i];
          own += results.user_own[i];
        }
        const bool is_row_start = block.begin + first == a.pattern.offsets[row];
        const bool has_own_term = a.score != Score::dot;
        const S* user = a.users[row] + column;
        T* out = a.grad_users[row] + column;
        HK_UNROLL
        for (int j = 0; j < vectors; ++j) {
          if (has_own_term) sums[j] += own * load(user + j * lanes<T>, size);
          if (!is_row_start) sums[j] += load(out + j * lanes<T>, size);
          store(out + j * lanes<T>, sums[j], size);
        }
        if (column == 0) a.losses[row] += loss, a.grad_offsets[row] += grad_offset;
      });
    });
  }
};

template <class S>
__attribute__((flatten)) void compute_row_losses(const EdgeLoss<S> a, int64_t begin, int64_t end) {
  using T = Real<S>;
  const int64_t* offsets = a.pattern.offsets;
  for (int64_t row = begin; row < end; ++row) {
    a.losses[row] = a.grad_offsets[row] = 0;
    if (offsets[row] == offsets[row + 1]) std::memset(a.grad_users[row], 0, a.width * sizeof(T));
  }
  const Sddmm<S> products{a.pattern, a.users, a.items, 1, a.width, nullptr};
  const EdgeFormula<T> formula(a);
  LossWorkspace<S> workspace{};
  // Blocks end at fixed multiples of the entry index, so that a row's partial sums do not depend on
  // the thread count.
  for (int64_t row = begin, first = offsets[begin]; first < offsets[end];) {
    const Block block{row, first, minimum(round_up(first + 1, loss_block_size), offsets[end])};
    row = multiply_block<Mode::loss>(products, block, reinterpret_cast<T*>(workspace.partial_sums),
                                     workspace.rows);
    workspace.evaluate(a, formula, block);
    workspace.accumulate(a, block);
    first = block.end;
  }
}

template <class T>
void gather_values(const GatherValues<T> a, int64_t begin, int64_t end) {
  constexpr int64_t span = 128;  // these entries' values stay in the cache for all heads
  const T scale = *a.scale;
  for (int64_t first = begin; first < end; first += span) {
    const int64_t last = minimum(first + span, end);
    for (int64_t head = 0; head < a.heads; ++head) {
      const T* values = a.values + head;
      T* out = a.out[head];
      if (head > 0 || last + span > a.nonzeros) {
        for (int64_t e = first; e < last; ++e) out[e] = scale * values[a.order[e] * a.heads];
      } else {
        for (int64_t e = first; e < last; ++e) {
          __builtin_prefetch(values + a.order[e + span] * a.heads);
          out[e] = scale * values[a.order[e] * a.heads];
        }
      }
    }
  }
}

}  // namespace

template <class S>
void execute(const Sddmm<S>& a, const Context& context) {
  check_pattern(a.pattern, context);
  using T = Real<S>;
  const int64_t block_size = ceil_div(sddmm_block_size, maximum<int64_t>(a.heads, 1));
  const PerThread<T> partial_sums(context, round_up(block_size * a.heads, lanes<T>) * lanes<T>);
  auto multiply = multiply_entries<lanes<T>, S>;
  dispatch_constant<4>(__builtin_ffsll(a.width), [&](auto bit) {
    constexpr int terms = 1 << (bit - 1);
    if constexpr (terms < lanes<T>) {
      if (a.width == terms) multiply = multiply_entries<terms, S>;
    }
  });
  parallel_for(context, a.pattern.nonzeros, 4 * block_size, [&](int64_t begin, int64_t end) {
    multiply(a, begin, end, block_size, partial_sums.get_local());
  });
}

template <class T>
void execute(const GatherValues<T>& a, const Context& context) {
  run<backend>(CheckIndices<int32_t>{"order", a.order, a.nonzeros, a.nonzeros, false}, context);
  parallel_for(context, a.nonzeros, get_grain_size(a.heads),
               [&](int64_t begin, int64_t end) { gather_values(a, begin, end); });
}

template <class T>
void execute(const ComputeRadialTerms<T>& a, const Context& context) {
  parallel_for(context, a.rows, 2048, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += lanes<T>) {
      const int count = minimum<int64_t>(lanes<T>, end - first);
      const auto terms = compute_radial_terms(load(a.norms + first, count), a.k);
      for (int i = 0; i < count; ++i)
        a.out[first + i] = {terms.coshm1[i], terms.sinhc[i], terms.sinhc_derivative[i]};
    }
  });
}

template <class S>
void execute(const EdgeLoss<S>& a, const Context& context) {
  check_pattern(a.pattern, context);
  const int64_t mean_length = a.pattern.nonzeros / maximum<int64_t>(a.pattern.rows, 1);
  parallel_for(context, a.pattern.rows, get_grain_size((4 + mean_length) * (16 + a.width)),
               [&](int64_t begin, int64_t end) { compute_row_losses(a, begin, end); });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(Sddmm)
HK_EXPORT_FLOATS(GatherValues)
HK_EXPORT_FLOATS(ComputeRadialTerms)
HK_EXPORT_STORED(EdgeLoss)
