// A task is one part of the queries with one part of the keys. It transposes a chunk of queries,
// so that each has its own SIMD lane and the softmax needs no reduction across lanes. The keys are
// only ever broadcast, so they are read in place. In the backward pass the score gradients of one
// chunk of keys stay in cache, and give the gradients of both tables.
#include "cpu/panel_product.h"
#include "cpu/parallel.h"
#include "cpu/partial_store.h"
#include "logsumexp/exp2.h"
#include "logsumexp/math.h"

namespace hk::HK_BACKEND {
namespace {

constexpr int64_t key_chunk_size = 16 * tile_height, max_query_chunk_size = 256;

template <class T>
void write_row_terms(const MatmulLogSumExp<T>& a, const ScoredTable<T>& table,
                     const Context& context) {
  constexpr int group_size = lanes<double>;
  const auto write_range = [&](int64_t begin, int64_t end) {
    int64_t batch_index = begin / table.count, row = begin % table.count;
    for (int64_t first = begin; first < end; first += group_size) {
      const int count = minimum<int64_t>(group_size, end - first);
      double squared_norms[group_size] = {};
      for (int i = 0; i < count; ++i) {
        const T* values = table.get_matrix(batch_index)[row];
        Vector<T> squares{};
        for_each_vector<lanes<T>>(a.width, [&](int64_t column, auto lane_count) {
          const Vector<T> value = load(values + column, lane_count);
          __builtin_prefetch(values + 16 * table.rows.row_step + column);
          squares += value * value;
        });
        squared_norms[i] = sum(squares);
        if (++row == table.count) row = 0, ++batch_index;
      }
      const RowTerms<Doubles> terms = compute_row_terms(load(squared_norms), a.k);
      for (int i = 0; i < count; ++i) {
        get_record<RowTerms>(table.terms, first + i) = {T(terms.scale[i]), T(terms.height[i]),
                                                        T(terms.log_scale_slope[i]),
                                                        T(terms.height_slope[i])};
      }
    }
  };
  if (table.count) parallel_for(context, a.batch * table.count, 1024, write_range);
}

// What the lanes of one vector of queries keep. Lanes past the last query have weight 0.
template <class T>
struct QueryLanes {
  RowTerms<Vector<T>> terms;
  Normalizer<Vector<T>> normalizer;
  Vector<T> weight, time_sum, score_sum;
};

template <class T, bool IsLorentz>
class Task {
  using V = Vector<T>;
  static constexpr int panel_size = tile_vectors * lanes<T>;  // the columns of a tile
  static constexpr int row_padding = 64 / sizeof(T);  // of grad_scores, against cache conflicts

 public:
  static bool keeps_terms(const MatmulLogSumExp<T>& a) {
    return a.kept_terms || (a.forward && a.backward);
  }

  static int64_t get_query_chunk_size(const MatmulLogSumExp<T>& a) {
    if (a.kept_terms && a.forward) return panel_size;
    const int64_t cached_count = maximum<int64_t>(65536 / sizeof(T) / (a.width + 1), 64);
    const int64_t part_size = maximum<int64_t>(ceil_div(a.queries.count, a.queries.parts), 1);
    const int64_t max_size = max_query_chunk_size / (a.forward && a.backward ? 2 : 1);
    return round_up(minimum(minimum(cached_count, max_size), part_size), panel_size);
  }

  static int64_t get_scores_size(const MatmulLogSumExp<T>& a) {
    return keeps_terms(a) && a.forward ? (a.keys.count + 1) * get_query_chunk_size(a)
                                       : key_chunk_size * panel_size;
  }

  static int64_t get_workspace_size(const MatmulLogSumExp<T>& a) {
    const int64_t size = get_query_chunk_size(a);
    return (3 * size + key_chunk_size) * round_up(a.width, panel_size) +
           key_chunk_size * (size + row_padding) + (1 + IsLorentz) * get_scores_size(a);
  }

  Task(const MatmulLogSumExp<T>& a, int64_t index, T* workspace)
      : a(a),
        logit_scale(get_logit_scale(a)),
        batch_index(index / (a.queries.parts * a.keys.parts)),
        query_part(index / a.keys.parts % a.queries.parts),
        key_part(index % a.keys.parts),
        chunk_size(get_query_chunk_size(a)),
        padded_width(round_up(a.width, panel_size)),
        keys(a.keys.get_matrix(batch_index)),
        query_columns(workspace),
        query_panels(query_columns + chunk_size * padded_width),
        grad_query_columns(query_panels + chunk_size * padded_width),
        key_products{grad_query_columns + chunk_size * padded_width, padded_width},
        grad_scores{key_products[key_chunk_size], chunk_size + row_padding},
        scores(grad_scores[key_chunk_size]),
        slopes(scores + get_scores_size(a)) {}

