// The CPU's kernels on the links. triangles.h counts M1-M7, and copurchases.h M10.
#include "motif/copurchases.h"
#include "motif/triangles.h"

namespace hk::HK_BACKEND {
namespace {

// A user's list is marked in a dense array, and each shorter list is then one branch-free pass of
// look-ups. Only one of a link's two entries is written.
void count_shared_members(const LinkCounts a, int64_t i, uint8_t* marks) {
  const Lists& lists = a.lists;
  for (int64_t e = lists.offsets[i]; e < lists.offsets[i + 1]; ++e) marks[lists.members[e]] = 1;
  for (int64_t link = a.links.offsets[i]; link < a.links.offsets[i + 1]; ++link) {
    const int64_t j = a.links.members[link];
    __builtin_prefetch(lists.members +
                       lists.offsets[a.links.members[minimum(link + 4, a.entries - 1)]]);
    if (!a.is_requested(i, j) || !is_counted_from(lists, i, j)) continue;
    int32_t count = 0;
    for (int64_t e = lists.offsets[j]; e < lists.offsets[j + 1]; ++e) {
      count += marks[lists.members[e]];
    }
    a.counts[0][link] = count;
  }
  for (int64_t e = lists.offsets[i]; e < lists.offsets[i + 1]; ++e) marks[lists.members[e]] = 0;
}

// The rows reach the entries of each other row in ascending order, so no mirror is searched for.
void mirror_counts(const LinkCounts a) {
  const Buffer<int64_t> buffer(a.users + 1);
  int64_t* cursors = buffer.data();
  std::memcpy(cursors, a.links.offsets, (a.users + 1) * sizeof(int64_t));
  for (int64_t e = 0; e < a.entries; ++e)
    a.counts[0][e] |= a.counts[0][cursors[a.links.members[e]]++];
}

// Writes the union of a user's two lists from `position` on, and returns where it ends.
int64_t merge_lists(const MergeLinks a, int32_t user, int64_t position) {
  const int32_t *x = a.outgoing.members + a.outgoing.offsets[user],
                *y = a.incoming.members + a.incoming.offsets[user];
  const int32_t *x_end = x + a.outgoing.size(user), *y_end = y + a.incoming.size(user);
  int32_t previous = -1;
  const auto append = [&](int32_t member, int tag) {
    a.members[position] = member, a.tags[position] = tag;
    position += (member != user) & (member != std::exchange(previous, member));
  };
  while (x < x_end && y < y_end) {
    const bool is_outgoing = *x <= *y, is_incoming = *y <= *x;
    append(minimum(*x, *y), is_outgoing + 2 * is_incoming);
    x += is_outgoing, y += is_incoming;
  }
  for (; x < x_end; ++x) append(*x, 1);
  for (; y < y_end; ++y) append(*y, 2);
  return position;
}

// Up to 64 entries of the links: the counts of a group of motifs, and a bit for each that is not 0.
struct EntryCounts {
  uint32_t counts[64] = {};
  uint64_t nonzero = 0;

