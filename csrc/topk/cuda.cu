// Rows are scaled to unit length and rounded to float16. Their tensor-core products, with the worst
// rounding error added, bound every score from above. A warp takes 16 users through a range of
// items, and queues the pairs whose bound exceeds the user's threshold. Each time 32 are queued,
// its lanes score them exactly and offer them to the users' heaps in shared memory.
#include "cuda/fragments.cuh"
#include "lorentz/maps.h"
#include "topk/math.h"

namespace hk::cuda {
namespace {

constexpr int tile_users = 16, tile_items = 64;
constexpr int chunk_width = 32;  // the columns that a quad loads with one instruction
constexpr size_t max_heap_bytes = 32 << 10;

// A group of lanes reads a row, coalesced. Padding rows never pass the screen, and rows that cannot
// be ranked always do.
template <class S>
__global__ void compute_row_statistics(TableStatistics<S> a, int group) {
  using T = Real<S>;
  const int64_t row = thread_index() / group, padded_rows = round_up(a.rows, tile_items);
  const int64_t width = row < a.rows ? a.width : 0, member = threadIdx.x % group;
  double square = 0;
  int nonzero_count = 0;
  HK_UNROLL_4
  for (int64_t column = member; column < width; column += group) {
    const T x = widen(a.table[row][column]);
    square += double(x) * x, nonzero_count += x != 0;
  }
  square = group_sum(square, group), nonzero_count = group_sum(nonzero_count, group);
  if (row >= padded_rows) return;
  const RowStatistics<double> result = compute_statistics(a, square, a.of_users);
  const bool is_rankable = T(result.norm) <= a.max_norm;
  const T scale = 1 / result.norm;
  HK_UNROLL_4
  for (int64_t column = member; column < round_up(a.width, chunk_width); column += group) {
    const float x = is_rankable && column < width ? widen(a.table[row][column]) * scale : 0;
    a.directions[(column / chunk_width * padded_rows + row) * chunk_width + column % chunk_width] =
        narrow<Float16>(x);
  }
  if (member != 0) return;
  const T penalty = (1 - 2 * get_rounding_bound<T>(a.width)) * result.penalty;
  a.screen_terms[2 * row] = is_rankable && nonzero_count ? result.factor : 0;
  a.screen_terms[2 * row + 1] = row >= a.rows ? infinity<T> : is_rankable ? penalty : -infinity<T>;
  if (row >= a.rows) return;
  a.out[0][row] = result.norm, a.out[1][row] = result.gain;
  a.out[2][row] = result.factor, a.out[3][row] = result.penalty;
}

struct Candidate {
  int32_t item, tile_user;
};

template <class T>
struct SearchStorage {
  Candidate queue[2 * warp_size];
  T scores[warp_size];
  double user_squares[warp_size];
  int64_t heaps[1];  // the indices of every heap and then their scores, if they fit
};

// The lists of a warp's users. Lane u owns the heap and the threshold of user u.
template <class S>
class Selection {
  using T = Real<S>;

 public:
  T threshold = infinity<T>;

  __device__ Selection(const TopK<S>& a, int64_t first_user, int64_t split, bool has_shared_heaps)
      : a_(a), first_user_(first_user), storage_(shared<SearchStorage<T>>()) {
    if (!is_owner()) return;
    output_ = ((first_user + lane_index()) * a.splits + split) * a.k;
    const int64_t stride = a.k | 1, offset = lane_index() * stride;
    int64_t* indices = storage_.heaps;
    heap_ = has_shared_heaps ? Heap<T>{reinterpret_cast<T*>(indices + tile_users * stride) + offset,
                                       indices + offset}
                             : Heap<T>{a.scores + output_, a.indices + output_};
    heap_.clear(a.k);
    if (a.user_statistics[0][first_user + lane_index()] <= a.max_norm) threshold = -infinity<T>;
  }

  // Queues the pairs of the tile that starts at `first_item`, given a bit for each of this lane's.
  __device__ void enqueue(uint32_t passed, int first_item, bool is_last, bool is_packed) {
    for (unsigned votes; (votes = ballot(passed != 0)) || (is_last && queue_size_ > 0);) {
      if (passed) {
        const int bit = __ffs(passed) - 1;
        storage_.queue[queue_size_ + count_votes_before(votes)] = {
            first_item + bit / 4 * 8 + get_quad_member() * 2 + bit % 2,
            bit % 4 / 2 * 8 + get_quad_index()};
        passed &= passed - 1;
      }
      queue_size_ += __popc(votes);
      if (queue_size_ >= warp_size || !votes) offer_queued(is_packed);
    }
  }

