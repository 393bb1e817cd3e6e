// Pairs go in chunks: their rows are prefetched, their products are vectorised along the rows, and
// the score is vectorised across the pairs.
#include "cpu/parallel.h"
#include "cpu/vector_math.h"
#include "indices/kernel.h"
#include "ranking/loss.h"
#include "ranking/points.h"
#include "ranking/score.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int chunk_size = 64;

template <class V>
__attribute__((flatten, noinline)) ScoreResult<V> score_lanes(Score score, const Pair<V>& pairs,
                                                              double k, bool derivatives) {
  return derivatives ? compute_score_result<true>(score, pairs, k)
                     : compute_score_result<false>(score, pairs, k);
}

HK_INLINE void set_lane(Pair<Doubles>& pairs, int lane, const Pair<double>& p) {
  pairs.xx[lane] = p.xx, pairs.yy[lane] = p.yy, pairs.xy[lane] = p.xy;
  pairs.dd[lane] = p.dd, pairs.xd[lane] = p.xd, pairs.fine_area[lane] = p.fine_area;
}

template <class S>
struct Chunk {
  using T = Real<S>;
  static constexpr int pairs_per_pass =
      vector_bytes == 64 ? 8 : vector_bytes / 8;  // fits the registers
  int64_t first;
  int count;
  uint64_t starts;  // a bit for each pair at which a user begins
  const S *user[chunk_size], *item[chunk_size];
  T xx[chunk_size], yy[chunk_size], xy[chunk_size];

  // Finds the rows of the pairs from `begin` on, and their products where those are given.
  HK_INLINE void locate(const PairScores<S>& a, int64_t begin, int64_t end) {
    first = begin, starts = 0;
    count = maximum<int64_t>(minimum<int64_t>(chunk_size, end - first), 0);
    int64_t row = first / a.columns, column = first % a.columns;
    for (int i = 0; i < count; ++row, column = 0) {
      const S* user_row = a.users[a.user_idx ? a.user_idx[row] : row];
      const int stop = minimum<int64_t>(count, i + a.columns - column);
      starts |= uint64_t{1} << i;
      if (a.user_idx) {
        const int32_t* indices = a.item_idx[row] + column - i;
        prefetch(indices + i + 8 * chunk_size, stop - i);
        for (; i < stop; ++i) user[i] = user_row, item[i] = a.items[indices[i]];
      }
      for (; i < stop; ++i, ++column) {
        user[i] = user_row, item[i] = a.items[column];
        xx[i] = a.user_squares[row], yy[i] = a.item_squares[column], xy[i] = a.out[first + i];
      }
    }
  }

  // The products of `pairs_per_pass` pairs, partly reduced by sum_each.
  template <bool Squares, bool OneUser>
  HK_INLINE void multiply(int64_t width, int begin, const Chunk& prefetch_chunk, Vector<T>& all_uu,
                          Vector<T>& all_vv, Vector<T>& all_uv) const {
    for (int i = begin; i < begin + pairs_per_pass; ++i) {
      if (!OneUser || i == begin) prefetch(prefetch_chunk.user[i], width);
      prefetch(prefetch_chunk.item[i], width);
    }
    Vector<T> uu[pairs_per_pass] = {}, vv[pairs_per_pass] = {}, uv[pairs_per_pass] = {};
    for_each_vector<lanes<T>>(width, [&](int64_t offset, auto size) {
      Vector<T> u{};
      HK_UNROLL
      for (int j = 0; j < pairs_per_pass; ++j) {
        if (j == 0 || !OneUser) u = load(user[begin + j] + offset, size), uu[j] += u * u;
        const Vector<T> v = load(item[begin + j] + offset, size);
        vv[j] += v * v, uv[j] += u * v;
      }
    });
    HK_UNROLL
    for (int j = 1; OneUser && j < pairs_per_pass; ++j) uu[j] = uu[0];
    all_uv = sum_each<pairs_per_pass>(uv);
    if (Squares) all_uu = sum_each<pairs_per_pass>(uu), all_vv = sum_each<pairs_per_pass>(vv);
  }

  template <bool Squares>
  HK_INLINE void gather(int64_t width, const Chunk& next) {
    constexpr int groups = lanes<T> / pairs_per_pass;
    for (int i = count; i < round_up(count, lanes<T>); ++i) user[i] = user[0], item[i] = item[0];
    for (int begin = 0; begin < count; begin += lanes<T>) {
      Vector<T> uu[groups], vv[groups], uv[groups];
      const Chunk& prefetch_chunk = begin + lanes<T> <= next.count ? next : *this;
      const bool one_user = !(starts >> begin & ((uint64_t{1} << lanes<T>)-2));
      for (int j = 0; j < groups; ++j) {
        if (one_user) {
          multiply<Squares, true>(width, begin + j * pairs_per_pass, prefetch_chunk, uu[j], vv[j],
                                  uv[j]);
        } else {
          multiply<Squares, false>(width, begin + j * pairs_per_pass, prefetch_chunk, uu[j], vv[j],
                                   uv[j]);
        }
      }
      store(xy + begin, sum_each<groups>(uv));
      if (Squares) store(xx + begin, sum_each<groups>(uu));
      if (Squares) store(yy + begin, sum_each<groups>(vv));
    }
  }

