// The stages of the general layer that have a parameter or a sum for each column.
//
// They go down a few rows of one vector of columns at a time, which keeps both in registers.
// Addresses are those of the tile's first row.
#pragma once

#include "../general_hop.h"
#include "elementwise.h"

namespace bifurdgl::cpu {
namespace {

// Rows [row, row + rows) of matrices that are `width` wide.
struct Tile {
  int64_t row, rows, width;

  Span span() const { return {row * width, rows * width}; }
  template <class T>
  T* in(T* matrix) const {
    return advance(matrix, span());
  }
};

// Calls body(column, part, each_row), where each_row(f) calls f(row, offset) down the strip.
template <class R, class Body>
BIFURDGL_INLINE void for_each_strip(const Tile tile, Body body) {
  // Few enough rows that their cache lines last until the next vector of columns.
  const int64_t height = std::max<int64_t>(4, 768 / tile.width);
  for (int64_t top = 0; top < tile.rows; top += height) {
    const int64_t bottom = std::min(top + height, tile.rows);
    for_each_vector<R>(tile.width, [&](int64_t column, auto part) BIFURDGL_LAMBDA {
      body(column, part, [&](auto step) BIFURDGL_LAMBDA {
        int64_t at = top * tile.width + column;
        for (int64_t row = top; row < bottom; ++row, at += tile.width) step(row, at);
      });
    });
  }
}

// `place`, once the same place a strip or so later has been asked for. The processor does not
// foresee a strip's order by itself. Prefetching past the end of a matrix is harmless.
template <class T>
BIFURDGL_INLINE T* streamed(T* place) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(place) + 1024 * sizeof(T)));
  return place;
}

template <class R, class Part>
BIFURDGL_INLINE Vec<R> factors(Scale<R> scale, bool by_channel, int64_t column, Part part) {
  if (by_channel && scale.factor) return scale.constant * load(scale.factor + column, part);
  return Vec<R>{} + scale.value();
}

template <class R, class Part>
BIFURDGL_INLINE void add_to(R* total, Vec<R> v, Part part) {
  store(total, load(total, part) + v, part);
}

// z into `values`, which holds the gathered rows, and into hop.pre.
template <class T>
__attribute__((noinline)) void mix_tile(const MixHop<T>& hop, const Tile tile, Real<T>* values) {
  using R = Real<T>;
  const Sum<T>& sum = hop.sum;
  const auto counted = [&](const Term<T>& term) {
    return hop.by_channel || term.counts() ? tile.in(term.data) : nullptr;
  };
  const bool gathers = sum.gathered.data;
  const T *const first = counted(sum.added[0]), *const second = counted(sum.added[1]);
  const T* const field = tile.in(hop.field);
  T* const pre = tile.in(hop.pre);
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    const Vec<R> gathered_scale = factors(sum.gathered.scale, hop.by_channel, column, part);
    const Vec<R> first_scale = factors(sum.added[0].scale, hop.by_channel, column, part);
    const Vec<R> second_scale = factors(sum.added[1].scale, hop.by_channel, column, part);
    const Vec<R> bias = hop.bias ? load(hop.bias + column, part) : Vec<R>{};
    each_row([&](int64_t, int64_t at) BIFURDGL_LAMBDA {
      Vec<R> z = bias;
      if (gathers) z += gathered_scale * load(values + at, part);
      if (first) z += first_scale * load(streamed(first + at), part);
      if (second) z += second_scale * load(streamed(second + at), part);
      if (field) z += load(streamed(field + at), part);
      if (pre) store(streamed(pre + at), z, part);
      store(values + at, rounded<T>(z), part);
    });
  });
}

