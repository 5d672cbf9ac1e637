// f(z) = dropout(phi(z)) and its slope, for a thread's packs of a tile.
#pragma once

#include "pack.cuh"

namespace bifurdgl::cuda {

template <class T, int N>
struct Activated {
  Wides<T, N> value, slope;

  static constexpr int count = N * pack_size<T>;
  static BIFURDGL_DEVICE Real<T>& number(Wides<T, N>& all, int i) {
    return all.at[i / pack_size<T>].at[i % pack_size<T>];
  }
};

// Lanes for arguments known to be small, so that no branch parts a thread's polynomials.
template <class R>
struct SmallScalar : Scalar<R> {
  static BIFURDGL_INLINE bool any_above(R, R) { return false; }
};

// These two replace f.value, which holds z, and set f.slope.
template <Activation A, class T, int N>
BIFURDGL_DEVICE void activate_small(Activated<T, N>& f) {
#pragma unroll
  for (int i = 0; i < f.count; ++i) {
    Real<T>& value = f.number(f.value, i);
    activate<A, SmallScalar<Real<T>>>(value, value, f.number(f.slope, i));
  }
}

// The library's sine is long, so the numbers take turns in one copy of it.
template <class T, int N>
BIFURDGL_DEVICE void sine_of_any_size(Activated<T, N>& f) {
  constexpr int last = Activated<T, N>::count - 1;
#pragma unroll 1
  for (int turn = 0; turn <= last; ++turn) {
    const Real<T> z = f.number(f.value, 0);
#pragma unroll
    for (int i = 0; i < last; ++i) {
      f.number(f.value, i) = f.number(f.value, i + 1);
      f.number(f.slope, i) = f.number(f.slope, i + 1);
    }
    activate<Activation::sin, Scalar<Real<T>>>(z, f.number(f.value, last), f.number(f.slope, last));
  }
}

template <class T, int N, bool packed, class Z>
BIFURDGL_DEVICE Activated<T, N> activate_rows(const Nonlinearity& how, const Z& z,
                                              const Places<T, N, packed>& places) {
  using R = Real<T>;
  Activated<T, N> f;
  R largest = 0;
#pragma unroll
  for (int i = 0; i < f.count; ++i) {
    f.number(f.value, i) = z[i / pack_size<T>][i % pack_size<T>];
    f.number(f.slope, i) = 1;
  }
  if (how.activation == Activation::sin) {
#pragma unroll
    for (int i = 0; i < f.count; ++i) largest = std::fmax(largest, std::abs(f.number(f.value, i)));
    if (__builtin_expect(largest > Format<R>::sine_limit, 0)) {
      sine_of_any_size(f);
    } else {
      activate_small<Activation::sin>(f);
    }
  } else if (how.activation != Activation::none) {
    with_activation(how.activation, [&](auto tag) {
      if constexpr (decltype(tag)::value != Activation::sin)
        activate_small<decltype(tag)::value>(f);
    });
  }
  if (how.dropout.seed) {
    const std::uint64_t key = dropout_key(how.dropout);
#pragma unroll
    for (int i = 0; i < f.count; ++i) {
      const auto position = uint32_t(places.of[i / pack_size<T>].offset + i % pack_size<T>);
      const R scale =
          dropout_hash(position, key) >= how.dropout.threshold ? R(how.dropout.scale) : 0;
      f.number(f.value, i) *= scale;
      f.number(f.slope, i) *= scale;
    }
  }
  return f;
}

}  // namespace bifurdgl::cuda