  // Writes every pair's results, and returns a bit for each that must be recomputed in float64.
  HK_INLINE uint64_t score(const PairScores<S>& a) const {
    uint64_t exact_mask = 0;
    for_each_vector<lanes<T>>(count, [&](int64_t i, auto size) {
      const auto pairs =
          make_pair_products(load(xx + i, size), load(yy + i, size), load(xy + i, size));
      if (a.score != Score::cosine)
        exact_mask |= uint64_t(to_bitmask(needs_exact_pair(a.score, pairs, *a.k))) << i;
      const auto result = score_lanes(a.score, pairs, *a.k, bool(a.derivatives));
      store(a.out + first + i, result.score, size);
      for (int j = 0; a.derivatives && j < 3; ++j)
        store(a.derivatives[j] + first + i, result.derivatives[j], size);
    });
    return exact_mask & ~uint64_t{0} >> (chunk_size - count);
  }

  HK_INLINE void rescore(const PairScores<S>& a, uint64_t exact_mask) const {
    while (exact_mask) {
      int indices[lanes<double>], size = 0;
      Pair<Doubles> pairs{};
      for (; exact_mask && size < lanes<double>; exact_mask &= exact_mask - 1, ++size) {
        const int i = indices[size] = __builtin_ctzll(exact_mask);
        set_lane(pairs, size, compute_exact_pair(user[i], item[i], a.width));
      }
      auto result = score_lanes(a.score, pairs, *a.k, bool(a.derivatives));
      if (a.derivatives) mark_near_pairs<S>(result, pairs);
      for (int lane = 0; lane < size; ++lane) {
        const int64_t offset = first + indices[lane];
        a.out[offset] = result.score[lane];
        for (int j = 0; a.derivatives && j < 3; ++j)
          a.derivatives[j][offset] = result.derivatives[j][lane];
      }
    }
  }
};

template <class S>
__attribute__((flatten)) void score_pairs(const PairScores<S> a, int64_t begin, int64_t end) {
  Chunk<S> chunks[2];
  chunks[0].locate(a, begin, end);
  for (int64_t first = begin, iteration = 0; first < end; first += chunk_size, iteration ^= 1) {
    Chunk<S>&chunk = chunks[iteration], &next = chunks[iteration ^ 1];
    next.locate(a, first + chunk_size, end);
    if (a.score == Score::dot) {
      chunk.template gather<false>(a.width, next);
      std::memcpy(a.out + first, chunk.xy, chunk.count * sizeof(*a.out));
      continue;
    }
    if (a.user_idx) chunk.template gather<true>(a.width, next);
    chunk.rescore(a, chunk.score(a));
  }
}

template <class T>
struct Gaps {
  T* negative;
  int64_t columns;
  T positive;

  template <class Body>
  HK_INLINE void for_each(Body body) const {
    for_each_vector<lanes<T>>(columns, [&](int64_t offset, auto size) {
      body(load(negative + offset, size) - positive, offset, size);
    });
  }
  HK_INLINE int exclude(const int32_t* indices, int32_t item) const {
    int count = 0;
    HK_SIMD_SUM(count)
    for (int64_t column = 0; column < columns; ++column) count += indices[column] == item;
    for (int64_t column = 0; count > 0 && column < columns; ++column) {
      if (indices[column] == item) negative[column] = -infinity<T>;
    }
    return count;
  }
  HK_INLINE T find_max() const {
    Vector<T> max_gap{};
    for_each([&](Vector<T> gap, int64_t, auto size) {
      max_gap = maximum(max_gap, mask_tail(gap, size));
    });
    return reduce_lanes(max_gap, [](Vector<T> p, Vector<T> q) { return maximum(p, q); });
  }
  template <bool Store = false, class Function>
  HK_INLINE T sum(Function f) const {
    Vector<T> total{};
    for_each([&](Vector<T> gap, int64_t offset, auto size) {
      const Vector<T> value = mask_tail(f(gap), size);
      if (Store) HK_BACKEND::store(negative + offset, value, size);
      total += value;
    });
    return HK_BACKEND::sum(total);
  }
  template <class Function>
  HK_INLINE T store(Function f) const {
    return sum<true>(f);
  }
  HK_INLINE void scale(T factor) const {
    for_each_vector<lanes<T>>(columns, [&](int64_t offset, auto size) {
      HK_BACKEND::store(negative + offset, load(negative + offset, size) * factor, size);
    });
  }
};