// Adds G_k's share to s in `values`, and <v, G_k> to each column of `dots`, for every k.
template <class T>
__attribute__((noinline)) void filter_tile(const FilterGrads<T>& filter, const Tile tile,
                                           const Real<T>* v, Real<T>* values, Real<T>* dots) {
  using R = Real<T>;
  const bool gathers = filter.sum.gathered.data;
  const T* const added = tile.in(filter.sum.added[0].data);
  const R lead = filter.sum.gathered.scale.value(), lag = filter.sum.added[0].scale.value();
  const int64_t order = filter.order, stride = filter.by_channel ? tile.width : 1;
  for_each_strip<R>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    const auto theta = [&](int64_t k) BIFURDGL_LAMBDA {
      const Scale<R> scale{1, filter.coeffs ? filter.coeffs + k * stride : nullptr};
      return factors(scale, filter.by_channel, column, part);
    };
    Vec<R> scale = theta(order), dot{};
    each_row([&](int64_t, int64_t at) BIFURDGL_LAMBDA {
      Vec<R> g = gathers ? lead * load(values + at, part) : Vec<R>{};
      if (added) g += lag * load(streamed(added + at), part);
      if (dots) dot += g * load(v + at, part);
      store(values + at, scale * g, part);
    });
    if (dots) add_to(dots + order * tile.width + column, dot, part);
    for (int64_t k = 0; filter.coeffs && k < order; ++k) {
      const T* const earlier = tile.in(filter.earlier(k));
      scale = theta(k), dot = Vec<R>{};
      each_row([&](int64_t, int64_t at) BIFURDGL_LAMBDA {
        const Vec<R> g = load(streamed(earlier + at), part);
        if (dots) dot += g * load(v + at, part);
        add_to(values + at, scale * g, part);
      });
      if (dots) add_to(dots + k * tile.width + column, dot, part);
    }
  });
}

// A tile's share of MixGrads.
template <class T>
struct Delivery {
  using R = Real<T>;
  T* out;
  R *field_grad, *bias_sums;
  bool accumulates;

  Delivery(const MixGrads<T>& grads, Tile tile, R* sums)
      : out(tile.in(grads.out)),
        field_grad(tile.in(grads.field_grad)),
        bias_sums(grads.bias_grad ? sums : nullptr),
        accumulates(grads.field_accumulates) {}

  // Delivers dz(row, offset) down one strip.
  template <class Part, class EachRow, class Gradient>
  BIFURDGL_INLINE void strip(int64_t column, Part part, EachRow each_row, Gradient dz) const {
    Vec<R> sum{};
    each_row([&](int64_t row, int64_t at) BIFURDGL_LAMBDA {
      const Vec<R> grad = dz(row, at);
      store(streamed(out + at), grad, part);
      sum += grad;
      if (!field_grad) return;
      accumulates ? add_to(streamed(field_grad + at), grad, part)
                  : store(streamed(field_grad + at), grad, part);
    });
    if (bias_sums) add_to(bias_sums + column, sum, part);
  }
};

// The d of a ReturnHop, which goes to its state_grad too.
template <class T>
struct StateGrad {
  using R = Real<T>;
  const R* dx;
  const T *carried, *arriving;
  T* out;
  R keep;

  StateGrad(const ReturnHop<T>& hop, Tile tile, const R* dx)
      : dx(dx),
        carried(tile.in(hop.carried)),
        arriving(tile.in(hop.arriving)),
        out(tile.in(hop.state_grad)),
        keep(hop.update.keep) {}

  template <class Part>
  BIFURDGL_INLINE Vec<R> at(int64_t i, Part part) const {
    Vec<R> d = dx ? load(dx + i, part) : Vec<R>{};
    if (carried) d += keep * load(streamed(carried + i), part);
    if (arriving) d += load(streamed(arriving + i), part);
    if (out) store(out + i, d, part);
    return d;
  }
};

// dz = d * slopes, for a layer without a norm.
template <class T>
__attribute__((noinline)) void return_tile(const StateGrad<T> d, const Tile tile,
                                           const Real<T>* slopes, const Delivery<T> delivery) {
  for_each_strip<Real<T>>(tile, [&](int64_t column, auto part, auto each_row) BIFURDGL_LAMBDA {
    delivery.strip(column, part, each_row, [&](int64_t, int64_t at) BIFURDGL_LAMBDA {
      return d.at(at, part) * load(slopes + at, part);
    });
  });
}

}  // namespace
}  // namespace bifurdgl::cpu
