// A row's sums stay in registers while its entries are gathered. The gathers miss the cache, so
// the rows of later entries are prefetched, across row boundaries.
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "indices/kernel.h"
#include "spmm/math.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int max_vectors = 10;
// The prefetch distance is the lower of these limits on entries and on their cache lines.
constexpr int64_t max_prefetch_entries = 32, max_prefetch_lines = 80;
constexpr int64_t prefetch_rows = 8;
constexpr int rows_per_batch = 4;
constexpr Backend backend = Backend::HK_BACKEND;

// `plain` takes no 16-bit values, and `pairs` is its faster form for whole vectors of bfloat16.
// With `heads`, each vector of columns lies inside one head, and with `mixed_heads` it need not.
enum class Mode { plain, pairs, half_values, masked, gated, heads, mixed_heads };

// The heads that one vector of columns overlaps, and the head of each lane, relative to the first.
template <class T>
struct VectorHeads {
  int64_t first;
  int count;
  LaneIndices<T> by_lane;

  VectorHeads() = default;
  VectorHeads(int64_t column, int64_t width, int64_t head_width) : first(column / head_width) {
    for (int lane = 0; lane < lanes<T>; ++lane)
      by_lane[lane] = minimum(column + lane, width - 1) / head_width - first;
    count = by_lane[lanes<T> - 1] + 1;
  }
};

template <class S, class T = Real<S>>
HK_INLINE T sum_terms(const Spmm<S>& a, int64_t row) {
  Vector<T> total{};
  for_each_vector<lanes<T>>(a.offsets[row + 1] - a.offsets[row], [&](int64_t offset, auto count) {
    total += load(a.addend_terms + a.offsets[row] + offset, count);
  });
  return sum(total);
}

// A range of a table's columns, as whole vectors: the last one overlaps its neighbour, which is
// cheaper than a masked load. Count is an int only for a range narrower than one vector.
template <class S, int Vectors, class Count>
struct Panel {
  using T = Real<S>;
  using Sums = Vector<T>[Vectors];
  static constexpr int line = 64 / sizeof(S), line_count = ceil_div(Vectors * lanes<T>, line);
  static constexpr int64_t prefetch_entries = max_prefetch_lines < max_prefetch_entries * line_count
                                                  ? max_prefetch_lines / line_count
                                                  : max_prefetch_entries;
  int64_t first, last, end;
  Count count;
  const VectorHeads<T>* heads = nullptr;  // of each vector

  template <class Body>
  HK_INLINE void for_each(Body body) const {
    HK_UNROLL
    for (int j = 0; j < Vectors; ++j) body(j, j + 1 < Vectors ? first + j * lanes<T> : last);
  }