// Gaps for a single negative, which would leave all lanes but one idle.
template <class T>
struct SingleGap {
  T* negative;
  T positive;

  HK_INLINE int exclude(const int32_t* indices, int32_t item) const {
    if (*indices == item) *negative = -infinity<T>;
    return *indices == item;
  }
  HK_INLINE T find_max() const { return maximum(T{}, *negative - positive); }
  template <class Function>
  HK_INLINE T sum(Function f) const {
    return f(*negative - positive);
  }
  template <class Function>
  HK_INLINE T store(Function f) const {
    return *negative = sum(f);
  }
  HK_INLINE void scale(T factor) const { *negative *= factor; }
};

template <class T>
__attribute__((flatten)) void loss_rows(const ScoreLoss<T> a, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    T *negative = a.negative[row], positive = *a.positive[row];
    store_row_loss(a, row,
                   a.columns == 1
                       ? compute_row_loss(a, row, SingleGap<T>{negative, positive})
                       : compute_row_loss(a, row, Gaps<T>{negative, a.columns, positive}));
  }
}

struct RowRange {
  int64_t begin, end;
  bool contains(int64_t row) const { return uint64_t(row - begin) < uint64_t(end - begin); }
};

// Calls body(get_range) on each thread; get_range(size) is the thread's part of a table's rows.
template <class Body>
void for_each_part(const Context& context, int64_t elements, Body body) {
  const int64_t parts = minimum<int64_t>(context.threads, 1 + elements / 65536);
  parallel_for(context, parts, 1, [&](int64_t first, int64_t last) {
    body([=](int64_t size) { return RowRange{size * first / parts, size * last / parts}; });
  });
}

// out += cross · other + own_term · own. The tail is scalar, since masked stores are slow.
template <class T>
HK_INLINE void add_pair(T* out, T cross, const T* other, const T* own_term, const T* own,
                        int64_t width) {
  const auto add = [&](int64_t i, auto read) {
    auto term = cross * read(other + i);
    if (own_term) term += *own_term * read(own + i);
    store(out + i, read(out + i) + term);
  };
  int64_t i = 0;
  for (; i + lanes<T> <= width; i += lanes<T>) add(i, [](const T* x) { return load(x); });
  for (; i < width; ++i) add(i, [](const T* x) { return *x; });
}

template <class T>
void scatter_pairs(const ScatterPairs<T> a, RowRange users, RowRange items) {
  std::memset(a.grad_users[users.begin], 0, (users.end - users.begin) * a.width * sizeof(T));
  std::memset(a.grad_items[items.begin], 0, (items.end - items.begin) * a.width * sizeof(T));
  for (int64_t row = 0, pair = 0; row < a.rows; ++row) {
    const int64_t user = a.user_idx[row], next = minimum(row + 4, a.rows - 1);
    prefetch(a.users[a.user_idx[next]], a.width);
    for (int64_t column = 0; column < a.columns; ++column, ++pair) {
      const int64_t item = a.item_idx[row][column];
      if (users.contains(user)) {
        prefetch(a.items[a.item_idx[next][column]], a.width);
        add_pair(a.grad_users[user], a.cross[pair], a.items[item],
                 a.user_own ? a.user_own + pair : nullptr, a.users[user], a.width);
      }
      if (items.contains(item)) {
        add_pair(a.grad_items[item], a.cross[pair], a.users[user],
                 a.item_own ? a.item_own + pair : nullptr, a.items[item], a.width);
      }
    }
  }
}

// The marked entries of NearGradients, collected until they fill a vector.
template <class T>
struct NearPairs {
  int count = 0;
  int64_t own[lanes<double>], other[lanes<double>];
  Doubles own_terms{};

  __attribute__((flatten, noinline)) void flush(const NearGradients<T>& a) {
    Pair<Doubles> pairs{};
    for (int i = 0; i < count; ++i)
      set_lane(pairs, i, compute_exact_pair(a.own[own[i]], a.other[other[i]], a.width));
    const NearTerms<Doubles> all_terms = compute_near_terms(a, pairs, own_terms);
    for (int i = 0; i < count; ++i) {
      const NearTerms<double> terms{all_terms.own[i], all_terms.other[i], all_terms.delta[i]};
      const T *x = a.own[own[i]], *y = a.other[other[i]];
      T* out = a.out[own[i]];
      HK_SIMD
      for (int64_t j = 0; j < a.width; ++j) out[j] += terms.combine(x[j], y[j]);
    }
    count = 0;
  }

