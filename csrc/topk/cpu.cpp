// A task takes a group of users through a range of items, in batches that stay in the L1 cache.
// SIMD lanes are items. The screen is the product of 8-bit rows (quantization.h) or, for a few
// users of an unprepared table, of the rows themselves, which are then read only once.
//
// A search that starts from no threshold buffers about k items each time that the items seen
// double. So a user starts from a guess, just below the final thresholds of the thread's previous
// group, and the few users for whom that proves too high are searched again. Results do not depend
// on it.
#include "cpu/parallel.h"
#include "topk/axis.h"
#include "topk/quantization.h"
#include "topk/selection.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int group_users = 8 * max_tile_users;

// The screen's error in a cosine is about the sum of the two rows' errors. With this typical value
// for the user's, a product of one term for each row bounds that sum tightly.
constexpr float typical_error = 0.01;

template <class Args>
HK_INLINE void report_unrankable(const Args& a) {
  __atomic_store_n(a.has_unrankable, 1, __ATOMIC_RELAXED);
}

// Writes the ItemTerms of a vector of items, for products of their rows themselves.
template <class Args, class T>
HK_INLINE void write_item_terms(const Args& a, Vector<T> squares, Matrix<T> terms, T* norms) {
  T square_array[lanes<T>];
  store(square_array, squares);
  const double slack = get_screen_slack(a), max_norm = a.max_norm * (1 - slack);
  const double max_square =
      a.score < Score::lorentz ? infinity<double> : max_radius * max_radius * a.curvature_k;
  for (int lane = 0; lane < lanes<T>; lane += lanes<double>) {
    const Doubles square = load_doubles(square_array + lane);
    const RowStatistics<Doubles> row = compute_statistics(a, square, false);
    if (any(!(row.norm <= max_norm))) report_unrankable(a);
    store_doubles(norms + lane, row.norm);
    store_doubles(terms[0] + lane, row.gain);
    // The statistics of a row beyond `max_radius` give no lower bound.
    store_doubles(terms[1] + lane, square < max_square ? row.factor : broadcast(infinity<double>));
    store_doubles(terms[2] + lane, row.penalty * (1 - slack));
  }
}

// Memory for `quantize_row`, and the axis in the optional `terms` of `item_count` items.
class RowBuffers {
 public:
  template <class T>
  RowBuffers(const Context& context, int64_t width, Matrix<T> terms, int64_t item_count)
      : size_(round_up(width, chunk_width)),
        rows_(context, size_),
        codes_(context, size_ / 4),
        axis_(size_) {
    for (int thread = 0; thread < context.threads; ++thread) {
      std::memset(rows_.get(thread), 0, size_ * sizeof(float));
    }
    for (int64_t column = 0; terms.data && column < size_; ++column) {
      // The padding of `rows_` must stay 0, whatever `terms` holds.
      axis_.data()[column] = column < width ? get_axis_element(terms, item_count, column) : 0;
      has_axis_ |= axis_.data()[column] != 0;
    }
  }
  const float* get_axis() const { return has_axis_ ? axis_.data() : nullptr; }
  float* get_unit_row() const { return rows_.get_local(); }
  uint32_t* get_codes() const { return codes_.get_local(); }

 private:
  int64_t size_;
  PerThread<float> rows_;
  PerThread<uint32_t> codes_;
  Buffer<float> axis_;
  bool has_axis_ = false;
};

template <class S>
__attribute__((flatten)) void prepare_items(const TableStatistics<S> a, int64_t begin, int64_t end,
                                            const float* axis, float* unit_row,
                                            uint32_t* row_codes) {
  using T = Real<S>;
  const int64_t depth = ceil_div(a.width, 4);
  for (int64_t first = begin; first < end; first += lanes<T>) {
    const auto get_row = [&](int lane) { return a.table[minimum(first + lane, a.rows - 1)]; };
    T norms[lanes<T>];
    write_item_terms(a, multiply_rows(get_row(0), a.width, get_row).squares, a.out.from(0, first),
                     norms);
    for (int lane = 0; lane < lanes<T>; ++lane) {
      prefetch(get_row(lane + lanes<T>), a.width);
      const auto [scale, error, axial, residual_norm] =
          quantize_row<false>(get_row(lane), a.width, norms[lane], axis, unit_row, row_codes);
      const T factor = a.out[0][first + lane] * norms[lane];
      a.out[0][first + lane] = factor / scale;
      a.out[1][first + lane] *= error + typical_error * residual_norm;
      a.out[3][first + lane] = factor * axial;
      uint32_t* codes = reinterpret_cast<uint32_t*>(a.codes) + get_code_index(first + lane, depth);
      for (int64_t word = 0; word < depth; ++word) {
        codes[word * block_items] = row_codes[word] ^ item_offset * 0x01010101u;
      }
    }
  }
}