  void run() {
    const int64_t query_begin = a.queries.get_part_begin(query_part);
    const int64_t query_end = a.queries.get_part_begin(query_part + 1);
    for (first_query = query_begin; first_query < query_end; first_query += chunk_size) {
      query_count = minimum(chunk_size, query_end - first_query);
      panel_count = ceil_div(query_count, panel_size);
      load_queries();
      if (a.forward) {
        for_each_key_chunk([&] { update_normalizers(); });
        for (int64_t panel = 0; keeps_terms(a) && panel < panel_count; ++panel) keep_terms(panel);
        store_normalizers();
      }
      if (a.backward) {
        prepare_gradients();
        for_each_key_chunk([&] {
          keeps_terms(a) ? scale_kept_terms() : compute_score_gradients();
          if constexpr (IsLorentz) convert_to_dot_gradients();
          add_query_gradients();
          add_key_gradients(first_query == query_begin);
        });
        store_query_gradients();
      }
    }
  }

 private:
  const MatmulLogSumExp<T>& a;
  const T logit_scale;
  const int64_t batch_index, query_part, key_part, chunk_size, padded_width;
  const Matrix<const T> keys;
  T* const query_columns;          // [query / panel_size][column][query % panel_size]
  T* const query_panels;           // [column / panel_size][query][column % panel_size]
  T* const grad_query_columns;     // like query_columns
  const Matrix<T> key_products;    // [key][column]: grad_scores times the queries
  const Matrix<T> grad_scores;     // [key][query]: the gradients of the dot products
  T *const scores, *const slopes;  // see get_score_panel
  int64_t first_query, query_count, panel_count, first_key, key_count;
  QueryLanes<T> query_lanes[max_query_chunk_size / lanes<T>];
  T key_time_sums[key_chunk_size];

  template <class Body>
  HK_INLINE void for_each_key_chunk(Body body) {
    const int64_t key_end = a.keys.get_part_begin(key_part + 1);
    for (first_key = a.keys.get_part_begin(key_part); first_key < key_end;
         first_key += key_chunk_size) {
      key_count = minimum(key_chunk_size, key_end - first_key);
      body();
    }
  }

  // A panel of queries' `scores` or `slopes` from `key` on, as [key][query]. Unless this pass keeps
  // its terms, one chunk of keys overwrites another.
  Matrix<T> get_score_panel(T* workspace, int64_t panel, int64_t key) const {
    const int64_t row = keeps_terms(a) && a.forward ? panel * (a.keys.count + 1) + key : 0;
    return {workspace + row * panel_size, panel_size};
  }

  // The kept terms of a panel of queries, as [key][query].
  Matrix<T> get_kept_panel(int64_t panel) const {
    if (!a.kept_terms) return get_score_panel(scores, panel, 0);
    return {a.kept_terms + get_query_index(panel * panel_size) * (a.keys.count + 1),
            minimum<int64_t>(panel_size, query_count - panel * panel_size)};
  }

  // Calls body(kept terms, count_lanes), where count_lanes(j) is the size of a row's vector j.
  template <class Body>
  HK_INLINE void visit_kept_panel(int64_t panel, Body body) const {
    const Matrix<T> kept = get_kept_panel(panel);
    if (kept.stride == panel_size) return body(kept, [](int) { return FullVector{}; });
    body(kept,
         [&](int j) { return maximum(minimum(int(kept.stride) - j * lanes<T>, lanes<T>), 0); });
  }

  int64_t get_query_index(int64_t query) const {
    return batch_index * a.queries.count + first_query + query;
  }
  int64_t get_partial_index(int64_t query) const {
    return key_part * a.batch * a.queries.count + get_query_index(query);
  }
  Matrix<const T> get_queries() const {
    return a.queries.get_matrix(batch_index).from(first_query, 0);
  }
  Matrix<T> get_query_gradients() const {
    return {a.queries.gradient + get_partial_index(0) * a.width, a.width};
  }
  Matrix<T> get_key_gradients() const {
    const int64_t row = (query_part * a.batch + batch_index) * a.keys.count + first_key;
    return {a.keys.gradient + row * a.width, a.width};
  }
  const RowTerms<T>& get_key_terms(int64_t key) const {
    return get_record<RowTerms>(a.keys.terms, batch_index * a.keys.count + first_key + key);
  }

