// The rows are split into parts, each with its own counters. That is faster only when a part's
// entries of one column fill whole cache lines; otherwise the threads suffer false sharing.
#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "transpose/kernel.h"

namespace hk::HK_BACKEND {
namespace {

template <class T>
HK_INLINE int64_t row_begin(const Transpose<T>& a, int64_t row) {
  return a.offsets ? a.offsets[row] : row * (a.nonzeros / maximum<int64_t>(a.rows, 1));
}

template <class T>
void scatter_entries(const Transpose<T> a, int64_t begin, int64_t end, int64_t* next) {
  const int64_t length = a.offsets ? 0 : row_begin(a, 1);
  for (int64_t row = begin, e = row_begin(a, begin); row < end; ++row) {
    const int32_t label = a.labels ? a.labels[row] : row;
    for (const int64_t stop = a.offsets ? a.offsets[row + 1] : e + length; e < stop; ++e) {
      const int64_t offset = next[a.columns[e]]++;
      a.out_columns[offset] = label;
      if (a.values[0]) a.out_values[0][offset] = a.values[0][e];
      if (a.values[1]) a.out_values[1][offset] = a.values[1][e];
    }
  }
}

// Adds up the columns in [low, high), each in the order of its entries. Entries are selected one
// span ahead, so that their destinations can be prefetched.
template <class T>
__attribute__((flatten)) void add_columns(const TransposedProduct<T> a, int32_t low, int32_t high) {
  constexpr int64_t span = 64;
  const int64_t total = a.rows * a.count;
  const auto get_owned_mask = [&](int64_t first) {
    uint64_t mask = 0;
    for_each_vector<lanes<int32_t>>(
        minimum(total - first, span), [&](int64_t offset, auto lane_count) {
          const auto columns = load(a.columns + first + offset, lane_count);
          mask |= uint64_t(to_bitmask(mask_tail((columns >= low) & (columns < high), lane_count)))
                  << offset;
        });
    return mask;
  };
  uint64_t next = get_owned_mask(0);
  for (int64_t first = 0, row = 0, row_end = a.count; first < total; first += span) {
    uint64_t owned = next, ahead = next = get_owned_mask(first + span);
    prefetch(a.columns + first + 8 * span, span), prefetch(a.values + first + 4 * span, span);
    if (a.terms) prefetch(a.terms + first + 4 * span, span);
    for (; owned; owned &= owned - 1, ahead &= ahead - 1) {
      const int64_t e = first + __builtin_ctzll(owned), column = a.columns[e];
      while (e >= row_end) ++row, row_end += a.count;
      const T* prefetch_row = a.out[a.columns[ahead ? first + span + __builtin_ctzll(ahead) : e]];
      const T value = a.values[e], *from = a.x[row];
      T* to = a.out[column];
      for_each_vector<lanes<T>>(a.width, [&](int64_t offset, auto size) {
        __builtin_prefetch(prefetch_row + offset);
        store(to + offset, load(to + offset, size) + value * load(from + offset, size), size);
      });
      if (a.terms) a.sums[column] += a.terms[e];
    }
  }
}

}  // namespace

template <class T>
void execute(const Transpose<T>& a, const Context& context) {
  const int64_t parts =
      maximum<int64_t>(1, minimum<int64_t>(context.threads, a.nonzeros / (8 * a.size + 65536)));
  const Buffer<int64_t> counters(parts * a.size);
  const auto for_each_part = [&](auto body) {
    parallel_for(context, parts, 1, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        body(a.rows * part / parts, a.rows * (part + 1) / parts, counters.data() + part * a.size);
      }
    });
  };
  for_each_part([a](int64_t begin, int64_t end, int64_t* counts) {
    for (int64_t column = 0; column < a.size; ++column) counts[column] = 0;
    for (int64_t e = row_begin(a, begin), stop = row_begin(a, end); e < stop; ++e) {
      ++counts[a.columns[e]];
    }
  });
  int64_t total = 0;
  for (int64_t column = 0, size = a.size; column < size; ++column) {
    a.out_offsets[column] = total;
    for (int64_t offset = column; offset < parts * size; offset += size) {
      const int64_t count = counters.data()[offset];
      counters.data()[offset] = total;
      total += count;
    }
  }
  a.out_offsets[a.size] = total;
  // A sequential pass loads small outputs into the cache much faster than the scattered writes do.
  for (int64_t e = 0; parts == 1 && e < a.nonzeros; e += 64 / sizeof(T)) {
    a.out_columns[e] = 0;
    for (T* values : a.out_values) {
      if (values) values[e] = 0;
    }
  }
  for_each_part(
      [&](int64_t begin, int64_t end, int64_t* next) { scatter_entries(a, begin, end, next); });
}

// Each thread reads all the entries, and owns a range of the columns.
template <class T>
void execute(const TransposedProduct<T>& a, const Context& context) {
  const int64_t parts = context.threads;
  parallel_for(context, parts, 1, [&](int64_t first, int64_t last) {
    add_columns(a, a.size * first / parts, a.size * last / parts);
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_FLOATS(Transpose)
HK_EXPORT_FLOATS(TransposedProduct)
