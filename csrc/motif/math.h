#pragma once

#include "common/scalar.h"
#include "motif/kernel.h"

namespace hk::HK_BACKEND {

// The motif, from 0 for M1, of a triangle i, j, k with these tags.
HK_INLINE constexpr int classify(int ij, int ik, int jk) {
  const int mutual = (ij == 3) + (ik == 3) + (jk == 3);
  const bool source = (ij == 1 && ik == 1) || (ij == 2 && jk == 1) || (ik == 2 && jk == 2);
  const bool sink = (ij == 2 && ik == 2) || (ij == 1 && jk == 2) || (ik == 1 && jk == 1);
  if (mutual >= 2) return mutual;                     // 210, 300
  if (mutual == 1) return source ? 5 : sink ? 6 : 1;  // 120D, 120U, 120C
  return source ? 4 : 0;                              // 030T, 030C
}

// Seven counters of one byte each share a word, so that a triangle costs one addition.
HK_INLINE constexpr uint64_t make_packed_count(int ij, int ik, int jk) {
  return uint64_t{1} << 8 * classify(ij, ik, jk);
}

template <int Planes>
HK_INLINE void add_packed_counts(int32_t (&counts)[Planes], uint64_t packed_counts) {
  HK_UNROLL
  for (int m = 0; m < Planes; ++m) counts[m] += packed_counts >> 8 * m & 0xff;
}

// Of a link's two entries, the one that is counted belongs to the end with the longer list.
HK_INLINE bool is_counted_from(const Lists& lists, int64_t i, int64_t j) {
  return lists.size(i) > lists.size(j) || (lists.size(i) == lists.size(j) && i > j);
}

// The entry of `member` in the owner's list, or its insertion point.
HK_INLINE int64_t find_entry(const Lists& lists, int64_t owner, int32_t member) {
  const int32_t* list = lists.members + lists.offsets[owner];
  return lists.offsets[owner] +
         find_first(lists.size(owner), [=](int64_t offset) { return list[offset] >= member; });
}

// The instances of M8 or M9 that hold one entry of the links, if `motifs` has the one that applies.
HK_INLINE int32_t count_shared_items(const LinkMatrices& a, int motifs, int64_t entry) {
  return a.shared_items[entry] * (motifs >> (social_motifs + (a.tags[entry] != 3)) & 1);
}

// The instances of a set of motifs that hold one entry of the links.
HK_INLINE int64_t count_instances(const LinkMatrices& a, int motifs, int64_t entry) {
  int64_t count = motifs >> social_motifs ? count_shared_items(a, motifs, entry) : 0;
  for (int motif = 0; motif < social_motifs; ++motif) {
    if (motifs >> motif & 1) count += a.triangles[motif][entry];
  }
  return count;
}

// Where a row of a group's matrix begins.
HK_INLINE int64_t get_row_offset(const LinkMatrices& a, int64_t group, int64_t row) {
  return a.ends[group * a.rows + row] - a.ends[group * a.rows];
}

// What an item adds to the counters of its buyers in M10.
struct UnitIncrements {
  HK_INLINE int32_t operator()(int64_t) const { return 1; }
};

// The same in one row of the weighted product: 1 / buyers, with as many fraction bits as keep the
// row's counters below 2^31. Integer sums do not depend on their order.
struct WeightedIncrements {
  static constexpr int max_fraction_bits = 24;
  int shift = 0;

  // The sum of the unshifted increments of every `step`-th item of `user`, from the `first`.
  static HK_INLINE int64_t sum_increments(const Copurchases& a, int64_t user, int first, int step) {
    int64_t total = 0;
    for (int64_t e = a.items_of.offsets[user] + first; e < a.items_of.offsets[user + 1]; e += step)
      total += WeightedIncrements{}(a.users_of.size(a.items_of.members[e]));
    return total;
  }

  static HK_INLINE WeightedIncrements from_total(int64_t total) {
    int shift = 0;
    while (total >> shift >> 30) ++shift;
    return {shift};
  }

  // Rounded up, so that it is never 0.
  HK_INLINE int32_t operator()(int64_t buyers) const {
    return (((1u << max_fraction_bits) / uint32_t(buyers) - 1) >> shift) + 1;
  }

  // The bits of an entry. Positive floats have the order of their bits, so these are selected as
  // counts are.
  HK_INLINE int32_t compute_entry_bits(const Copurchases& a, int64_t user, int64_t other,
                                       int32_t counter) const {
    const float factor = a.scales[user] * (float(1 << shift) / (1 << max_fraction_bits));
    return __builtin_bit_cast(int32_t, float(counter) * a.scales[other] * factor);
  }
};

template <bool IsWeighted>
HK_INLINE void write_entry(const Copurchases& a, int64_t position, int32_t other, int32_t count) {
  if constexpr (IsWeighted) {
    a.neighbors[position] = other, a.weights[position] = __builtin_bit_cast(float, count);
  } else {
    a.columns[position] = other, a.values[position] = count;
  }
}

// The smallest count that a row keeps. count_at_least(c) counts the candidates with c or more.
template <bool IsWeighted, class CountAtLeast>
HK_INLINE int32_t find_min_kept_count(const Copurchases& a, int64_t user,
                                      CountAtLeast count_at_least) {
  const auto too_high = [&](int64_t extra) {
    return count_at_least(a.min_shared + extra + 1) < a.max_row_size;
  };
  const int64_t max_count = IsWeighted ? __builtin_bit_cast(int32_t, 1.0f) : a.items_of.size(user);
  return a.min_shared + find_first(max_count - a.min_shared, too_high);
}

}  // namespace hk::HK_BACKEND