  // Prefetches `count` elements during the product of this chunk of keys with `panels` panels.
  PrefetchStream cover(const T* data, int64_t count, int64_t panels) const {
    return PrefetchStream::cover(data, count, panels * key_count * a.width * tile_vectors);
  }
  PrefetchStream cover_next_keys() const {
    return cover(keys[first_key + key_count], key_chunk_size * keys.stride, panel_count);
  }

  void load_queries() {
    const Matrix<const T> queries = get_queries();
    for (int64_t query = 0; query < query_count && (a.forward || !keeps_terms(a));
         query += panel_size) {
      const int64_t count = minimum<int64_t>(panel_size, query_count - query);
      T* panel = query_columns + query * a.width;
      if (count < panel_size) std::memset(panel, 0, panel_size * a.width * sizeof(T));
      transpose<T>({panel, panel_size}, queries.from(query, 0), count, a.width);
    }
    for (int64_t i = 0; i < panel_count * tile_vectors; ++i) {
      query_lanes[i] = QueryLanes<T>{};
      if (a.forward) query_lanes[i].normalizer = make_empty_normalizer<V>();
    }
    for (int64_t query = 0; query < query_count && IsLorentz; ++query) {
      const RowTerms<T>& terms = get_record<RowTerms>(a.queries.terms, get_query_index(query));
      RowTerms<V>& vectors = query_lanes[query / lanes<T>].terms;
      vectors.scale[query % lanes<T>] = terms.scale;
      vectors.height[query % lanes<T>] = terms.height;
    }
  }

  void prepare_gradients() {
    const Matrix<const T> queries = get_queries();
    for (int64_t query = 0; query < query_count; ++query) {
      QueryLanes<T>& state = query_lanes[query / lanes<T>];
      const int64_t lane = query % lanes<T>, index = get_query_index(query);
      state.normalizer.max_score[lane] = get_record<Normalizer>(a.normalizers, index).max_score;
      state.weight[lane] = compute_query_weight(a, index, logit_scale);
      if (keeps_terms(a) && a.keys.count > 0) {
        const T score_sum = get_kept_panel(query / panel_size)[a.keys.count][query % panel_size];
        state.score_sum[lane] = state.weight[lane] * score_sum;
      }
    }
    std::memset(grad_query_columns, 0, panel_count * panel_size * a.width * sizeof(T));
    for (int64_t query = 0; query < query_count; ++query) {
      for_each_vector<lanes<T>>(a.width, [&](int64_t column, auto lane_count) {
        T* panel = query_panels + column / panel_size * panel_size * chunk_size;
        store(panel + query * panel_size + column % panel_size,
              load(queries[query] + column, lane_count));
      });
    }
  }

  // Calls body(panel, dot products of this chunk of keys with it) for each panel of queries.
  template <class Body>
  HK_INLINE void multiply_panels(Body body) {
    PanelProduct<T> product{.left = keys.from(first_key, 0), .depth = a.width};
    product.streams[0] = cover_next_keys();
    if (a.kept_terms) {
      const Matrix<T> kept = get_kept_panel(0);
      product.streams[1] = cover(kept[first_key], key_count * kept.stride, 1);
    }
    for (int64_t panel = 0; panel < panel_count; ++panel) {
      product.panel = {query_columns + panel * panel_size * a.width, panel_size};
      product.out = get_score_panel(scores, panel, first_key);
      product.run(key_count, tile_vectors);
      body(panel, product.out);
    }
  }

  // Calls body(key, vector of queries) over a panel. A long formula is split into several such
  // loops: the processor overlaps their short iterations, but would wait on one long dependency
  // chain.
  template <class Body>
  static HK_INLINE void for_each_in_panel(int64_t row_count, Body body) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < row_count; ++i) {
      HK_UNROLL
      for (int j = 0; j < tile_vectors; ++j) body(i, j);
    }
  }

