// M1-M7 on the CPU. Each link is stored once, in the forward list of its end with the lower degree,
// so those lists are short. A triangle is found once, from its lowest user, and adds to three links
// in the thread's own counters. Those are bytes, and their carries go straight to the output.
//
// Lists are cut into blocks of one size. Blocks, and then the hits in them, are queued and
// processed in flat loops, because a loop for each short list would end in a mispredicted branch.
#pragma once

#include "cpu/parallel.h"
#include "cpu/set_bits.h"
#include "motif/math.h"

namespace hk::HK_BACKEND {

// Calls body(begin, end) on ranges of [first, last) whose lists have about the same total size.
template <class Body>
void for_each_owner_range(const Context& context, const Lists& lists, int64_t first, int64_t last,
                          Body body) {
  const auto get_cost = [&](int64_t owner) {
    return lists.offsets[owner] - lists.offsets[first] + owner - first;
  };
  const auto find_owner = [&](int64_t cost) {
    return first + find_first(last - first, [&](int64_t i) { return get_cost(first + i) >= cost; });
  };
  parallel_for(context, get_cost(last), 4096,
               [&](int64_t begin, int64_t end) { body(find_owner(begin), find_owner(end)); });
}

constexpr int block_size = 8;

// There must be fewer than 2^31 links.
class ForwardLists {
 public:
  const Buffer<uint32_t> offsets;
  const Buffer<int32_t> members;  // padded by one block
  const Buffer<uint8_t> tags;
  const Buffer<uint32_t> link_indices;  // of each entry of the graph, into `members`

  ForwardLists(const LinkCounts& a, const Context& context)
      : offsets(a.users + 1),
        members(a.entries / 2 + block_size),
        tags(a.entries / 2 + 1),
        link_indices(a.entries) {
    const Buffer<uint32_t> degrees(a.users);
    const Buffer<uint8_t> is_forward(a.entries);
    for (int64_t i = 0; i < a.users; ++i) degrees.data()[i] = a.links.size(i);
    for_each_owner_range(context, a.links, 0, a.users, [&](int64_t begin, int64_t end) {
      orient(a.links, degrees.data(), begin, end, is_forward.data());
    });
    uint32_t* starts = offsets.data();
    starts[0] = 0;
    for (int64_t i = 0; i < a.users; ++i) starts[i + 1] += starts[i];
    parallel_for(context, 2, a.entries < 4096 ? 2 : 1, [&](int64_t begin, int64_t end) {
      if (begin == 0) copy_forward_entries(a, is_forward.data());
      if (end == 2) index_links(a, is_forward.data(), degrees.data());
    });
  }

 private:
  // Also writes the size of each forward list.
  void orient(Lists links, const uint32_t* __restrict degrees, int64_t begin, int64_t end,
              uint8_t* __restrict is_forward) const {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t key = int64_t{degrees[i]} << 32 | i;
      uint32_t size = 0;
      for (int64_t e = links.offsets[i], stop = links.offsets[i + 1]; e < stop; ++e) {
        const int32_t j = links.members[e];
        size += is_forward[e] = (int64_t{degrees[j]} << 32 | j) > key;
      }
      offsets.data()[i + 1] = size;
    }
  }

  void copy_forward_entries(const LinkCounts a, const uint8_t* is_forward) const {
    int32_t* to_members = members.data();
    uint8_t* to_tags = tags.data();
    for (int64_t e = 0; e < a.entries; ++e) {
      const int step = is_forward[e];
      *to_members = a.links.members[e], *to_tags = a.tags[e];
      to_members += step, to_tags += step;
    }
    std::memset(to_members, 0, block_size * sizeof(int32_t));
  }

  // The rows reach the members of each forward list in ascending order, which is the list's own.
  void index_links(const LinkCounts a, const uint8_t* is_forward, uint32_t* cursors) const {
    std::memcpy(cursors, offsets.data(), a.users * sizeof(uint32_t));
    uint32_t *indices = link_indices.data(), next_forward = 0;
    for (int64_t e = 0; e < a.entries; ++e) {
      const uint32_t step = is_forward[e], j = a.links.members[e], cursor = cursors[j];
      cursors[j] = cursor + 1 - step;
      indices[e] = cursor + ((next_forward - cursor) & -step), next_forward += step;
    }
  }
};