  // The even cache lines go first, and then the odd ones backwards. Ascending addresses would
  // trigger the hardware's stream prefetcher, which spends bandwidth on the lines after the row.
  HK_INLINE void prefetch(const S* row) const {
    HK_UNROLL
    for (int i = 0; i < line_count; ++i) {
      const int index = 2 * i < line_count ? 2 * i : 2 * (line_count - i) - 1;
      // Integer arithmetic, because a table of width 0 has a null address.
      const int64_t column = index + 1 < line_count ? first + index * line : end - 1;
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(row) + column * sizeof(S)));
    }
  }

  // Sums `size` ranges of entries, one after another, and returns whether their columns were in
  // range. The loop is bound by its instruction count: it steps in bytes, and has a function of its
  // own so that nothing else competes for registers.
  template <Mode GatherMode>
  __attribute__((noinline, flatten)) bool gather(const Spmm<S>& a, const Range* ranges, int size,
                                                 Sums* out) const {
    const Panel local_panel{0, last - first, end - first, count};
    const auto get_row = [x = (const char*)(a.x.data + first), step = a.x.stride * sizeof(S)](
                             uint32_t row) { return (const S*)(x + row * step); };
    const int32_t* columns = a.columns;
    const uint32_t limit = a.x_rows;
    const T slope = a.slope;
    const T* values = a.values;
    for (const Range* range = ranges; range < ranges + size; ++range, ++out) {
      const int64_t prefetch_distance = minimum(prefetch_entries, a.nonzeros - range->end);
      const int32_t* prefetch_columns = columns + prefetch_distance;
      Sums sums = {}, gate;
      if constexpr (GatherMode == Mode::gated) {
        for_each(
            [&](int j, int64_t offset) { gate[j] = load(a.gate[range->row] + offset, count); });
      }
      for (int64_t e = range->begin, stop = range->end; e < stop; ++e) {
        const uint32_t source = columns[e];
        if (source >= limit) [[unlikely]]
          return false;
        uint32_t prefetch_row = prefetch_columns[e];
        if constexpr (GatherMode == Mode::masked)
          prefetch_row *= a.column_mask[minimum(prefetch_row, limit - 1)];
        local_panel.prefetch(get_row(prefetch_row));
        if (GatherMode == Mode::masked && !a.column_mask[source]) continue;
        if constexpr (GatherMode == Mode::heads || GatherMode == Mode::mixed_heads) {
          const int32_t* order = a.value_order;
          if (order) __builtin_prefetch(values + order[e + prefetch_distance] * a.heads);
          const T* entry_values = values + (order ? order[e] : e) * a.heads;
          local_panel.for_each([&](int j, int64_t offset) {
            const Vector<T> weights =
                GatherMode == Mode::heads
                    ? broadcast(entry_values[heads[j].first])
                    : permute_lanes(load(entry_values + heads[j].first, heads[j].count),
                                    heads[j].by_lane);
            sums[j] += weights * load_widened(get_row(source) + offset, local_panel.count);
          });
        } else if constexpr (GatherMode == Mode::pairs) {
          local_panel.for_each([&](int j, int64_t offset) {
            if (j % 2) return;
            Floats even, odd;
            if (j + 1 < Vectors) {
              load_pairs(get_row(source) + offset, even, odd);
              sums[j] += values[e] * even, sums[j + 1] += values[e] * odd;
            } else {
              sums[j] += values[e] * load_widened(get_row(source) + offset, count);
            }
          });
        } else {
          const T weight = GatherMode == Mode::plain ? values[e] : get_entry_value(a, e);
          local_panel.for_each([&](int j, int64_t offset) {
            const Vector<T> v = load_widened(get_row(source) + offset, local_panel.count);
            sums[j] +=
                weight * (GatherMode == Mode::gated ? leaky_relu_slope(v + gate[j], slope) : v);
          });
        }
      }
      if constexpr (GatherMode == Mode::pairs) {
        constexpr std::make_integer_sequence<int, lanes<T>> lane;
        HK_UNROLL
        for (int j = 0; j + 1 < Vectors; j += 2) {
          const Floats even = sums[j], odd = sums[j + 1];
          sums[j] = interleave<0>(even, odd, lane);
          sums[j + 1] = interleave<lanes<T> / 2>(even, odd, lane);
        }
      }
      for_each([&](int j, int64_t) { (*out)[j] = sums[j]; });
    }
    return true;
  }

  HK_INLINE void finish(const Spmm<S>& a, int64_t row, T scale, const Sums& sums,
                        bool streamed) const {
    if (a.product)
      for_each([&](int j, int64_t offset) { store(a.product[row] + offset, sums[j], count); });
    if (a.dot_operand) {
      const int overlap = first + (Vectors - 1) * lanes<T> - last;
      Vector<T> dot{};
      for_each([&](int j, int64_t offset) {
        const Vector<T> terms = sums[j] * load(a.dot_operand[row] + offset, count);
        dot += j + 1 < Vectors ? terms : lane_indices<T>() < overlap ? Vector<T>{} : terms;
      });
      a.dots[row] = (first ? a.dots[row] : 0) + sum(dot);
    }
    Sums out;
    for_each([&](int j, int64_t) { out[j] = scale * sums[j]; });
    if (a.addend && is_row_selected(a, row)) {
      const T addend_scale = a.addend_scale ? *a.addend_scale[row] : sum_terms(a, row);
      for_each([&](int j, int64_t offset) {
        out[j] += addend_scale * load(a.addend[row] + offset, count);
      });
    }
    if (streamed)
      return for_each([&](int j, int64_t offset) { stream(a.out[row] + offset, out[j]); });
    for_each([&](int j, int64_t offset) { store(a.out[row] + offset, out[j], count); });
  }
};

// A large output would evict the rows of x from the cache.
template <class S>
bool should_stream_output(const Spmm<S>& a) {
  const bool whole_lines =
      (uintptr_t(a.out.data) | a.out.stride * sizeof(S) | a.width * sizeof(S)) % 64 == 0;
  return vector_bytes > 16 && !is_half<S> && whole_lines && a.out.data != a.addend.data &&
         a.rows * a.width * sizeof(S) >= 8 << 20;
}

// These two return whether the offsets and columns that they read were valid.
template <class S, class Columns, class Gather>
bool sum_segments(const Spmm<S>& a, const Columns panel, Gather gather, int64_t begin,
                  int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    const Range range = get_segment(
        a, index, [](int64_t count, auto has_passed) { return find_first(count, has_passed); });
    typename Columns::Sums sums;
    if (range.row < 0) continue;
    if (!(panel.*gather)(a, &range, 1, &sums)) return false;
    panel.for_each([&](int j, int64_t offset) {
      store(a.segment_sums[index] + offset, sums[j], panel.count);
    });
  }
  return true;
}