  // Replaces a panel's dot products with Lorentz scores. Their derivatives by the space products go
  // to `panel_slopes`, unless that is null.
  void convert_to_scores(Matrix<T> panel_scores, Matrix<T> panel_slopes,
                         const QueryLanes<T>* state) const {
    const Score score = a.score;
    for (int64_t key = 0; key < key_count; key += tile_height) {
      const int64_t row_count = minimum<int64_t>(tile_height, key_count - key);
      const RowTerms<T>* key_terms = &get_key_terms(key);
      LorentzPair<V> pairs[tile_height][tile_vectors];
      V distances[tile_height][tile_vectors];
      for_each_in_panel(row_count, [&](int64_t i, int j) {
        const RowTerms<V> terms{.scale = broadcast(key_terms[i].scale),
                                .height = broadcast(key_terms[i].height)};
        pairs[i][j] = {load(panel_scores[key + i] + j * lanes<T>), state[j].terms, terms};
      });
      for_each_in_panel(row_count, [&](int64_t i, int j) {
        distances[i][j] = pairs[i][j].compute_distance();
        store(panel_scores[key + i] + j * lanes<T>,
              LorentzPair<V>::get_score(score, distances[i][j]));
      });
      for_each_in_panel(panel_slopes ? row_count : 0, [&](int64_t i, int j) {
        store(panel_slopes[key + i] + j * lanes<T>,
              pairs[i][j].compute_slope(score, distances[i][j]));
      });
    }
  }

  void update_normalizers() {
    const T scale = logit_scale;
    multiply_panels([&](int64_t panel, Matrix<T> panel_scores) {
      QueryLanes<T>* state = query_lanes + panel * tile_vectors;
      if constexpr (IsLorentz) {
        convert_to_scores(panel_scores,
                          keeps_terms(a) ? get_score_panel(slopes, panel, first_key) : Matrix<T>{},
                          state);
      }
      V max_scores[tile_vectors], sums[tile_vectors] = {};
      for (int j = 0; j < tile_vectors; ++j) max_scores[j] = state[j].normalizer.max_score;
      for_each_in_panel(key_count, [&](int64_t i, int j) {
        max_scores[j] = maximum(max_scores[j], load(panel_scores[i] + j * lanes<T>));
      });
      for_each_in_panel(keeps_terms(a) ? 0 : key_count, [&](int64_t i, int j) {
        sums[j] += compute_softmax_term(load(panel_scores[i] + j * lanes<T>), max_scores[j], scale);
      });
      for (int j = 0; j < tile_vectors; ++j) {
        raise_maximum(state[j].normalizer, max_scores[j], scale);
        state[j].normalizer.sum += sums[j];
      }
    });
  }

  // Sums and keeps a panel's softmax terms, once its largest scores are known.
  void keep_terms(int64_t panel) {
    QueryLanes<T>* state = query_lanes + panel * tile_vectors;
    const T scale = logit_scale;
    visit_kept_panel(panel, [&](Matrix<T> kept, auto count_lanes) {
      V max_scores[tile_vectors], score_sums[tile_vectors] = {};
      for (int j = 0; j < tile_vectors; ++j) max_scores[j] = state[j].normalizer.max_score;
      for_each_key_chunk([&] {
        const Matrix<T> panel_scores = get_score_panel(scores, panel, first_key);
        const Matrix<T> panel_slopes = get_score_panel(slopes, panel, first_key);
        const Matrix<T> out = kept.from(first_key, 0);
        V sums[tile_vectors] = {};
        for_each_in_panel(key_count, [&](int64_t i, int j) {
          const V score = load(panel_scores[i] + j * lanes<T>);
          V term = compute_softmax_term(score, max_scores[j], scale);
          sums[j] += term;
          score_sums[j] += term * score;
          if constexpr (IsLorentz) term *= load(panel_slopes[i] + j * lanes<T>);
          store_partial(out[i] + j * lanes<T>, term, count_lanes(j));
        });
        for (int j = 0; j < tile_vectors; ++j) state[j].normalizer.sum += sums[j];
      });
      for (int j = 0; j < tile_vectors; ++j) {
        store_partial(kept[a.keys.count] + j * lanes<T>, score_sums[j], count_lanes(j));
      }
    });
  }

  void store_normalizers() const {
    for (int64_t query = 0; query < query_count; ++query) {
      const Normalizer<V>& normalizer = query_lanes[query / lanes<T>].normalizer;
      get_record<Normalizer>(a.partial_normalizers, get_partial_index(query)) = {
          normalizer.max_score[query % lanes<T>], normalizer.sum[query % lanes<T>]};
      if (a.keys.parts == 1) finish_query(a, get_query_index(query), logit_scale);
    }
  }

