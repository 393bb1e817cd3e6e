// The product of a matrix with a panel: a few whole vectors of another matrix's columns. Its tiles
// go from registers straight to memory, and prefetch the caller's next block at an even rate.
#pragma once

#include "cpu/tile.h"
#include "cpu/transpose.h"

namespace hk::HK_BACKEND {

// A tile's sums and one row of the panel fill the register file. Narrower tiles are higher.
constexpr int tile_height = 6, narrow_tile_height = 8;

// The steps of a tile's sum between two prefetches from each stream.
constexpr int prefetch_interval = 4;

// An address range that tiles prefetch. The hardware prefetcher does not follow such slow reads.
struct PrefetchStream {
  const char* address = nullptr;
  int64_t step = 0;

  // Spreads `count` elements over products of `multiply_add_count` vector operations in all.
  template <class S>
  static PrefetchStream cover(const S* data, int64_t count, int64_t multiply_add_count) {
    constexpr int tile_size = tile_height * tile_vectors;
    const int64_t step_count = multiply_add_count / (tile_size * prefetch_interval) + 1;
    return {reinterpret_cast<const char*>(data),
            minimum<int64_t>(ceil_div(count * sizeof(S), step_count), 64)};
  }

  HK_INLINE void advance() {
    __builtin_prefetch(address);
    address += step;
  }
};

// sum += a · b, in the register of `sum`. Given the choice of three FMA forms in an unrolled loop,
// GCC moves the sums between registers and spills some.
template <class V>
HK_INLINE void multiply_add(V& sum, V a, V b) {
#ifdef __FMA__
  if constexpr (sizeof(a[0]) == 4) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
#else
  sum += a * b;
#endif
}

// out = left · panel, or out += left · panel if it `accumulates`. With IsTransposed, `left` is
// stored as depth × rows. The order of each sum is the same for any tiling of the rows.
template <class T, bool IsTransposed = false>
struct PanelProduct {
  Matrix<const T> left, panel;
  Matrix<T> out;
  int64_t depth;
  bool accumulates = false;
  // An unmapped address would cost a page walk for each prefetch.
  PrefetchStream streams[2] = {{reinterpret_cast<const char*>(this)},
                               {reinterpret_cast<const char*>(this)}};

  void run(int64_t row_count, int vector_count) {
    dispatch_constant<tile_vectors>(vector_count, [&](auto vectors) {
      constexpr int height = vectors < tile_vectors ? narrow_tile_height : tile_height;
      // Two tiles of 4 rows hide the latency of the sums, which a tile of 2 cannot.
      const int64_t full_count = row_count / height - (row_count % height == 2 && row_count > 2);
      int64_t row = run_tiles<height, vectors>(0, full_count * height);
      if (row + 4 <= row_count) row = run_tiles<4, vectors>(row, row_count);
      if (row + 2 <= row_count) row = run_tiles<2, vectors>(row, row_count);
      if (row < row_count) run_tiles<1, vectors>(row, row_count);
    });
  }

 private:
  // Returns the first row that is left. If inlined, the loop would spill registers.
  template <int Height, int Vectors>
  __attribute__((noinline)) int64_t run_tiles(int64_t row, int64_t row_end) {
    for (; row + Height <= row_end; row += Height) {
      Vector<T> sums[Height][Vectors] = {};
      const int64_t left_stride = left.stride, panel_stride = panel.stride;
      const T *a = IsTransposed ? left.data + row : left[row], *b = panel.data;
      const auto add_step = [&]() __attribute__((always_inline)) {
        Vector<T> b_row[Vectors];
        HK_UNROLL
        for (int j = 0; j < Vectors; ++j) b_row[j] = load(b + j * lanes<T>);
        HK_UNROLL
        for (int i = 0; i < Height; ++i) {
          const Vector<T> element = broadcast(a[IsTransposed ? i : i * left_stride]);
          HK_UNROLL
          for (int j = 0; j < Vectors; ++j) multiply_add(sums[i][j], element, b_row[j]);
        }
        a += IsTransposed ? left_stride : 1;
        b += panel_stride;
      };
      PrefetchStream first = streams[0], second = streams[1];
      for (int64_t k = depth / prefetch_interval; k > 0; --k) {
        first.advance();
        second.advance();
        HK_UNROLL
        for (int step = 0; step < prefetch_interval; ++step) add_step();
      }
#pragma GCC unroll 1
      for (int64_t k = depth % prefetch_interval; k > 0; --k) add_step();
      streams[0].address = first.address, streams[1].address = second.address;
      const Matrix<T> to = out.from(row, 0);
      if (accumulates) {
        HK_UNROLL
        for (int index = 0; index < Height * Vectors; ++index) {
          const int i = index / Vectors, j = index % Vectors;
          sums[i][j] += load(to[i] + j * lanes<T>);
        }
      }
      HK_UNROLL
      for (int index = 0; index < Height * Vectors; ++index) {
        const int i = index / Vectors, j = index % Vectors;
        store(to[i] + j * lanes<T>, sums[i][j]);
      }
    }
    return row;
  }
};

// Splits `width` columns into panels of whole vectors. The last panel overlaps the previous one, so
// only a matrix narrower than one vector has a panel with unused lanes.
template <class T>
struct Panels {
  int64_t width;
  int64_t span = lanes<T> * minimum<int64_t>(maximum<int64_t>(width / lanes<T>, 1), tile_vectors);
  int64_t count = ceil_div(width, span);

  bool is_narrow() const { return width < lanes<T>; }
  int get_vector_count(int64_t index) const {
    return ceil_div(minimum(span, width - index * span), lanes<T>);
  }
  int64_t get_column(int64_t index) const {
    return is_narrow() ? 0 : minimum(index * span, width - get_vector_count(index) * lanes<T>);
  }

  // Copies `depth` rows of panel `index` of a matrix, from `row` on, to rows of `span` elements.
  void pack(T* to, Strided<T> matrix, int64_t batch, int64_t row, int64_t depth,
            int64_t index) const {
    if (depth == 0) return;
    const int64_t size = minimum<int64_t>(get_vector_count(index) * lanes<T>, width);
    const T* from = &matrix(batch, row, get_column(index));
    if (is_narrow()) std::memset(to, 0, depth * span * sizeof(T));
    if (matrix.row_step == 1) {
      return transpose<T>({to, span}, {from, matrix.column_step}, size, depth);
    }
    for (int64_t k = 0; k < depth; ++k, from += matrix.row_step, to += span) {
      if (matrix.column_step == 1 && !is_narrow()) {
        HK_UNROLL
        for (int j = 0; j < tile_vectors * lanes<T>; j += lanes<T>) {
          if (j < size) store(to + j, load(from + j));
        }
      } else {
        for (int64_t j = 0; j < size; ++j) to[j] = from[j * matrix.column_step];
      }
    }
  }
};

}  // namespace hk::HK_BACKEND
