// Motif counting. M1-M9 are non-zero only on the links of the social graph: a link's counts come
// from intersecting two lists, its ends' neighbours for M1-M7 and their items for M8-M9. Walking
// only the shorter list keeps the total within O(links^1.5). M10 is defined on the unlinked pairs,
// and is a thresholded sparse product.
#pragma once

#include "common/backend.h"

namespace hk {

// One ascending list of distinct numbers for each owner.
struct Lists {
  const int64_t* offsets;
  const int32_t* members;
  constexpr int64_t size(int64_t owner) const { return offsets[owner + 1] - offsets[owner]; }
};

constexpr int social_motifs = 7;

// The undirected graph of LinkCounts, from each user's ascending lists, which may hold repeats and
// the user itself. `members` and `tags` need room for both sets of lists.
struct MergeLinks {
  static constexpr bool cpu_only = true;
  Lists outgoing, incoming;
  int64_t users;
  int64_t* offsets;
  int32_t* members;
  uint8_t* tags;
};

// With tags, `lists` is `links`, and counts[m][e] is the number of instances of motif m + 1 that
// hold entry e. Without, counts[0][e] is the size of the intersection of the two ends' lists.
struct LinkCounts {
  Lists links;             // symmetric, without self-loops
  const int32_t* sources;  // CUDA only: the owner of each entry of `links`
  const uint8_t* tags;     // of each entry: 1 for owner → member, 2 for the reverse, 3 for both
  Lists lists;
  int64_t users, entries, universe;  // the members of `lists` are below `universe`
  Matrix<int32_t> counts;            // all zero on entry
  int64_t first_user, last_user;     // only the rows in [first_user, last_user) need be counted

  constexpr bool is_requested(int64_t i, int64_t j) const {
    return (first_user <= i && i < last_user) || (first_user <= j && j < last_user);
  }
};

// For each group of motifs, a CSR matrix of the links whose summed count is not zero. The first
// pass writes the size of each row; the second is given their running total, and the outputs.
struct LinkMatrices {
  static constexpr int max_groups = 10;
  Lists links;
  const uint8_t* tags;
  Matrix<const int32_t> triangles;  // LinkCounts with tags, if a group holds any of M1-M7
  const int32_t* shared_items;      // LinkCounts without, if a group holds M8 or M9
  int64_t first_user, rows, group_count;
  int64_t* sizes;       // first pass: group_count × rows
  const int64_t* ends;  // second pass: 0, and then the running total of `sizes`
  struct Group {
    int motifs;  // a bit mask, with M1 lowest
    int64_t *offsets, *columns, *values;
  } groups[max_groups];
};

// For each of `rows` users: the unlinked users with whom it shares at least `min_shared` items,
// or the `max_row_size` with the largest counts, ties to the lower index. The first pass, with no
// `offsets`, writes only their number, so that the caller can refuse or allocate exactly.
//
// With `scales` the product is weighted: a shared item adds 1 / (its number of buyers), in fixed
// point, and entry (u, v) is that sum · scales[u] · scales[v], which must be at most 1. `links`
// must then be empty, `min_shared` 1 and `keep_diagonal` false. The other lists may be in any
// order.
struct Copurchases {
  Lists links, items_of, users_of;
  const int64_t* row_users;
  int64_t rows, users, min_shared, max_row_size;
  bool keep_diagonal;
  int64_t workers;
  Matrix<int32_t> scratch;  // CUDA only: for each worker, users + ceil(users / 32) zeros
  bool uses_scratch;        // CUDA only: even if shared memory has room; tests set it
  int64_t* sizes;
  const int64_t* offsets;
  int64_t *columns, *values;
  const float* scales;
  int32_t* neighbors;  // with `scales`, these two replace `columns` and `values`
  float* weights;
  // CPU only, optional, and without `scales`: the first pass saves as many rows as fit, as pairs of
  // a column and a count, and the second pass copies those.
  int32_t* cache;
  int64_t* cache_offsets;  // of each row, or -1
  int64_t cache_size;      // in pairs
};

}  // namespace hk
