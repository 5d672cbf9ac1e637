// BatchNorm and LayerNorm over one tile, and their derivatives.
#pragma once

#include "columns.h"

namespace bifurdgl::cpu {
namespace {

template <class R>
R inverse_deviation(R variance) {
  return 1 / std::sqrt(variance + R(norm_epsilon));
}

// What standardises a tile: a mean and an inverse deviation for each of its rows or its columns.
template <class R>
struct Standard {
  FeatureNorm norm;
  const R *mean, *inverse;
};

// means[row] = the mean of term(row, offset, part) along that row. Lanes past `part` must be zero.
template <class R, class Term>
BIFURDGL_INLINE void row_means(const Tile tile, R* means, Term term) {
  const R share = R(1) / R(tile.width);
  // Four rows at once, as each one's sum is a chain of additions.
  for (int64_t top = 0; top < tile.rows; top += 4) {
    int64_t rows[4];
    Vec<R> sums[4] = {};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) rows[i] = std::min(top + i, tile.rows - 1);
    for_each_vector<R>(tile.width, [&](int64_t column, auto part) BIFURDGL_LAMBDA {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] += term(rows[i], rows[i] * tile.width + column, part);
    });
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) means[rows[i]] = sum_lanes(sums[i]) * share;
  }
}

// The variance takes a second pass, so that it does not cancel against the mean.
template <class R>
__attribute__((noinline)) void measure_rows(const R* z, const Tile tile, R* mean, R* inverse) {
  row_means(tile, mean,
            [&](int64_t, int64_t at, auto part) BIFURDGL_LAMBDA { return load(z + at, part); });
  row_means(tile, inverse, [&](int64_t row, int64_t at, auto part) BIFURDGL_LAMBDA {
    const Vec<R> centred = only<R>(load(z + at, part) - mean[row], part);
    return centred * centred;
  });
  for (int64_t row = 0; row < tile.rows; ++row) inverse[row] = inverse_deviation(inverse[row]);
}

// Adds up each column's distances from its origin, and behind them their squares.
template <class R>
__attribute__((noinline)) void measure_columns(const R* z, const Tile tile, const R* origins,
                                               R* sums) {
  std::fill_n(sums, 2 * tile.width, 0);
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    const Vec<R> origin = load(origins + column, part);
    Vec<R> sum{}, squares{};
    each_row([&](int64_t, int64_t at) BIFURDGL_LAMBDA {
      const Vec<R> distance = load(z + at, part) - origin;
      sum += distance;
      squares += distance * distance;
    });
    add_to(sums + column, sum, part);
    add_to(sums + tile.width + column, squares, part);
  });
}

// The mean of some numbers and their squared distances from it, merged by Chan's formula.
struct Spread {
  double count = 0, mean = 0, squares = 0;

  void add(const Spread& other) {
    if (other.count == 0) return;
    const double distance = other.mean - mean, share = other.count / (count + other.count);
    squares += other.squares + distance * distance * count * share;
    mean += distance * share;
    count += other.count;
  }
};

// y from z, and u too if it has a place.
template <class R>
__attribute__((noinline)) void normalize_tile(const R* z, const Tile tile, const Standard<R> how,
                                              const R* weight, const R* bias, R* u, R* y) {
  const bool by_rows = how.norm == FeatureNorm::layer, by_columns = how.norm == FeatureNorm::batch;
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    const Vec<R> scale = load(weight + column, part), shift = load(bias + column, part);
    const Vec<R> mean = by_columns ? load(how.mean + column, part) : Vec<R>{};
    const Vec<R> inverse = by_columns ? load(how.inverse + column, part) : Vec<R>{} + 1;
    each_row([&](int64_t row, int64_t at) BIFURDGL_LAMBDA {
      const Vec<R> given = load(streamed(z + at), part);
      const Vec<R> unit =
          by_rows ? (given - how.mean[row]) * how.inverse[row] : (given - mean) * inverse;
      if (u) store(u + at, unit, part);
      store(y + at, unit * scale + shift, part);
    });
  });
}

// Adds the columns of dy * u to `sums`, and behind them those of dy = d * slopes.
// Then out = dy, times `weight` if there is one.
template <class T, class Out>
__attribute__((noinline)) void norm_grads_tile(const StateGrad<T> d, const Tile tile,
                                               const Real<T>* slopes, const Real<T>* u,
                                               const Real<T>* weight, Real<T>* sums, Out* out) {
  using R = Real<T>;
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    const Vec<R> scale = weight ? load(weight + column, part) : Vec<R>{} + 1;
    Vec<R> products{}, sum{};
    each_row([&](int64_t, int64_t at) BIFURDGL_LAMBDA {
      const Vec<R> dy = rounded<Out>(d.at(at, part) * load(slopes + at, part));
      products += dy * load(u + at, part);
      sum += dy;
      store(streamed(out + at), dy * scale, part);
    });
    add_to(sums + column, products, part);
    add_to(sums + tile.width + column, sum, part);
  });
}

// dz from du, for LayerNorm if it has the rows' `inverse`. `means` has room for two in each row.
template <class T>
__attribute__((noinline)) void return_rows(const Real<T>* du, const Real<T>* u, const Tile tile,
                                           const Real<T>* inverse, Real<T>* means,
                                           const Delivery<T> delivery) {
  using R = Real<T>;
  R* const along_u = means + tile.rows;
  if (inverse) {
    row_means(tile, means,
              [&](int64_t, int64_t at, auto part) BIFURDGL_LAMBDA { return load(du + at, part); });
    row_means(tile, along_u, [&](int64_t, int64_t at, auto part) BIFURDGL_LAMBDA {
      return load(du + at, part) * load(u + at, part);
    });
  }
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    delivery.strip(column, part, each_row, [&](int64_t row, int64_t at) BIFURDGL_LAMBDA {
      const Vec<R> grad = load(du + at, part);
      if (!inverse) return grad;
      return (grad - means[row] - along_u[row] * load(u + at, part)) * inverse[row];
    });
  });
}

template <class T>
__attribute__((noinline)) void return_columns(const BatchNormHop<T>& hop, const Tile tile,
                                              const Real<T>* inverse, const Delivery<T> delivery) {
  using R = Real<T>;
  const T* const z = tile.in(hop.pre);
  const R share = R(1) / R(hop.rows);
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    const Vec<R> mean = load(hop.moments + column, part), own = load(inverse + column, part);
    const Vec<R> scale = load(hop.norm_weight + column, part) * own;
    const Vec<R> along_one = load(hop.norm_bias_grad + column, part) * share;
    const Vec<R> along_z = load(hop.norm_weight_grad + column, part) * share * own;
    delivery.strip(column, part, each_row, [&](int64_t, int64_t at) BIFURDGL_LAMBDA {
      const Vec<R> centred = load(streamed(z + at), part) - mean;
      return (load(delivery.out + at, part) - along_one - centred * along_z) * scale;
    });
  });
}

}  // namespace
}  // namespace bifurdgl::cpu