template <class S, class Columns, class Gather>
__attribute__((flatten)) bool sum_rows(const Spmm<S> a, const Columns panel, Gather gather,
                                       int64_t begin, int64_t end) {
  const Real<S> scale = *a.scale;
  const bool streamed = should_stream_output(a);
  for (int64_t first = begin; first < end; first += rows_per_batch) {
    const int size = minimum<int64_t>(rows_per_batch, end - first);
    Range heads[rows_per_batch];
    unsigned split_mask = 0;
    for (int i = 0; i < size; ++i) {
      const int64_t row = first + i;
      if (!has_valid_offsets(a, row)) return false;
      const RowParts parts(a, row);
      heads[i] = parts.head;
      split_mask |= parts.is_split() << i;
      if (a.gate) panel.prefetch(a.gate[row + prefetch_rows]);
      if (a.addend) panel.prefetch(a.addend[row + prefetch_rows]);
      if (a.dot_operand) panel.prefetch(a.dot_operand[row + prefetch_rows]);
      if (!streamed) panel.prefetch(a.out[row + prefetch_rows]);
    }
    typename Columns::Sums sums[rows_per_batch], tail;
    if (!(panel.*gather)(a, heads, size, sums)) return false;
    for (; split_mask; split_mask &= split_mask - 1) {
      const int i = __builtin_ctz(split_mask);
      const RowParts parts(a, first + i);
      if (!(panel.*gather)(a, &parts.tail, 1, &tail)) return false;
      for (int64_t index = parts.first; index < parts.last; ++index) {
        panel.for_each([&](int j, int64_t offset) {
          tail[j] += load(a.segment_sums[index] + offset, panel.count);
        });
      }
      panel.for_each([&](int j, int64_t) { sums[i][j] += tail[j]; });
    }
    for (int i = 0; i < size; ++i) panel.finish(a, first + i, scale, sums[i], streamed);
  }
  if (streamed) finish_streaming();
  return true;
}

template <class S, class Columns>
void multiply(const Spmm<S>& a, const Context& context, Columns panel) {
  auto gather = &Columns::template gather<Mode::plain>;
  if constexpr (std::is_same_v<S, BFloat16>) {
    if ((panel.end - panel.first) % lanes<float> == 0)
      gather = &Columns::template gather<Mode::pairs>;
  }
  if constexpr (is_half<S>) {
    if (!a.values) gather = &Columns::template gather<Mode::half_values>;
  }
  if (a.column_mask) gather = &Columns::template gather<Mode::masked>;
  if (a.gate) gather = &Columns::template gather<Mode::gated>;
  VectorHeads<Real<S>> heads[max_vectors];
  if (a.heads > 0 && a.width > 0) {
    panel.heads = heads;
    gather = &Columns::template gather<Mode::heads>;
    panel.for_each([&](int j, int64_t offset) {
      heads[j] = {offset, a.width, a.width / a.heads};
      if (heads[j].count > 1) gather = &Columns::template gather<Mode::mixed_heads>;
    });
  }
  bool is_valid = true;
  const auto report = [&](bool is_range_valid) {
    if (!is_range_valid) __atomic_store_n(&is_valid, false, __ATOMIC_RELAXED);
  };
  parallel_for(context, a.nonzeros / a.segment_size, 4, [&](int64_t begin, int64_t end) {
    report(sum_segments(a, panel, gather, begin, end));
  });
  const int64_t grain =
      get_grain_size((4 + a.nonzeros / a.rows) * maximum<int64_t>(panel.end - panel.first, 16));
  parallel_for(context, a.rows, grain,
               [&](int64_t begin, int64_t end) { report(sum_rows(a, panel, gather, begin, end)); });
  if (is_valid) return;
  // One of these throws with the exact error.
  run<backend>(CheckIndices<int64_t>{"offsets", a.offsets, a.rows + 1, a.nonzeros + 1, true},
               context);
  run<backend>(CheckIndices<int32_t>{"columns", a.columns, a.nonzeros, a.x_rows, false}, context);
}

}  // namespace

template <class S>
void execute(const Spmm<S>& a, const Context& context) {
  constexpr int step = lanes<Real<S>>;
  if (!spans_all_entries(a))
    throw_invalid_offset_range(a.offsets[0], a.offsets[a.rows], a.nonzeros);
  if (a.value_order) {
    run<backend>(CheckIndices<int32_t>{"order", a.value_order, a.nonzeros, a.nonzeros, false},
                 context);
  }
  if (a.rows == 0) return;
  if (a.width < step) return multiply(a, context, Panel<S, 1, int>{0, 0, a.width, int(a.width)});
  const int64_t vectors = ceil_div(a.width, step), panels = ceil_div(vectors, max_vectors);
  for (int64_t panel = 0; panel < panels; ++panel) {
    const int64_t first = vectors * panel / panels * step;
    const int64_t end = minimum(vectors * (panel + 1) / panels * step, a.width);
    dispatch_constant<max_vectors>(ceil_div(end - first, step), [&](auto count) {
      multiply(a, context, Panel<S, count, FullVector>{first, end - step, end, {}});
    });
  }
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(Spmm)