  // Fills grad_scores from the kept terms. For a Lorentz score, this and compute_score_gradients
  // give the gradients of the space products.
  void scale_kept_terms() {
    for (int64_t panel = 0; panel < panel_count; ++panel) {
      V weights[tile_vectors];
      for (int j = 0; j < tile_vectors; ++j)
        weights[j] = query_lanes[panel * tile_vectors + j].weight;
      const Matrix<T> out = grad_scores.from(0, panel * panel_size);
      visit_kept_panel(panel, [&](Matrix<T> kept, auto count_lanes) {
        kept = kept.from(first_key, 0);
        for_each_in_panel(key_count, [&](int64_t i, int j) {
          store(out[i] + j * lanes<T>, weights[j] * load(kept[i] + j * lanes<T>, count_lanes(j)));
        });
      });
    }
  }

  void compute_score_gradients() {
    const T scale = logit_scale;
    const Matrix<T> panel_slopes = get_score_panel(slopes, 0, 0);
    multiply_panels([&](int64_t panel, Matrix<T> panel_scores) {
      QueryLanes<T>* state = query_lanes + panel * tile_vectors;
      if constexpr (IsLorentz) convert_to_scores(panel_scores, panel_slopes, state);
      const Matrix<T> out = grad_scores.from(0, panel * panel_size);
      V score_sums[tile_vectors] = {};
      for_each_in_panel(key_count, [&](int64_t i, int j) {
        const V score = load(panel_scores[i] + j * lanes<T>);
        V gradient =
            compute_score_gradient(score, state[j].normalizer.max_score, state[j].weight, scale);
        score_sums[j] += gradient * score;
        if constexpr (IsLorentz) gradient *= load(panel_slopes[i] + j * lanes<T>);
        store(out[i] + j * lanes<T>, gradient);
      });
      for (int j = 0; j < tile_vectors; ++j) state[j].score_sum += score_sums[j];
    });
  }

  // Converts the gradients of the space products to those of the dot products. Each row also sums
  // the former times the other rows' time coordinates.
  void convert_to_dot_gradients() {
    const RowTerms<T>* key_terms = &get_key_terms(0);
    V key_sums[key_chunk_size] = {};
    for (int64_t panel = 0; panel < panel_count; ++panel) {
      QueryLanes<T>* state = query_lanes + panel * tile_vectors;
      const Matrix<T> gradients = grad_scores.from(0, panel * panel_size);
      V query_sums[tile_vectors] = {}, scales[tile_vectors], times[tile_vectors];
      for (int j = 0; j < tile_vectors; ++j) {
        scales[j] = state[j].terms.scale, times[j] = state[j].terms.height + 1;
      }
      for (int64_t i = 0, count = key_count; i < count; ++i) {
        const RowTerms<T> terms = key_terms[i];
        V key_sum = key_sums[i];
        HK_UNROLL
        for (int j = 0; j < tile_vectors; ++j) {
          const V gradient = load(gradients[i] + j * lanes<T>);
          query_sums[j] += gradient * (terms.height + 1);
          key_sum += gradient * times[j];
          store(gradients[i] + j * lanes<T>, gradient * (scales[j] * terms.scale));
        }
        key_sums[i] = key_sum;
      }
      for (int j = 0; j < tile_vectors; ++j) state[j].time_sum += query_sums[j];
    }
    for (int64_t i = 0; i < key_count; i += lanes<T>) {
      store(key_time_sums + i, sum_each<lanes<T>>(key_sums + i));
    }
  }

  void add_query_gradients() {
    PanelProduct<T, true> product{
        .left = keys.from(first_key, 0), .depth = key_count, .accumulates = true};
    product.streams[0] = cover(get_key_gradients().data, key_count * a.width, panel_count);
    for (int64_t panel = 0; panel < panel_count; ++panel) {
      if (keeps_terms(a)) {
        // After the last chunk of keys come the terms of the next queries.
        const int64_t next_key = first_key + key_count;
        const Matrix<T> kept = get_kept_panel(panel);
        const T* next =
            next_key < a.keys.count ? kept[next_key] : kept.data + query_count * (a.keys.count + 1);
        product.streams[1] = cover(next, key_chunk_size * panel_size, 1);
      }
      product.panel = {grad_scores.data + panel * panel_size, grad_scores.stride};
      product.out = {grad_query_columns + panel * panel_size * a.width, panel_size};
      product.run(a.width, tile_vectors);
    }
  }

