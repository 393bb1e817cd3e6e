// M10 on the CPU: a dense array of counters, and a two-level bitmap of those that reach min_shared,
// which yields them in ascending order without a sort. Only a row that touches at least 1/16 of
// the users fills the bitmap by a SIMD scan of them all.
#pragma once

#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "motif/math.h"

namespace hk::HK_BACKEND {

// One thread's memory for rows of M10.
struct Accumulator {
  // A counter at or below `base` is zero, so raising `base` clears them all.
  uint32_t &base, *counters, *words, *summary;
  int32_t *users, *counts;
  int64_t summaries;

  static int64_t size(int64_t users) {
    return 3 * round_up(users, 32) + 2 * ceil_div(users, 32) + 1;
  }

  Accumulator(uint32_t* memory, int64_t n)
      : base(*memory),
        counters(memory + 1),
        words(counters + round_up(n, 32)),
        summary(words + ceil_div(n, 32)),
        users(reinterpret_cast<int32_t*>(summary + ceil_div(n, 32))),
        counts(users + n),
        summaries(ceil_div(n, 1024)) {}

  template <class Increments, class Body>
  static HK_INLINE void for_each_cobuyer(const Copurchases& a, int64_t user, Increments increments,
                                         Body body) {
    const Lists items = a.items_of, buyers = a.users_of;
    for (int64_t e = items.offsets[user], last = items.offsets[user + 1] - 1; e <= last; ++e) {
      __builtin_prefetch(buyers.offsets + items.members[minimum(e + 8, last)]);
      const int32_t* upcoming =
          buyers.members + buyers.offsets[items.members[minimum(e + 2, last)]];
      for (int line = 0; line < 4; ++line) __builtin_prefetch(upcoming + 16 * line);
      const int64_t item = items.members[e], end = buyers.offsets[item + 1];
      const uint32_t increment = increments(buyers.size(item));
      HK_UNROLL_4
      for (int64_t offset = buyers.offsets[item]; offset < end; ++offset)
        body(buyers.members[offset], increment);
    }
  }

  HK_INLINE void flag(int64_t w, uint32_t word) const {
    words[w] |= word;
    summary[w >> 5] |= uint32_t(word != 0) << (w & 31);
  }

  // Leaves the row's candidates in `users` and `counts`, and returns their number.
  int64_t collect(const Copurchases& a, int64_t user) const {
    if (base > UINT32_MAX - a.items_of.size(user)) std::memset(&base, 0, 4 * (a.users + 1));
    const uint32_t zero = base;
    base += a.items_of.size(user);
    int64_t work = 0;
    for_each_cobuyer(a, user, UnitIncrements{}, [&](int32_t other, uint32_t increment) {
      counters[other] = maximum(counters[other], zero) + increment, ++work;
    });
    return list_candidates(a, user, work, zero + a.min_shared,
                           [&](int32_t other) { return counters[other] - zero; });
  }

  // The same for the weighted product, whose counters use all 31 bits and are cleared when read.
  int64_t collect_weighted(const Copurchases& a, int64_t user) const {
    const auto increments =
        WeightedIncrements::from_total(WeightedIncrements::sum_increments(a, user, 0, 1));
    int64_t work = 0;
    for_each_cobuyer(a, user, increments, [&](int32_t other, uint32_t increment) {
      counters[other] += increment, ++work;
    });
    counters[user] = 0;
    return list_candidates(a, user, work, 1, [&](int32_t other) {
      return increments.compute_entry_bits(a, user, other, std::exchange(counters[other], 0));
    });
  }

  // A row's size in the weighted product. Every co-buyer is a candidate, so the search ends once
  // the row is full. A counter holds 1 + the last user who reached it.
  int64_t count_cobuyers(const Copurchases& a, int64_t user) const {
    const uint32_t mark = counters[user] = user + 1;
    int64_t size = 0;
    for (int64_t e = a.items_of.offsets[user];
         e < a.items_of.offsets[user + 1] && size < a.max_row_size; ++e) {
      const int64_t item = a.items_of.members[e], end = a.users_of.offsets[item + 1];
      for (int64_t offset = a.users_of.offsets[item]; offset < end; ++offset)
        size += std::exchange(counters[a.users_of.members[offset]], mark) != mark;
    }
    return size;
  }