struct MotifTable {
  uint8_t of[64] = {};  // indexed by ij·16 + ik·4 + jk
  constexpr MotifTable() {
    for (int index = 0; index < 64; ++index)
      of[index] = classify(index / 16, index / 4 % 4, index % 4);
  }
};

// One thread's state. `marks` is zero between users, and `counters` has a word for each link.
class TriangleCounter {
  static constexpr int queue_size = 128, max_blocks = queue_size + 8;

 public:
  TriangleCounter(const LinkCounts& a, const ForwardLists& lists, uint8_t* marks, uint32_t* links,
                  uint64_t* counters)
      : a(a), lists_(lists), marks_(marks), links_(links), counters_(counters) {}

  // Counts the triangles whose lowest user is `i`.
  void count_from(int64_t i) {
    const uint32_t *offsets = lists_.offsets.data(), begin = offsets[i], end = offsets[i + 1];
    const int32_t* members = lists_.members.data();
    uint8_t* marks = marks_;
    uint32_t* links = links_;
    const uint32_t last = a.entries / 2;
    if (end - begin < 2) return;
    for (uint32_t ij = begin; ij < end; ++ij) {
      const int32_t j = members[ij];
      __builtin_prefetch(offsets + members[minimum(ij + 32, last)]);
      const uint32_t upcoming = offsets[members[minimum(ij + 16, last)]];
      prefetch(members + upcoming, 48), __builtin_prefetch(lists_.tags.data() + upcoming);
      marks[j] = 1, links[j] = ij;
    }
    int size = 0;
    for (uint32_t ij = begin; ij < end; ++ij) {
      const uint32_t stop = offsets[members[ij] + 1];
      uint32_t start = offsets[members[ij]];
      do {
        const Vector<uint32_t, 32> starts =
            Vector<uint32_t, 32>{0, 1, 2, 3, 4, 5, 6, 7} * block_size + start;
        store(starts_ + size, starts), store(remaining_ + size, stop - starts);
        store(first_links_ + size, Vector<uint32_t, 32>{} + ij);
        size += minimum((stop - start + block_size - 1) / block_size, 8u), start += 8 * block_size;
        if (size >= queue_size) count_queued(std::exchange(size, 0));
      } while (start < stop);
    }
    count_queued(size);
    for (uint32_t ij = begin; ij < end; ++ij) marks[members[ij]] = 0;
  }

 private:
  // Stores to computed addresses have loops of their own, since they delay the loads after them.
  __attribute__((noinline)) void count_queued(int size) {
    static constexpr MotifTable motifs;
    const int32_t* members = lists_.members.data();
    const uint32_t* links = links_;
    const uint8_t *marks = marks_, *tags = lists_.tags.data();
    uint8_t masks[max_blocks];
    for (int index = 0; index < size; ++index) {
      const int32_t* block = members + starts_[index];
      __builtin_prefetch(members + starts_[minimum(index + 8, size - 1)] + block_size - 1);
      unsigned mask = 0;
      HK_UNROLL
      for (int lane = block_size - 1; lane >= 0; --lane) mask = 2 * mask + marks[block[lane]];
      masks[index] = mask & ((1u << minimum<uint32_t>(remaining_[index], block_size)) - 1);
    }
    uint16_t hits[max_blocks * block_size];
    int hit_count = 0;
    for (int index = 0; index < size; ++index) {
      const unsigned mask = masks[index];
      const auto positions = get_set_bits<uint16_t>(mask) + uint16_t(index * block_size);
      std::memcpy(hits + hit_count, &positions, sizeof(positions));
      hit_count += __builtin_popcount(mask);
    }
    uint8_t *bytes = reinterpret_cast<uint8_t*>(counters_), *addresses[max_blocks * block_size][3];
    for (int hit = 0; hit < hit_count; ++hit) {
      const unsigned index = hits[hit] / block_size;
      const uint64_t ij = first_links_[index], jk = starts_[index] + hits[hit] % block_size;
      const uint64_t ik = links[members[jk]];
      uint8_t* motif = bytes + motifs.of[16 * tags[ij] + 4 * tags[ik] + tags[jk]];
      addresses[hit][0] = motif + 8 * ij, addresses[hit][1] = motif + 8 * ik;
      addresses[hit][2] = motif + 8 * jk;
      __builtin_prefetch(bytes + 8 * jk);
    }
    for (int hit = 0; hit < hit_count; ++hit) {
      uint8_t* const triangle[3] = {addresses[hit][0], addresses[hit][1], addresses[hit][2]};
      HK_UNROLL
      for (uint8_t* counter : triangle) {
        if (++*counter == 0) [[unlikely]]
          add_carry(counter - bytes);
      }
    }
  }