  // The multiple of a Lorentz row's `values` that completes its gradient. `products` is the sum of
  // the other rows, each times the gradient of its dot product.
  HK_INLINE T compute_radial_term(const T* values, const T* products, const RowTerms<T>& terms,
                                  T time_sum) const {
    V space_sum{};
    for_each_vector<lanes<T>>(a.width, [&](int64_t column, auto count) {
      space_sum += load(values + column, count) * load(products + column, count);
    });
    return compute_radial_factor(terms, sum(space_sum), time_sum);
  }

  void add_key_gradients(bool is_first) {
    PanelProduct<T> product{.left = {grad_scores.data, grad_scores.stride}, .depth = query_count};
    const bool is_last = first_key + key_count == a.keys.get_part_begin(key_part + 1);
    product.streams[0] = cover_next_keys();
    product.streams[1] = cover(is_last ? get_query_gradients().data : get_queries()[query_count],
                               query_count * a.width, panel_count);
    for (int64_t column = 0; column < a.width; column += panel_size) {
      product.panel = {query_panels + column * chunk_size, panel_size};
      product.out = key_products.from(0, column);
      product.run(key_count, ceil_div(a.width - column, lanes<T>));
    }
    T radial_terms[key_chunk_size];
    for (int64_t key = 0; key < key_count && IsLorentz; ++key) {
      radial_terms[key] = compute_radial_term(keys[first_key + key], key_products[key],
                                              get_key_terms(key), key_time_sums[key]);
    }
    const Matrix<T> gradients = get_key_gradients();
    for (int64_t key = 0; key < key_count; ++key) {
      const T *products = key_products[key], *values = keys[first_key + key];
      T* out = gradients[key];
      for_each_vector<lanes<T>>(a.width, [&](int64_t column, auto count) {
        V value = load(products + column);
        if constexpr (IsLorentz) value += radial_terms[key] * load(values + column, count);
        if (!is_first) value += load(out + column, count);
        store_partial(out + column, value, count);
      });
    }
  }

  void store_query_gradients() const {
    const Matrix<const T> queries = get_queries();
    const Matrix<T> out = get_query_gradients();
    for (int64_t query = 0; query < query_count; query += panel_size) {
      transpose<T>(out.from(query, 0), {grad_query_columns + query * a.width, panel_size}, a.width,
                   minimum<int64_t>(panel_size, query_count - query));
    }
    const T temperature = *a.temperature;
    for (int64_t query = 0; query < query_count; ++query) {
      const QueryLanes<T>& state = query_lanes[query / lanes<T>];
      const int64_t lane = query % lanes<T>;
      a.temperature_terms[get_partial_index(query)] = -state.score_sum[lane] / temperature;
      if constexpr (IsLorentz) {
        const RowTerms<T>& terms = get_record<RowTerms>(a.queries.terms, get_query_index(query));
        const T radial =
            compute_radial_term(queries[query], out[query], terms, state.time_sum[lane]);
        for_each_vector<lanes<T>>(a.width, [&](int64_t column, auto count) {
          const V value =
              load(out[query] + column, count) + radial * load(queries[query] + column, count);
          store_partial(out[query] + column, value, count);
        });
      }
    }
  }
};

template <class T, bool IsLorentz>
void run_tasks(const MatmulLogSumExp<T>& a, const Context& context) {
  const PerThread<T> workspace(context, Task<T, IsLorentz>::get_workspace_size(a));
  const int64_t parts = a.queries.parts * a.keys.parts;
  const int64_t grain = get_grain_size(a.queries.count * a.keys.count / parts);
  parallel_for(context, a.batch * parts, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      Task<T, IsLorentz>(a, index, workspace.get_local()).run();
    }
  });
}

}  // namespace

template <class T>
void execute(const MatmulLogSumExp<T>& a, const Context& context) {
  if (a.score != Score::dot && a.forward) {
    write_row_terms(a, a.queries, context);
    write_row_terms(a, a.keys, context);
  }
  a.score == Score::dot ? run_tasks<T, false>(a, context) : run_tasks<T, true>(a, context);
  if (!a.forward || a.keys.parts == 1) return;
  const T logit_scale = get_logit_scale(a);
  parallel_for(context, a.batch * a.queries.count, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) finish_query(a, index, logit_scale);
  });
}

}  // namespace hk::HK_BACKEND

HK_EXPORT_FLOATS(MatmulLogSumExp)
