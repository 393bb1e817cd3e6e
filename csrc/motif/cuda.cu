// link_counts: a warp takes a link. Its lanes read the shorter list, coalesced, and each searches
// the longer one, so the cost is logarithmic in a hub's degree.
// link_matrices: a warp compacts one row of one group.
// copurchases: a block takes one row after another. Its warps add the buyers of the row's items
// into the block's own counters, in shared memory if they fit, with integer atomics, and flag in a
// bitmap those that reach min_shared. Each warp then compacts its own range of the bitmap, in
// order.
#include "cuda/warp.cuh"
#include "motif/math.h"

namespace hk::cuda {
namespace {

template <int Planes>
__global__ void count_links(LinkCounts a) {
  const int64_t link = warp_index();
  if (link >= a.entries) return;
  const int32_t i = a.sources[link], j = a.links.members[link];
  if (!a.is_requested(i, j) || !is_counted_from(a.lists, i, j)) return;
  int32_t counts[Planes] = {};
  for (int64_t e = a.lists.offsets[j] + lane_index(); e < a.lists.offsets[j + 1]; e += warp_size) {
    const int32_t k = a.lists.members[e];
    const int64_t offset = find_entry(a.lists, i, k);
    if (offset == a.lists.offsets[i + 1] || a.lists.members[offset] != k) continue;
    add_packed_counts(counts,
                      Planes == 1 ? 1 : make_packed_count(a.tags[link], a.tags[offset], a.tags[e]));
  }
  int32_t lane_value = 0;
  HK_UNROLL
  for (int m = 0; m < Planes; ++m) {
    const int32_t total = group_sum(counts[m]);
    if (lane_index() == m) lane_value = total;
  }
  if (lane_value)
    a.counts[lane_index()][link] = a.counts[lane_index()][find_entry(a.links, j, i)] = lane_value;
}

__global__ void compact_links(const __grid_constant__ LinkMatrices a) {
  const int64_t index = warp_index() / (a.rows + 1), row = warp_index() % (a.rows + 1);
  if (index >= a.group_count) return;
  const LinkMatrices::Group& group = a.groups[index];
  int64_t position = a.ends ? get_row_offset(a, index, row) : 0;
  if (a.ends && lane_index() == 0) group.offsets[row] = position;
  if (row == a.rows) return;
  const int64_t end = a.links.offsets[a.first_user + row + 1];
  for (int64_t first = a.links.offsets[a.first_user + row]; first < end; first += warp_size) {
    const int64_t entry = first + lane_index();
    const int64_t count = entry < end ? count_instances(a, group.motifs, entry) : 0;
    const unsigned votes = ballot(count != 0);
    if (a.ends && count != 0) {
      group.columns[position + count_votes_before(votes)] = a.links.members[entry];
      group.values[position + count_votes_before(votes)] = count;
    }
    position += __popc(votes);
  }
  if (!a.ends && lane_index() == 0) a.sizes[index * a.rows + row] = position;
}

constexpr int max_row_threads = 512;

__device__ int count_warps() { return blockDim.x / warp_size; }

// The counters and the bitmap follow it in shared memory, if they are there.
struct alignas(16) WarpTotals {
  int32_t of[max_row_threads / warp_size];
};

struct Totals {
  int32_t before = 0, all = 0;  // in the warps before this one, and in the block
};

struct Accumulator {
  int32_t* counters;
  unsigned* words;
  int64_t word_count;

  // Calls body(other, count) in every lane, 32 users at a time in ascending order, over this
  // warp's range of the bitmap. The count of a user who is no candidate is 0.
  template <class Body>
  __device__ void for_each_candidate(Body body) const {
    const int64_t range_size = ceil_div(word_count, count_warps()),
                  begin = threadIdx.x / warp_size * range_size;
    const int64_t end = minimum(begin + range_size, word_count);
    for (int64_t first = begin; first < end; first += warp_size) {
      const unsigned lane_value = first + lane_index() < end ? words[first + lane_index()] : 0;
      for (unsigned used = ballot(lane_value != 0); used; used &= used - 1) {
        const int w = __ffs(used) - 1;
        const int64_t other = (first + w) * 32 + lane_index();
        body(other, shuffle(lane_value, w) >> lane_index() & 1 ? counters[other] : 0);
      }
    }
  }

