// The row-aligned stages of a hop. A tile's rows are contiguous, so each is one flat loop.
#pragma once

#include "simd.h"

namespace bifurdgl::cpu {
namespace {

// Elements [first, first + count) of a feature matrix.
struct Span {
  int64_t first, count;
};

template <class T>
T* advance(T* data, Span span) {
  return data ? data + span.first : nullptr;
}

// A Sum over one tile, whose gathered rows are in `tile`.
template <class T>
struct TileSum {
  using R = Real<T>;
  const R* gathered;
  const T *first, *second;
  R gathered_scale, first_scale, second_scale;

  TileSum(const Sum<T>& sum, const R* tile, Span span)
      : gathered(sum.gathered.data ? tile : nullptr),
        first(sum.added[0].counts() ? sum.added[0].data + span.first : nullptr),
        second(sum.added[1].counts() ? sum.added[1].data + span.first : nullptr),
        gathered_scale(sum.gathered.scale.value()),
        first_scale(sum.added[0].scale.value()),
        second_scale(sum.added[1].scale.value()) {}

  template <class Part>
  BIFURDGL_INLINE Vec<R> at(int64_t i, Part part) const {
    Vec<R> t{};
    if (gathered) t = gathered_scale * load(gathered + i, part);
    if (first) t += first_scale * load(first + i, part);
    if (second) t += second_scale * load(second + i, part);
    return t;
  }
};

// Where each element of some rows lies in the caller's numbering. Writes up to a vector more.
inline void list_positions(const Dropout& dropout, Range rows, int64_t width, uint32_t* positions) {
  Words steps;
  for (int lane = 0; lane < lanes<uint32_t>; ++lane) steps[lane] = lane;
  for (int64_t row = rows.begin; row < rows.end; ++row, positions += width) {
    const int64_t start = (dropout.row_ids ? dropout.row_ids[row] : row) * width;
    for (int64_t i = 0; i < width; i += lanes<uint32_t>) {
      store_raw(positions + i, steps + uint32_t(start + i), Whole{});
    }
  }
}

// Dropout's factor, 0 or 1 / (1 - p), over one tile.
template <class R>
struct TileMask {
  using Positions = typename VectorOf<uint32_t, lanes<R>>::type;
  bool active;
  std::uint64_t key;
  uint32_t threshold;
  R scale;
  const uint32_t* positions;

  TileMask(const Dropout& dropout, Range rows, int64_t width, uint32_t* positions)
      : active(dropout.seed),
        key(active ? dropout_key(dropout) : 0),
        threshold(dropout.threshold),
        scale(dropout.scale),
        positions(positions) {
    if (active) list_positions(dropout, rows, width, positions);
  }

  BIFURDGL_INLINE Vec<R> at(int64_t i) const {
    const auto hash = dropout_hash(load_raw<Positions>(positions + i, Whole{}), key);
    return __builtin_convertvector(hash >= threshold, Vec<R>) * -scale;
  }
};

// pre = t + bias, and f(pre) into `tile` for a hop with a weight, else into hop.out.
template <Activation A, class T>
__attribute__((noinline)) void forward_tile(const ForwardHop<T>& hop, Span span,
                                            const TileMask<Real<T>> mask, const Real<T>* bias_tile,
                                            Real<T>* tile) {
  using R = Real<T>;
  const TileSum<T> sum(hop.sum, tile, span);
  T* const pre = advance(hop.pre, span);
  T* const out = hop.weight ? nullptr : hop.out + span.first;
  for_each_vector<R>(span.count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
    Vec<R> z = sum.at(i, part), x, slope;
    if (bias_tile) z += load(bias_tile + i, part);
    if (pre) store(pre + i, z, part);
    activate<A, Simd<R>>(z, x, slope);
    if (mask.active) x *= mask.at(i);
    out ? store(out + i, x, part) : store(tile + i, x);
  });
}

struct InnerProducts {
  double coeff = 0, carried[2] = {};
};

// Everything in a BackwardHop up to s, which goes into `out` if there is one, else into `tile`.
template <class T>
__attribute__((noinline)) void backward_tile(const BackwardHop<T>& hop, Span span,
                                             InnerProducts& products, Real<T>* bias_tile,
                                             Real<T>* tile, T* out) {
  using R = Real<T>;
  const TileSum<T> sum(hop.sum, tile, span);
  T* const basis = advance(hop.basis, span);
  const T* const projected = advance(hop.projected, span);
  const bool carries_first = hop.carried[0].counts(), carries_second = hop.carried[1].counts();
  const T* const first = advance(hop.carried[0].data, span);
  const T* const second = advance(hop.carried[1].data, span);
  const R coeff = hop.coeff.value();
  const R first_scale = hop.carried[0].scale.value(), second_scale = hop.carried[1].scale.value();
  Vec<R> coeff_dot{}, first_dot{}, second_dot{};
  for_each_vector<R>(span.count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
    const Vec<R> t = sum.at(i, part), a = first ? load(first + i, part) : Vec<R>{};
    const Vec<R> b = second ? load(second + i, part) : Vec<R>{};
    if (basis) store(basis + i, t, part);
    if (projected) {
      const Vec<R> v = load(projected + i, part);
      coeff_dot += v * t;
      first_dot += v * a;
      second_dot += v * b;
    }
    if (bias_tile) store(bias_tile + i, load(bias_tile + i) + a);
    Vec<R> s = coeff * t;
    if (carries_first) s += first_scale * a;
    if (carries_second) s += second_scale * b;
    out ? store(out + i, s, part) : store(tile + i, s);
  });
  products.coeff += sum_lanes(coeff_dot);
  products.carried[0] += sum_lanes(first_dot);
  products.carried[1] += sum_lanes(second_dot);
}

// grad * f'(input), for a hop that does no more. It goes to each place that is given, and is added
// to `bias_tile`.
template <Activation A, class T>
__attribute__((noinline)) void pull_back_tile(const BackwardHop<T>& hop, Span span,
                                              const TileMask<Real<T>> mask, Real<T>* bias_tile,
                                              Real<T>* tile, T* out) {
  using R = Real<T>;
  const T *const grad = hop.sum.added[0].data + span.first, *const input = hop.input + span.first;
  for_each_vector<R>(span.count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
    Vec<R> x, slope;
    activate<A, Simd<R>>(load(input + i, part), x, slope);
    if (mask.active) slope *= mask.at(i);
    const Vec<R> result = load(grad + i, part) * slope;
    if (out) store(out + i, result, part);
    if (tile) store(tile + i, result);
    if (bias_tile) store(bias_tile + i, load(bias_tile + i) + result);
  });
}

// values = f(input), slopes = f'(input)
template <Activation A, class T>
__attribute__((noinline)) void linearize_tile(const T* input, const TileMask<Real<T>> mask,
                                              Span span, Real<T>* values, Real<T>* slopes) {
  using R = Real<T>;
  for_each_vector<R>(span.count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
    Vec<R> x, slope;
    activate<A, Simd<R>>(load(input + span.first + i, part), x, slope);
    if (mask.active) {
      const Vec<R> factor = mask.at(i);
      x *= factor;
      slope *= factor;
    }
    store(values + i, x);
    store(slopes + i, slope);
  });
}

// out = tile, times `factor` if there is one
template <class T>
void write_tile(const Real<T>* tile, const Real<T>* factor, int64_t count, T* out) {
  for_each_vector<Real<T>>(count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
    const auto v = load(tile + i, part);
    store(out + i, factor ? v * load(factor + i, part) : v, part);
  });
}

}  // namespace
}  // namespace bifurdgl::cpu