  // A user that met a row that cannot be ranked gets NaN and -1.
  __device__ void write_lists() {
    if (!is_owner()) return;
    heap_.sort(a_.k);
    for (int64_t i = 0; i < a_.k; ++i) {
      a_.scores[output_ + i] = threshold == infinity<T> ? T(NAN) : heap_.scores[i];
      a_.indices[output_ + i] = threshold == infinity<T> ? -1 : heap_.indices[i];
    }
  }

 private:
  __device__ bool is_owner() const {
    return lane_index() < tile_users && first_user_ + lane_index() < a_.user_count;
  }

  __device__ bool is_excluded(int64_t user, int32_t item) const {
    if (!a_.excluded_offsets) return false;
    const int32_t* list = a_.excluded + a_.excluded_offsets[user];
    const int64_t count = a_.excluded_offsets[user + 1] - a_.excluded_offsets[user];
    const int64_t index = find_first(count, [=](int64_t i) { return list[i] >= item; });
    return index < count && list[index] == item;
  }

  // The products of each lane's pair. A quad reads the rows of its four pairs together.
  template <class Program, class R>
  __device__ void sum_pair_products(R (&products)[basis_size][basis_size], int64_t user, int item,
                                    bool is_packed) const {
    constexpr int size = widest_pack<S>;
#pragma unroll 1
    for (int member = 0; member < 4; ++member) {
      const S* rows[2] = {a_.users[shuffle(user, member, 4)], a_.items[shuffle(item, member, 4)]};
      R sums[basis_size][basis_size] = {};
      HK_UNROLL_4
      for (int column = get_quad_member() * size; column < a_.width; column += 4 * size) {
        const Pack<S, size> packs[2] = {
            Pack<S, size>::load(rows[0] + column, a_.width - column, is_packed),
            Pack<S, size>::load(rows[1] + column, a_.width - column, is_packed)};
        HK_UNROLL
        for (int j = 0; j < size; ++j)
          accumulate<Program>(sums, [&](int i) { return packs[i][j]; });
      }
      for_products<Program::products>([&](int i, int j) {
        const R sum = group_sum(sums[i][j], 4);
        if (member == get_quad_member()) products[i][j] = sum;
      });
    }
  }

  __device__ T compute_score(int64_t user, int item, bool is_packed) const {
    const auto item_statistics = RowStatistics<T>::read(a_.item_statistics, item);
    T score;
    if (a_.score < Score::lorentz) {
      const auto user_statistics = RowStatistics<T>::read(a_.user_statistics, user);
      T products[basis_size][basis_size] = {};
      sum_pair_products<Inner>(products, user, item, is_packed);
      score = estimate(a_, products[X][Y], user_statistics, item_statistics);
    } else {
      Row<double> row{};
      sum_pair_products<TangentDist>(row.dot, user, item, is_packed);
      Pair<double> pair = get_pair(row);
      if (pair.needs_fine_area()) {
        pair.fine_area =
            compute_fine_area(a_.users[user], a_.items[item], a_.width, pair.xx, pair.xy);
      }
      storage_.user_squares[lane_index()] = pair.xx;
      score = compute_score_value(a_.score, pair, a_.curvature_k);
    }
    return item_statistics.norm <= a_.max_norm ? score : T(NAN);
  }

  // Takes up to 32 candidates from the end of the queue.
  __device__ void offer_queued(bool is_packed) {
    const int count = minimum(queue_size_, warp_size);
    queue_size_ -= count;
    const Candidate* candidates = storage_.queue + queue_size_;
    __syncwarp();
    const Candidate candidate = candidates[minimum(lane_index(), count - 1)];
    const int64_t user = first_user_ + candidate.tile_user;
    storage_.scores[lane_index()] = compute_score(user, candidate.item, is_packed);
    // The lanes whose candidates belong to the user that this lane owns.
    unsigned owned = ballot(lane_index() < count && !is_excluded(user, candidate.item));
    HK_UNROLL
    for (int bit = 1; bit < warp_size; bit *= 2) {
      const unsigned votes = ballot(candidate.tile_user & bit);
      owned &= lane_index() & bit ? votes : ~votes;
    }
    __syncwarp();
    int last_offered = -1;
    for (; owned; owned &= owned - 1) {
      const int index = __ffs(owned) - 1;
      const T score = storage_.scores[index];
      if (score != score) threshold = infinity<T>;
      if (heap_.offer(score, candidates[index].item, a_.k)) last_offered = index;
    }
    if (last_offered >= 0 && threshold != infinity<T>) {
      threshold =
          a_.score < Score::lorentz
              ? heap_.scores[0]
              : get_lorentz_threshold(a_, heap_.scores[0], storage_.user_squares[last_offered]);
    }
    __syncwarp();
  }