  __device__ Totals count_at_least(int32_t min_count) const {
    int32_t number = 0;
    for_each_candidate([&](int64_t, int32_t count) { number += count >= min_count; });
    number = group_sum(number);
    auto& totals = shared<WarpTotals>();
    __syncthreads();
    if (lane_index() == 0) totals.of[threadIdx.x / warp_size] = number;
    __syncthreads();
    Totals sums;
    for (unsigned w = 0; w < blockDim.x / warp_size; ++w) {
      sums.all += totals.of[w];
      sums.before += w < threadIdx.x / warp_size ? totals.of[w] : 0;
    }
    return sums;
  }
};

template <class Increments, class Body>
__device__ void for_each_cobuyer(const Copurchases& a, int64_t user, Increments increments,
                                 Body body) {
  const int64_t first = a.items_of.offsets[user] + threadIdx.x / warp_size;
  for (int64_t e = first; e < a.items_of.offsets[user + 1]; e += count_warps()) {
    const int64_t item = a.items_of.members[e], end = a.users_of.offsets[item + 1];
    const int32_t increment = increments(a.users_of.size(item));
    for (int64_t offset = a.users_of.offsets[item] + lane_index(); offset < end;
         offset += 4 * warp_size) {
      int32_t others[4];
      HK_UNROLL
      for (int i = 0; i < 4; ++i) {
        others[i] = offset + i * warp_size < end ? a.users_of.members[offset + i * warp_size] : -1;
      }
      HK_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (others[i] >= 0) body(others[i], increment);
      }
    }
  }
}

__device__ void set_excluded(const Copurchases& a, int64_t user, int32_t* counters, int32_t value) {
  const int64_t end = a.links.offsets[user + 1];
  for (int64_t e = a.links.offsets[user] + threadIdx.x; e < end; e += blockDim.x) {
    counters[a.links.members[e]] = value;
  }
  if (threadIdx.x == 0 && !a.keep_diagonal) counters[user] = value;
}

template <bool IsWeighted>
__device__ void fill_row(const Copurchases& a, int64_t row, const Accumulator& accumulator,
                         Totals all) {
  int32_t min_count = 0;
  Totals above = all, at_or_above = all;
  if (all.all > a.max_row_size) {
    min_count = find_min_kept_count<IsWeighted>(
        a, a.row_users[row], [&](int32_t count) { return accumulator.count_at_least(count).all; });
    above = accumulator.count_at_least(min_count + 1);
    at_or_above = accumulator.count_at_least(min_count);
  }
  const int64_t ties = a.max_row_size - above.all;
  int64_t tied = at_or_above.before - above.before;
  int64_t to = a.offsets[row] + above.before + minimum(tied, ties);
  accumulator.for_each_candidate([&](int64_t other, int32_t count) {
    const bool is_tie = count > 0 && count == min_count;
    const unsigned tie_votes = ballot(is_tie);
    const bool is_kept =
        count > min_count || (is_tie && tied + count_votes_before(tie_votes) < ties);
    const unsigned keep_votes = ballot(is_kept);
    if (is_kept) write_entry<IsWeighted>(a, to + count_votes_before(keep_votes), other, count);
    tied += __popc(tie_votes);
    to += __popc(keep_votes);
  });
}

HK_INLINE int64_t count_counter_packs(int64_t users) {
  return ceil_div(users + ceil_div(users, 32), 4);
}

// Leaves each candidate's count in its counter or, in the weighted product, the bits of its entry.
template <bool IsWeighted>
__device__ void accumulate_row(const Copurchases& a, int64_t user, const Accumulator& accumulator) {
  const auto add = [&](int32_t other, int32_t increment) {
    if (atomicAdd(accumulator.counters + other, increment) + 1 == a.min_shared) {
      atomicOr(accumulator.words + other / 32, 1u << other % 32);
    }
  };
  if constexpr (IsWeighted) {
    const auto increments = WeightedIncrements::from_total(
        group_sum(WeightedIncrements::sum_increments(a, user, lane_index(), warp_size)));
    for_each_cobuyer(a, user, increments, add);
    __syncthreads();
    accumulator.for_each_candidate([&](int64_t other, int32_t count) {
      if (count) accumulator.counters[other] = increments.compute_entry_bits(a, user, other, count);
    });
  } else {
    for_each_cobuyer(a, user, UnitIncrements{}, add);
  }
}

template <bool IsShared, bool IsWeighted>
__global__ void __launch_bounds__(max_row_threads, 2) copurchase_rows(Copurchases a) {
  auto* packs = reinterpret_cast<Pack<int32_t, 4>*>(&shared<WarpTotals>() + 1);
  int32_t* counters = IsShared ? packs->element : a.scratch[blockIdx.x];
  const Accumulator accumulator{counters, reinterpret_cast<unsigned*>(counters + a.users),
                                ceil_div(a.users, 32)};
  for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const int64_t user = a.row_users[row];
    if constexpr (IsShared) {
      for (int i = threadIdx.x; i < count_counter_packs(a.users); i += blockDim.x) packs[i] = {};
      __syncthreads();
    }
    set_excluded(a, user, counters, INT32_MIN);  // too low ever to reach min_shared
    __syncthreads();
    accumulate_row<IsWeighted>(a, user, accumulator);
    __syncthreads();
    const Totals all = accumulator.count_at_least(1);
    if (a.offsets) {
      fill_row<IsWeighted>(a, row, accumulator, all);
    } else if (threadIdx.x == 0) {
      a.sizes[row] = minimum<int64_t>(all.all, a.max_row_size);
    }
    __syncthreads();
    if constexpr (!IsShared) {
      for_each_cobuyer(a, user, UnitIncrements{}, [&](int32_t other, int32_t) {
        counters[other] = accumulator.words[other / 32] = 0;
      });
      __syncthreads();
      set_excluded(a, user, counters, 0);
      __syncthreads();
    }
  }
}

}  // namespace

void execute(const LinkCounts& a, const Context& context) {
  launch_threads(a.tags ? count_links<social_motifs> : count_links<1>, context,
                 a.entries * warp_size, a);
}

void execute(const LinkMatrices& a, const Context& context) {
  launch_threads(compact_links, context, a.group_count * (a.rows + 1) * warp_size, a);
}

void execute(const Copurchases& a, const Context& context) {
  const size_t shared_bytes = sizeof(WarpTotals) + 16 * count_counter_packs(a.users);
  const bool is_weighted = a.scales && a.offsets;  // the weights do not change a row's size
  if (a.uses_scratch || shared_bytes > size_t(get_shared_memory_limit(context))) {
    return launch(is_weighted ? copurchase_rows<false, true> : copurchase_rows<false, false>,
                  context, a.workers, block_size, sizeof(WarpTotals), a);
  }
  // Large counters leave room for few blocks, which then need more threads.
  const int threads = shared_bytes > 16 << 10 ? max_row_threads : 128;
  launch(is_weighted ? copurchase_rows<true, true> : copurchase_rows<true, false>, context, a.rows,
         threads, shared_bytes, a);
}

}  // namespace hk::cuda

HK_EXPORT(LinkCounts)
HK_EXPORT(LinkMatrices)
HK_EXPORT(Copurchases)
