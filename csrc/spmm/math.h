// How rows are split into segments.
#pragma once

#include "common/half.h"
#include "spmm/kernel.h"

namespace hk::HK_BACKEND {

// Some entries of one row.
struct Range {
  int64_t row, begin, end;
};

// The rows of another kernel's arguments, for the functions below.
template <class Args>
HK_INLINE Spmm<float> view_rows(const Args& a, int64_t segment_size = 0) {
  return {
      .offsets = a.offsets, .rows = a.rows, .nonzeros = a.nonzeros, .segment_size = segment_size};
}

template <class S>
HK_INLINE bool has_valid_offsets(const Spmm<S>& a, int64_t row) {
  return uint64_t(a.offsets[row]) <= uint64_t(a.offsets[row + 1]) &&
         uint64_t(a.offsets[row + 1]) <= uint64_t(a.nonzeros);
}

template <class S>
HK_INLINE bool spans_all_entries(const Spmm<S>& a) {
  return a.offsets[0] == 0 && a.offsets[a.rows] == a.nonzeros;
}

template <class S>
HK_INLINE bool is_row_selected(const Spmm<S>& a, int64_t row) {
  return !a.row_mask || a.row_mask[row];
}

// A row is its head, the segments [first, last), and its tail. A short row has only a head.
struct RowParts {
  Range head, tail;
  int64_t first = 0, last = 0;

  template <class S>
  HK_INLINE RowParts(const Spmm<S>& a, int64_t row) {
    const int64_t begin = a.offsets[row];
    const int64_t end = begin + (a.offsets[row + 1] - begin) * is_row_selected(a, row);
    head = {row, begin, end}, tail = {row, end, end};
    if (end - begin < a.segment_size) return;
    first = ceil_div(begin, a.segment_size), last = end / a.segment_size;
    head.end = first * a.segment_size, tail.begin = last * a.segment_size;
  }

  HK_INLINE bool is_split() const { return head.end < tail.end; }
};

// Its row is -1 unless one unmasked row contains the whole segment. `search` works like find_first.
template <class S, class Search>
HK_INLINE Range get_segment(const Spmm<S>& a, int64_t index, Search search) {
  const int64_t begin = index * a.segment_size, end = begin + a.segment_size;
  const int64_t next = search(a.rows, [&](int64_t row) { return a.offsets[row] > begin; });
  const bool is_inside_row = next > 0 && a.offsets[next] >= end && is_row_selected(a, next - 1);
  return {is_inside_row ? next - 1 : -1, begin, end};
}

template <class S>
HK_INLINE Real<S> get_entry_value(const Spmm<S>& a, int64_t entry) {
  return is_half<S> && !a.values ? widen(a.half_values[entry]) : a.values[entry];
}

}  // namespace hk::HK_BACKEND