  HK_INLINE EntryCounts(const LinkMatrices& a, int motifs, int64_t first, int64_t size) {
    const auto add = [&](auto get_count) {
      if (size == 64) {
        for (int i = 0; i < 64; ++i) counts[i] += get_count(first + i);
      } else {
        for (int i = 0; i < size; ++i) counts[i] += get_count(first + i);
      }
    };
    for (int left = motifs & ((1 << social_motifs) - 1); left; left &= left - 1) {
      add([plane = a.triangles[__builtin_ctz(left)]](int64_t entry) { return plane[entry]; });
    }
    if (motifs >> social_motifs) {
      add([&](int64_t entry) { return count_shared_items(a, motifs, entry); });
    }
    HK_UNROLL
    for (int i = 0; i < 64; i += lanes<uint32_t>) {
      nonzero |= uint64_t(to_bitmask(load(counts + i) != 0)) << i;
    }
  }
};

// The entries are read in words of 64, across rows, since most rows are short.
void count_row_sizes(const LinkMatrices a, int64_t index, int64_t begin, int64_t end) {
  const int64_t* offsets = a.links.offsets + a.first_user;
  int64_t row = begin, total = 0, row_start = 0;
  for (int64_t first = offsets[begin]; row < end; first += 64) {
    const uint64_t nonzero =
        EntryCounts(a, a.groups[index].motifs, first, minimum<int64_t>(offsets[end] - first, 64))
            .nonzero;
    for (; row < end && offsets[row + 1] < first + 64; ++row) {
      const uint64_t preceding = (uint64_t{1} << (offsets[row + 1] - first)) - 1;
      const int64_t row_end = total + __builtin_popcountll(nonzero & preceding);
      a.sizes[index * a.rows + row] = row_end - std::exchange(row_start, row_end);
    }
    total += __builtin_popcountll(nonzero);
  }
}

void write_rows(const LinkMatrices a, int64_t index, int64_t begin, int64_t end) {
  const LinkMatrices::Group group = a.groups[index];
  const int64_t* offsets = a.links.offsets + a.first_user;
  for (int64_t row = begin; row < end; ++row) group.offsets[row] = get_row_offset(a, index, row);
  const int64_t last = get_row_offset(a, index, end);
  for (int64_t first = offsets[begin], position = get_row_offset(a, index, begin); position < last;
       first += 64) {
    const EntryCounts word(a, group.motifs, first, minimum<int64_t>(offsets[end] - first, 64));
    for (uint64_t bits = word.nonzero; bits; bits &= bits - 1, ++position) {
      const int i = __builtin_ctzll(bits);
      group.columns[position] = a.links.members[first + i], group.values[position] = word.counts[i];
    }
  }
}

}  // namespace

// Each part of the users writes from the most that the parts before it could need, and the gaps are
// closed afterwards.
void execute(const MergeLinks& a, const Context& context) {
  constexpr int64_t part_count = 64;
  const auto get_first_user = [&](int64_t part) { return a.users * part / part_count; };
  const auto get_start = [&](int64_t user) {
    return a.outgoing.offsets[user] + a.incoming.offsets[user];
  };
  parallel_for(context, part_count, get_start(a.users) < 16384 ? part_count : 1,
               [&](int64_t begin, int64_t end) {
                 for (int64_t part = begin; part < end; ++part) {
                   int64_t user = get_first_user(part), position = get_start(user);
                   for (const int64_t last = get_first_user(part + 1); user < last; ++user) {
                     a.offsets[user + 1] = position = merge_lists(a, user, position);
                   }
                 }
               });
  a.offsets[0] = 0;
  for (int64_t part = 0; part < part_count; ++part) {
    const int64_t first = get_first_user(part), last = get_first_user(part + 1);
    const int64_t from = get_start(first), to = a.offsets[first];
    for (int64_t user = first; user < last; ++user) a.offsets[user + 1] -= from - to;
    if (const int64_t size = a.offsets[last] - to) {
      std::memmove(a.members + to, a.members + from, size * sizeof(int32_t));
      std::memmove(a.tags + to, a.tags + from, size);
    }
  }
}

void execute(const LinkCounts& a, const Context& context) {
  if (a.tags) return count_triangles(a, context);
  const PerThread<uint8_t> marks(context, a.universe);
  for (int thread = 0; thread < context.threads; ++thread) {
    std::memset(marks.get(thread), 0, a.universe);
  }
  for_each_owner_range(context, a.links, 0, a.users, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (a.links.size(i)) count_shared_members(a, i, marks.get_local());
    }
  });
  mirror_counts(a);
}

void execute(const Copurchases& a, const Context& context) {
  const PerThread<uint32_t> memory(context, Accumulator::size(a.users));
  for (int thread = 0; thread < context.threads; ++thread) {
    std::memset(memory.get(thread), 0, 4 * Accumulator::size(a.users));
  }
  int64_t cached_count = 0;
  parallel_for(context, a.rows, 32, [&, a](int64_t begin, int64_t end) {
    const Accumulator accumulator(memory.get_local(), a.users);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t user = a.row_users[row];
      if (!a.offsets && a.scales) {
        a.sizes[row] = minimum(accumulator.count_cobuyers(a, user), a.max_row_size);
      } else if (!a.offsets) {
        const int64_t size = accumulator.collect(a, user);
        a.sizes[row] = minimum(size, a.max_row_size);
        if (a.cache) cache_row(a, row, accumulator, size, cached_count);
      } else if (a.offsets[row + 1] == a.offsets[row]) {
        continue;
      } else if (a.scales) {
        fill_row<true>(a, row, accumulator, accumulator.collect_weighted(a, user));
      } else if (a.cache && a.cache_offsets[row] >= 0) {
        copy_cached_row(a, row);
      } else {
        fill_row<false>(a, row, accumulator, accumulator.collect(a, user));
      }
    }
  });
}

void execute(const LinkMatrices& a, const Context& context) {
  const Lists rows{a.links.offsets + a.first_user, a.links.members};
  for (int64_t index = 0; index < a.group_count; ++index) {
    if (a.ends) a.groups[index].offsets[a.rows] = get_row_offset(a, index, a.rows);
    for_each_owner_range(context, rows, 0, a.rows, [&](int64_t begin, int64_t end) {
      a.ends ? write_rows(a, index, begin, end) : count_row_sizes(a, index, begin, end);
    });
  }
}

}  // namespace hk::HK_BACKEND

HK_EXPORT(MergeLinks)
HK_EXPORT(LinkCounts)
HK_EXPORT(LinkMatrices)
HK_EXPORT(Copurchases)