template <class S>
HK_INLINE ItemBatch read_batch(const TopK<S>& a, int64_t first, int count) {
  ItemBatch batch{first, count, {}};
  for (int word = 0; 64 * word < count; ++word) {
    const int size = minimum(count - 64 * word, 64);
    if (!a.item_mask) {
      batch.allowed[word] = ~uint64_t{0} >> (64 - size);
      continue;
    }
    uint64_t flags[8] = {};
    const uint8_t* mask = a.item_mask + first + 64 * word;
    size == 64 ? std::memcpy(flags, mask, 64) : std::memcpy(flags, mask, size);
    // The multiplication gathers the low bits of eight bytes.
    for (int i = 0; i < 8; ++i) {
      batch.allowed[word] |= (flags[i] & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * i;
    }
  }
  return batch;
}

template <class S>
__attribute__((noinline)) void screen_codes(const TopK<S>& a, const ItemBatch& batch,
                                            Selection<S>* selections, int user_count,
                                            Matrix<const uint32_t> operands, bool has_axis) {
  alignas(64) int32_t products[max_tile_users][max_batch_items];
  const uint32_t* codes = reinterpret_cast<const uint32_t*>(a.item_codes) +
                          get_code_index(batch.first, ceil_div(a.width, 4));
  const auto terms = ItemTerms<Real<S>>::read(a.item_statistics, batch.first, has_axis);
  for (int first = 0; first < user_count; first += max_tile_users) {
    const int count = minimum(user_count - first, max_tile_users);
    multiply_codes(operands.from(first, 0), count, codes, round_up(batch.count, 64), a.width,
                   {products[0], max_batch_items});
    for (int u = 0; u < count; ++u) selections[first + u].screen(a, batch, products[u], terms);
  }
}

template <class S>
__attribute__((flatten, noinline)) void screen_rows(const TopK<S>& a, const ItemBatch& batch,
                                                    Selection<S>* selections, int user_count) {
  using T = Real<S>;
  alignas(64) T products[max_batch_items] = {}, terms[3][max_batch_items] = {}, norms[lanes<T>];
  for (int u = 0; u < user_count; ++u) {
    for (int i = 0; i < batch.count; i += lanes<T>) {
      const auto rows = multiply_rows(selections[u].get_row(), a.width, [&](int lane) {
        return a.items[minimum(batch.first + i + lane, a.item_count - 1)];
      });
      store(products + i, rows.products);
      if (u == 0) write_item_terms(a, rows.squares, {terms[0] + i, max_batch_items}, norms);
    }
    selections[u].screen(a, batch, products, {terms[0], terms[1], terms[2], nullptr});
  }
}

template <class S>
class Search {
  using T = Real<S>;

 public:
  Search(const TopK<S>& a, const Context& context)
      : a(a),
        capacity_(Selection<S>::get_capacity(a)),
        operand_words_(count_operand_words(a.width)),
        max_users_(minimum<int64_t>(a.user_count, group_users)),
        bounds_(context, (2 * max_users_ + 2) * capacity_),
        items_(context, (max_users_ + 2) * capacity_),
        operands_(context, max_users_ * operand_words_),
        guesses_(context, 1),
        row_buffers_(context, a.width, a.item_statistics, a.item_count) {
    for (int thread = 0; thread < context.threads; ++thread) *guesses_.get(thread) = -infinity<T>;
  }

  void run(int64_t first_user, int64_t split) const {
    const int user_count = minimum<int64_t>(a.user_count - first_user, group_users);
    T& guess = *guesses_.get_local();
    Request requests[group_users], retries[group_users];
    for (int u = 0; u < user_count; ++u) requests[u].user = first_user + u;
    search_users(requests, user_count, split, guess);
    int retry_count = 0;
    for (int u = 0; u < user_count; ++u) {
      if (!requests[u].is_exact) retries[retry_count++] = requests[u];
    }
    if (retry_count) search_users(retries, retry_count, split, -infinity<T>);
    T lowest = infinity<T>, total = 0;
    for (int u = 0, retry = 0; u < user_count; ++u) {
      const T threshold = (requests[u].is_exact ? requests[u] : retries[retry++]).threshold;
      lowest = minimum(lowest, threshold), total += threshold;
    }
    // A small group says too little about the next.
    const bool can_guess = user_count == group_users && a.splits == 1;
    guess = can_guess ? maximum(-infinity<T>, lowest - (total / user_count - lowest) / 4)
                      : -infinity<T>;
  }

 private:
  // `threshold`, like a guess, is divided by the user's factor.
  struct Request {
    int64_t user;
    T factor, threshold;
    bool is_exact;
  };

  void search_users(Request* requests, int user_count, int64_t split, T guess) const {
    const int64_t begin = get_split_begin(split), end = get_split_begin(split + 1);
    T* bounds = bounds_.get_local();
    int32_t* items = items_.get_local();
    const ScoredItems<T> scratch[2] = {{bounds, items}, {bounds + capacity_, items + capacity_}};
    const Matrix<uint32_t> operands{operands_.get_local(), operand_words_};
    Selection<S> selections[group_users];
    for (int u = 0; u < user_count; ++u) {
      const double square = prepare_user(requests[u], selections[u], operands[u]);
      selections[u].start(a, requests[u].user, split, begin, square,
                          bounds + (2 * u + 2) * capacity_, items + (u + 2) * capacity_, scratch);
      selections[u].assume_threshold(guess * requests[u].factor);
    }
    // The first batches are short, since all of their items may pass.
    for (int64_t first = begin, count; first < end; first += count) {
      count = minimum(minimum<int64_t>(maximum<int64_t>(first - begin, 64), max_batch_items),
                      end - first);
      const ItemBatch batch = read_batch(a, first, count);
      if (a.item_codes) {
        screen_codes(a, batch, selections, user_count, {operands.data, operands.stride},
                     row_buffers_.get_axis());
      } else {
        screen_rows(a, batch, selections, user_count);
      }
    }
    for (int u = 0; u < user_count; ++u) {
      const T threshold = selections[u].finish(a);
      requests[u].is_exact = !(threshold < guess * requests[u].factor);
      requests[u].threshold = threshold / requests[u].factor;
    }
  }

  int64_t get_split_begin(int64_t split) const {
    return minimum(ceil_div(a.item_count, 64) * split / a.splits * 64, a.item_count);
  }

  // Sets the user's factor, terms and operand, and returns its squared norm.
  double prepare_user(Request& request, Selection<S>& selection, uint32_t* operand) const {
    const S* row = a.users[request.user];
    Doubles squares{};
    for_each_vector<lanes<double>>(a.width, [&](int64_t column, auto size) {
      const Doubles x = load_doubles(row + column, size);
      squares += x * x;
    });
    const double square = sum(squares), slack = get_screen_slack(a);
    const RowStatistics<double> user = compute_statistics(a, square, true);
    if (!(user.norm <= a.max_norm)) report_unrankable(a);
    request.factor = user.factor, selection.step = user.gain,
    selection.margin = user.factor * slack;
    if (!a.item_codes) return square;
    uint32_t* codes = row_buffers_.get_codes();
    const auto [scale, error, axial, residual_norm] = quantize_row<true>(
        row, a.width, user.norm, row_buffers_.get_axis(), row_buffers_.get_unit_row(), codes);
    write_user_operand(codes, a.width, operand);
    selection.step = user.factor / scale;
    selection.margin =
        user.factor * maximum(residual_norm + error + slack, (error + slack) / typical_error);
    selection.axial = user.factor * axial, selection.axial_margin = user.factor * slack;
    return square;
  }

  const TopK<S> a;
  const int64_t capacity_, operand_words_, max_users_;
  const PerThread<T> bounds_;
  const PerThread<int32_t> items_;
  const PerThread<uint32_t> operands_;
  const PerThread<T> guesses_;
  const RowBuffers row_buffers_;
};

}  // namespace

template <class S>
void execute(const TableStatistics<S>& a, const Context& context) {
  write_axis(a);
  const RowBuffers buffers(context, a.width, a.out, a.rows);
  parallel_for(context, round_up(a.rows, 64), round_up(get_grain_size(a.width), 64),
               [&](int64_t begin, int64_t end) {
                 prepare_items(a, begin, end, buffers.get_axis(), buffers.get_unit_row(),
                               buffers.get_codes());
               });
}

template <class S>
void execute(const TopK<S>& a, const Context& context) {
  const Search<S> search(a, context);
  parallel_for(context, ceil_div(a.user_count, group_users) * a.splits, 1,
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) {
                   search.run(task / a.splits * group_users, task % a.splits);
                 }
               });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_STORED(TableStatistics)
HK_EXPORT_STORED(TopK)