  __attribute__((noinline)) void add_carry(int64_t byte) const {
    const int64_t link = byte / 8;
    const int32_t j = lists_.members.data()[link];
    const int32_t i =
        find_first(a.users, [&](int64_t u) { return lists_.offsets.data()[u + 1] > link; });
    for (const int64_t entry : {find_entry(a.links, i, j), find_entry(a.links, j, i)}) {
      __atomic_fetch_add(a.counts[byte % 8] + entry, 256, __ATOMIC_RELAXED);
    }
  }

  const LinkCounts a;
  const ForwardLists& lists_;
  uint8_t* marks_;
  uint32_t* links_;  // from the current user to each marked one
  uint64_t* counters_;
  // Of each queued block: its first entry, the entries from there to the end of its list, and the
  // link to that list's owner.
  uint32_t starts_[max_blocks], remaining_[max_blocks], first_links_[max_blocks];
};

// Adds one thread's counters to up to 64 entries of the output.
HK_INLINE void add_counters(const LinkCounts& a, const uint64_t* counters, const uint32_t* indices,
                            int64_t first, int size) {
  uint32_t halves[2][64];
  uint64_t used = 0;
  for (int i = 0; i < size; ++i) {
    const uint64_t word = counters[indices[first + i]];
    halves[0][i] = word, halves[1][i] = word >> 32, used |= word;
  }
  HK_UNROLL
  for (int m = 0; m < social_motifs; ++m) {
    if (!(used >> 8 * m & 0xff)) continue;
    int32_t* counts = a.counts[m] + first;
    for (int i = 0; i < size; ++i) counts[i] += halves[m / 4][i] >> m % 4 * 8 & 0xff;
  }
}

inline void count_triangles(const LinkCounts& a, Context context) {
  // At 8 bytes a link, the counters of 16 threads take about twice the memory of the output.
  context.threads = a.entries < 4096 ? 1 : minimum(context.threads, 16);
  const ForwardLists lists(a, context);
  const PerThread<uint8_t> marks(context, a.users);
  const PerThread<uint32_t> links(context, a.users);
  const PerThread<uint64_t> counters(context, a.entries / 2);
  parallel_for(context, context.threads, 1, [&](int64_t begin, int64_t end) {
    for (int thread = begin; thread < end; ++thread) {
      std::memset(marks.get(thread), 0, a.users);
      std::memset(counters.get(thread), 0, a.entries / 2 * sizeof(uint64_t));
    }
  });
  for_each_owner_range(context, a.links, 0, a.users, [&](int64_t begin, int64_t end) {
    TriangleCounter counter(a, lists, marks.get_local(), links.get_local(), counters.get_local());
    for (int64_t user = begin; user < end; ++user) counter.count_from(user);
  });
  const int64_t start = a.links.offsets[a.first_user];
  parallel_for(context, a.links.offsets[a.last_user] - start, 4096,
               [&](int64_t begin, int64_t end) {
                 for (int64_t first = begin; first < end; first += 64) {
                   for (int thread = 0; thread < context.threads; ++thread) {
                     add_counters(a, counters.get(thread), lists.link_indices.data(), start + first,
                                  minimum<int64_t>(end - first, 64));
                   }
                 }
               });
}

}  // namespace hk::HK_BACKEND