  // Lists the users whose counters reach `threshold`, after `work` increments.
  template <class ReadCount>
  HK_INLINE int64_t list_candidates(const Copurchases& a, int64_t user, int64_t work,
                                    uint32_t threshold, ReadCount read_count) const {
    if (work < a.users / 16) {
      for_each_cobuyer(a, user, UnitIncrements{}, [&](int32_t other, uint32_t) {
        flag(other >> 5, uint32_t(counters[other] >= threshold) << (other & 31));
      });
    } else {
      for (int64_t w = 0; w < ceil_div(a.users, 32); ++w) {
        uint32_t word = 0;
        for (int offset = 0; offset < 32; offset += lanes<uint32_t>)
          word |= to_bitmask(load(counters + 32 * w + offset) >= threshold) << offset;
        flag(w, word);
      }
    }
    const auto drop = [&](int64_t other) { words[other >> 5] &= ~(1u << (other & 31)); };
    for (int64_t e = a.links.offsets[user]; e < a.links.offsets[user + 1]; ++e) {
      drop(a.links.members[e]);
    }
    if (!a.keep_diagonal) drop(user);

    int64_t size = 0;
    for (int64_t s = 0; s < summaries; ++s) {
      for (uint32_t used = std::exchange(summary[s], 0); used; used &= used - 1) {
        const int64_t w = 32 * s + __builtin_ctz(used);
        for (uint32_t word = std::exchange(words[w], 0); word; word &= word - 1, ++size) {
          users[size] = 32 * w + __builtin_ctz(word);
          counts[size] = read_count(users[size]);
        }
      }
    }
    return size;
  }
};

HK_INLINE int32_t count_at_or_above(const int32_t* counts, int64_t size, int32_t min_count) {
  int32_t number = 0;
  for (int64_t i = 0; i < size; ++i) number += counts[i] >= min_count;
  return number;
}

// Shortens a long row before it is searched, and returns its new size. The maxima of its strided
// groups are distinct candidates, so the smallest count kept among those bounds the row's own.
template <bool IsWeighted>
int64_t drop_weak_candidates(const Copurchases& a, int64_t user, const Accumulator& accumulator,
                             int64_t size) {
  constexpr int64_t group_count = 512;
  if (size < 2 * group_count || a.max_row_size > group_count / 2) return size;
  int32_t maxima[group_count] = {}, *users = accumulator.users, *counts = accumulator.counts;
  for (int64_t first = 0; first + group_count <= size; first += group_count) {
    for (int i = 0; i < group_count; ++i) maxima[i] = maximum(maxima[i], counts[first + i]);
  }
  const int32_t bound = find_min_kept_count<IsWeighted>(
      a, user, [&](int32_t count) { return count_at_or_above(maxima, group_count, count); });
  int64_t kept = 0;
  for (int64_t i = 0; i < size; ++i) {
    const int32_t count = counts[i];
    users[kept] = users[i], counts[kept] = count;
    kept += count >= bound;
  }
  return kept;
}

// Calls write(other, count) on the entries that a row keeps of its `size` candidates, in order.
template <bool IsWeighted, class Write>
HK_INLINE void select_entries(const Copurchases& a, int64_t row, const Accumulator& accumulator,
                              int64_t size, Write write) {
  size = drop_weak_candidates<IsWeighted>(a, a.row_users[row], accumulator, size);
  const auto count_at_least = [&](int32_t count) {
    return count_at_or_above(accumulator.counts, size, count);
  };
  const int32_t min_count =
      size > a.max_row_size ? find_min_kept_count<IsWeighted>(a, a.row_users[row], count_at_least)
                            : 0;
  int64_t ties = min_count ? a.max_row_size - count_at_least(min_count + 1) : 0;
  for (int64_t i = 0; i < size; ++i) {
    if (accumulator.counts[i] > min_count || (accumulator.counts[i] == min_count && ties-- > 0)) {
      write(accumulator.users[i], accumulator.counts[i]);
    }
  }
}

template <bool IsWeighted>
void fill_row(const Copurchases& a, int64_t row, const Accumulator& accumulator, int64_t size) {
  int64_t position = a.offsets[row];
  select_entries<IsWeighted>(a, row, accumulator, size, [&](int32_t other, int32_t count) {
    write_entry<IsWeighted>(a, position++, other, count);
  });
}

// All threads share `cached_count`. It decides only which rows the second pass computes again.
inline void cache_row(const Copurchases& a, int64_t row, const Accumulator& accumulator,
                      int64_t size, int64_t& cached_count) {
  const int64_t offset = __atomic_fetch_add(&cached_count, a.sizes[row], __ATOMIC_RELAXED);
  a.cache_offsets[row] = offset + a.sizes[row] <= a.cache_size ? offset : -1;
  if (a.cache_offsets[row] < 0) return;
  int32_t* to = a.cache + 2 * offset;
  select_entries<false>(a, row, accumulator, size,
                        [&](int32_t other, int32_t count) { *to++ = other, *to++ = count; });
}

inline void copy_cached_row(const Copurchases& a, int64_t row) {
  const int32_t* from = a.cache + 2 * a.cache_offsets[row];
  for (int64_t position = a.offsets[row], end = a.offsets[row + 1]; position < end; ++position) {
    write_entry<false>(a, position, from[0], from[1]), from += 2;
  }
}

}  // namespace hk::HK_BACKEND