  __attribute__((noinline)) void add_entry(const NearGradients<T>& a, int64_t entry,
                                           RowRange range) {
    const int64_t row_length = a.entries / a.rows;
    int64_t row = a.offsets
                      ? find_first(a.rows, [&](int64_t r) { return a.offsets[r + 1] > entry; })
                      : entry / row_length;
    const int64_t column = a.columns ? a.columns[entry] : entry % row_length;
    if (a.row_indices) row = a.row_indices[row];
    own[count] = a.transposed ? column : row, other[count] = a.transposed ? row : column;
    own_terms[count] = a.own_terms[entry];
    if (range.contains(own[count]) && ++count == lanes<double>) flush(a);
  }
};

template <class T>
void add_near_gradients(const NearGradients<T> a, RowRange range) {
  NearPairs<T> pairs;
  for_each_vector<lanes<T>>(a.entries, [&](int64_t first, auto size) {
    unsigned mask =
        to_bitmask(is_marked(load(a.cross + first, size), load(a.own_terms + first, size)));
    for (; mask; mask &= mask - 1) pairs.add_entry(a, first + __builtin_ctz(mask), range);
  });
  if (pairs.count > 0) pairs.flush(a);
}

}  // namespace

// As in CheckIndices, only invalid indices are scanned again, for the message.
template <class Index>
void execute(const PackPairs<Index>& arguments, const Context& context) {
  const auto is_outside = [](int64_t index, int64_t size) { return index < 0 || index >= size; };
  int is_invalid = 0;
  parallel_for(
      context, arguments.rows, 4 * get_grain_size(arguments.count),
      [&](int64_t begin, int64_t end) {
        const PackPairs<Index> a = arguments;
        const Index last_item = a.item_count - 1;
        int64_t signs = 0;  // negative once an index, or its distance to the last row, is
        for (int64_t row = begin; row < end; ++row) {
          const int64_t user = a.user_idx[row], positive = *a.pos_idx[row];
          signs |= -int64_t(is_outside(user, a.user_count) | is_outside(positive, a.item_count));
          int32_t* out = a.item_idx[row];
          out[0] = positive;
          std::make_unsigned_t<Index> bits = 0;
          for (int64_t i = 0; i < a.count; ++i) {
            const std::make_unsigned_t<Index> index = a.neg_idx[row][i];
            bits |= index | (last_item - index), out[1 + i] = index;
          }
          signs |= Index(bits);
        }
        __atomic_fetch_or(&is_invalid, signs < 0, __ATOMIC_RELAXED);
      });
  const auto check = [&](const char* name, int64_t index, int64_t size) {
    if (is_outside(index, size)) throw_out_of_range(name, index, size);
  };
  const PackPairs<Index>& a = arguments;
  for (int64_t row = 0; is_invalid && row < a.rows; ++row) {
    check("user_idx", a.user_idx[row], a.user_count);
    check("pos_idx", *a.pos_idx[row], a.item_count);
    for (int64_t i = 0; i < a.count; ++i) check("neg_idx", a.neg_idx[row][i], a.item_count);
  }
}

template <class T>
void execute(const ScatterPairs<T>& a, const Context& context) {
  if (a.width == 0) return;
  const int64_t elements = (a.rows * a.columns + a.user_count + a.item_count) * a.width;
  for_each_part(context, elements, [&](auto get_range) {
    scatter_pairs(a, get_range(a.user_count), get_range(a.item_count));
  });
}

template <class T>
void execute(const NearGradients<T>& a, const Context& context) {
  for_each_part(context, a.entries,
                [&](auto get_range) { add_near_gradients(a, get_range(a.own_count)); });
}

template <class S>
void execute(const PairScores<S>& a, const Context& context) {
  if (a.columns == 0) return;
  parallel_for(context, a.rows * a.columns, 8 * chunk_size,
               [&](int64_t begin, int64_t end) { score_pairs(a, begin, end); });
}

template <class S>
void execute(const CheckTangents<S>& a, const Context&) {
  if (contains_points(a)) throw_invalid_argument(points_message);
}

template <class T>
void execute(const ScoreLoss<T>& a, const Context& context) {
  parallel_for(context, a.rows, get_grain_size(a.columns + 32),
               [&](int64_t begin, int64_t end) { loss_rows(a, begin, end); });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT(PackPairs<int32_t>)
HK_EXPORT(PackPairs<int64_t>)
HK_EXPORT_FLOATS(ScatterPairs)
HK_EXPORT_FLOATS(NearGradients)
HK_EXPORT_STORED(PairScores)
HK_EXPORT_STORED(CheckTangents)
HK_EXPORT_FLOATS(ScoreLoss)
