// Every row-wise Lorentz operation has one shape, here called a program: take dot products of a
// few rows' space coordinates, turn them into weights, and write weighted sums of the same rows.
// The gradient of such an operation has that shape too. So each device has a single loop, and an
// operation is only its scalar formula. Products and weights are in float64 whatever is stored.
#pragma once

#include <bit>

#include "common/dual.h"
#include "lorentz/kernel.h"

namespace hk::HK_BACKEND {

// The vectors of a row: three inputs, the result's gradient, and δ = X - Y.
enum Basis { X, Y, V, G, D, basis_size };
constexpr int loaded_size = D, max_outputs = 3;

// Sets of vectors, and of their dot products, are bit masks.
template <class... Vectors>
HK_INLINE constexpr unsigned make_set(Vectors... vectors) {
  return (0u | ... | (1u << vectors));
}

HK_INLINE constexpr unsigned dot(int i, int j) {
  return 1u << (i < j ? i * basis_size + j : j * basis_size + i);
}

constexpr unsigned get_used_vectors(unsigned products) {
  unsigned vectors = 0;
  for (int i = 0; i < basis_size; ++i) {
    for (int j = 0; j < basis_size; ++j) vectors |= products & dot(i, j) ? make_set(i) : 0;
  }
  return vectors;
}

// δ is not stored: it needs X and Y.
HK_INLINE constexpr unsigned get_stored_vectors(unsigned vectors) {
  return vectors & make_set(D) ? (vectors ^ make_set(D)) | make_set(X, Y) : vectors;
}

// Calls body(i, j), with i ≤ j, on each product of a set.
template <unsigned Products, class Body>
HK_INLINE void for_products(Body body) {
  HK_UNROLL
  for (int i = 0; i < basis_size; ++i) {
    HK_UNROLL
    for (int j = 0; j < basis_size; ++j) {
      if (i <= j && (Products & dot(i, j))) body(i, j);
    }
  }
}

template <unsigned Vectors, class Body>
HK_INLINE void for_each_in(Body body) {
  HK_UNROLL
  for (int i = 0; i < basis_size; ++i) {
    if (Vectors & make_set(i)) body(i);
  }
}

template <class R>
struct Row {
  R dot[basis_size][basis_size];  // the upper triangle
  R time[loaded_size];
  R scalar, k;
  R fine_area = R{} + -1.0f;  // as in Pair
};

// A weighted sum of the row's vectors in space, and a time coordinate.
template <class R>
struct Combination {
  R weight[basis_size];
  R time;
};

template <class R>
struct Result {
  Combination<R> out[max_outputs];
  R scalar;
};

// A program declares
//   space      the index of the first space coordinate: 1, or 0 for rows without time
//   products   the dot products that it reads
//   times      the vectors whose time coordinate it reads
//   outputs    how many vectors it writes
//   terms      the vectors that those are sums of
//   evaluate   (Row, LorentzSettings) → Result

// The basis at one position of a row, from `load(i)` for the stored vectors.
template <unsigned Vectors, class R, class Load>
HK_INLINE void read_basis(R (&basis)[basis_size], Load load) {
  for_each_in<get_stored_vectors(Vectors)>([&](int i) { basis[i] = load(i); });
  if constexpr ((Vectors & make_set(D)) != 0) basis[D] = basis[X] - basis[Y];
}

template <class Program, class R, class Load>
HK_INLINE void accumulate(R (&sums)[basis_size][basis_size], Load load) {
  R basis[basis_size];
  read_basis<get_used_vectors(Program::products)>(basis, load);
  for_products<Program::products>([&](int i, int j) { sums[i][j] += basis[i] * basis[j]; });
}

// Calls store(output, value) only after every load, so outputs may overwrite inputs.
template <class Program, class R, class Load, class Store>
HK_INLINE void combine(const Result<R>& result, Load load, Store store) {
  R basis[basis_size];
  read_basis<Program::terms>(basis, load);
  HK_UNROLL
  for (int output = 0; output < Program::outputs; ++output) {
    R sum{};
    for_each_in<Program::terms>([&](int i) { sum += result.out[output].weight[i] * basis[i]; });
    store(output, sum);
  }
}

// An operation declares `inputs`, `space`, `products`, `times`, `terms` (none if its result is a
// number) and `apply`, which maps a Row to a Combination or a number.
template <class Op>
struct Forward : Op {
  static constexpr int outputs = Op::terms != 0;

  template <class R, class T>
  static HK_INLINE Result<R> evaluate(const Row<R>& row, const LorentzSettings<T>&) {
    Result<R> result{};
    if constexpr (outputs) {
      result.out[0] = Op::apply(row);
    } else {
      result.scalar = Op::apply(row);
    }
    return result;
  }
};

// Differentiates an operation's formula with respect to its products, times and k.
template <class Op>
struct Backward {
  static constexpr bool returns_vector = Op::terms != 0;
  static constexpr int space = Op::space, outputs = Op::inputs;
  static constexpr unsigned products = [] {
    unsigned all = Op::products;
    for (int i = 0; i < basis_size; ++i) all |= Op::terms & make_set(i) ? dot(G, i) : 0;
    return all;
  }();
  static constexpr unsigned times = Op::times | (returns_vector ? make_set(G) : 0);
  static constexpr unsigned terms =
      get_used_vectors(Op::products) | (returns_vector ? make_set(G) : 0);
  static constexpr int variables = std::popcount(Op::products) + std::popcount(Op::times) + 1;

  template <class R, class T>
  static HK_INLINE Result<R> evaluate(const Row<R>& row, const LorentzSettings<T>&) {
    using Variable = Dual<R, variables>;
    Row<Variable> seeded{};
    int next = 0;
    // Dual::variable indexes its partials, for which GCC would keep them in memory.
    const auto seed = [](Variable& variable, R value, int index) {
      variable.value = value;
      HK_UNROLL
      for (int i = 0; i < variables; ++i) variable.partial[i] = R{} + double(i == index);
    };
    for_products<Op::products>(
        [&](int i, int j) { seed(seeded.dot[i][j], row.dot[i][j], next++); });
    for_each_in<Op::times>([&](int i) { seed(seeded.time[i], row.time[i], next++); });
    seeded.fine_area.value = row.fine_area;
    seed(seeded.k, row.k, next);

    // The result's dot product with its gradient, and that number's gradient in each basis vector.
    Variable loss;
    Combination<R> gradient[basis_size] = {};
    const auto value = Op::apply(seeded);
    if constexpr (returns_vector) {
      loss = value.time.chain(R{}, row.time[G]);
      for_each_in<Op::terms>([&](int i) {
        loss = loss + value.weight[i].chain(R{}, i < G ? row.dot[i][G] : row.dot[G][i]);
        gradient[i].weight[G] = value.weight[i].value;
      });
    } else {
      loss = value.chain(R{}, row.scalar);
    }
    next = 0;
    for_products<Op::products>([&](int i, int j) {
      gradient[i].weight[j] += loss.partial[next];
      gradient[j].weight[i] += loss.partial[next++];
    });
    for_each_in<Op::times>([&](int i) { gradient[i].time = loss.partial[next++]; });

    Result<R> result{{gradient[X], gradient[Y], gradient[V]}, loss.partial[next]};
    for_each_in<terms>([&](int i) {
      result.out[X].weight[i] += gradient[D].weight[i];
      result.out[Y].weight[i] -= gradient[D].weight[i];
    });
    return result;
  }
};

}  // namespace hk::HK_BACKEND