  const TopK<S>& a_;
  int64_t first_user_, output_ = 0;
  SearchStorage<T>& storage_;
  Heap<T> heap_{};
  int queue_size_ = 0;
};

template <class S>
__global__ void __launch_bounds__(warp_size, 8)
    search(const __grid_constant__ TopK<S> a, bool has_shared_heaps, bool is_packed) {
  using T = Real<S>;
  using Words = Pack<uint32_t, 4>;
  const int user_tiles = ceil_div(a.user_count, tile_users);
  const int64_t first_user = blockIdx.x % user_tiles * tile_users, split = blockIdx.x / user_tiles;
  const int64_t item_tiles = ceil_div(a.item_count, tile_items);
  const int end = item_tiles * (split + 1) / a.splits;
  const int64_t padded_users = round_up(a.user_count, tile_items);
  // Rounding to float16 moves a cosine by at most 2⁻¹⁰. The other terms cover subnormal elements,
  // the tensor cores' sum, and the rounding of the exact score.
  const float error = 0x1.01p-10f + (a.width + 16) * 0x1p-22f + 4 * get_rounding_bound<T>(a.width);
  Selection<S> selection(a, first_user, split, has_shared_heaps);
  T factors[2];
  HK_UNROLL
  for (int half = 0; half < 2; ++half) {
    factors[half] = a.user_screen_terms[2 * (first_user + half * 8 + get_quad_index())];
  }

  for (int tile = item_tiles * split / a.splits; tile < end; ++tile) {
    const int first_item = tile * tile_items;
    float cosines[tile_items / 8][4];
    HK_UNROLL
    for (int i = 0; i < tile_items / 2; ++i) cosines[i / 4][i % 4] = error;
    const Words* users = aligned<const Words>(a.user_directions) + first_user * 4 + lane_index();
    const Words* items =
        aligned<const Words>(a.item_directions) + int64_t(first_item) * 4 + lane_index();
#pragma unroll 1
    for (int column = 0; column < a.width; column += chunk_width) {
      const Words upper = users[0], lower = users[warp_size];
      Words words[tile_items / 8];
      HK_UNROLL
      for (int j = 0; j < tile_items / 8; ++j) words[j] = items[j * warp_size];
      HK_UNROLL
      for (int k = 0; k < 4; k += 2) {
        const uint32_t left[4] = {upper.element[k], lower.element[k], upper.element[k + 1],
                                  lower.element[k + 1]};
        HK_UNROLL
        for (int j = 0; j < tile_items / 8; ++j) {
          multiply_fragments<Float16>(cosines[j], left, words[j].element[k],
                                      words[j].element[k + 1]);
        }
      }
      users += padded_users * 4, items += item_tiles * tile_items * 4;
    }

    const T thresholds[2] = {shuffle(selection.threshold, get_quad_index()),
                             shuffle(selection.threshold, get_quad_index() + 8)};
    const T* screen_terms = a.item_screen_terms + 2 * int64_t(first_item) + 4 * get_quad_member();
    uint32_t passed = 0;
    HK_UNROLL
    for (int j = 0; j < tile_items / 8; ++j) {
      const auto terms = Pack<T, 4>::load(screen_terms + 16 * j);
      HK_UNROLL
      for (int k = 0; k < 4; ++k) {
        const T bound = cosines[j][k] * terms[k % 2 * 2] * factors[k / 2] - terms[k % 2 * 2 + 1];
        if (bound > thresholds[k / 2]) passed |= 1u << (4 * j + k);
      }
    }
    selection.enqueue(passed, first_item, tile + 1 == end, is_packed);
  }
  selection.write_lists();
}

}  // namespace

template <class S>
void execute(const TableStatistics<S>& a, const Context& context) {
  const int group = group_size(a.width / 8);
  launch_threads(compute_row_statistics<S>, context, round_up(a.rows, tile_items) * group, a,
                 group);
}

template <class S>
void execute(const TopK<S>& a, const Context& context) {
  const size_t heap_bytes = tile_users * (a.k | 1) * (sizeof(Real<S>) + sizeof(int64_t));
  const bool has_shared_heaps = heap_bytes <= max_heap_bytes;
  launch(search<S>, context, ceil_div(a.user_count, tile_users) * a.splits, warp_size,
         sizeof(SearchStorage<Real<S>>) + has_shared_heaps * heap_bytes, a, has_shared_heaps,
         is_packable<widest_pack<S>>(a.width, a.users, a.items));
}

}  // namespace hk::cuda

HK_EXPORT_STORED(TableStatistics)
HK_EXPORT_STORED(TopK)
