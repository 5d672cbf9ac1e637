// One SIMD register, and moving features of any dtype in and out of it.
#pragma once

#include "../activation.h"
#include "team.h"

namespace bifurdgl::cpu {
namespace {

constexpr int vector_bytes = BIFURDGL_VECTOR_BYTES;
#ifdef BIFURDGL_PAIRS_FOR
constexpr bool multiplies_pairs = true;
#else
constexpr bool multiplies_pairs = false;
#endif

template <class Element, int count>
struct VectorOf {
  typedef Element type __attribute__((vector_size(sizeof(Element) * count)));
};

template <class R>
constexpr int lanes = vector_bytes / sizeof(R);
template <class R>
using Vec = typename VectorOf<R, lanes<R>>::type;
using Words = Vec<uint32_t>;
using Shorts = VectorOf<uint16_t, lanes<float>>::type;

template <class To, class From>
BIFURDGL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The `Lanes` of activation.h.
template <class R>
struct Simd {
  using Number = R;
  using Value = Vec<R>;
  using Bits = Vec<typename Scalar<R>::Bits>;

  static BIFURDGL_INLINE Bits to_bits(Value v) { return bit_cast<Bits>(v); }
  static BIFURDGL_INLINE Value from_bits(Bits bits) { return bit_cast<Value>(bits); }
  static BIFURDGL_INLINE bool any_above(Value v, R limit) {
#if BIFURDGL_VECTOR_BYTES == 64
    if constexpr (sizeof(R) == 4) {
      return _mm512_cmp_ps_mask(v, _mm512_set1_ps(limit), _CMP_GT_OQ);
    } else {
      return _mm512_cmp_pd_mask(v, _mm512_set1_pd(limit), _CMP_GT_OQ);
    }
#elif BIFURDGL_VECTOR_BYTES == 32
    return _mm256_movemask_ps(bit_cast<__m256>(v > limit));
#else
    const auto halves = bit_cast<Vec<int64_t>>(v > limit);
    return halves[0] | halves[1];
#endif
  }
  static BIFURDGL_INLINE void library_sincos(Value z, R limit, Value& s, Value& c) {
    const Pair pair = lane_by_lane(z, limit, s, c);
    s = pair.sine;
    c = pair.cosine;
  }

 private:
  struct Pair {
    Value sine, cosine;
  };
  // Out of line and by value, so that the hot loop keeps its vectors in registers.
  static __attribute__((noinline, cold)) Pair lane_by_lane(Value z, R limit, Value s, Value c) {
    for (int i = 0; i < lanes<R>; ++i) {
      if (std::abs(z[i]) <= limit) continue;
      s[i] = std::sin(z[i]);
      c[i] = std::cos(z[i]);
    }
    return {s, c};
  }
};

// How much of a vector an access covers. Lanes past `First::count` load as zero.
struct Whole {};
struct First {
  int count;
};

template <class V>
BIFURDGL_INLINE V load_raw(const void* from, Whole) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
BIFURDGL_INLINE void store_raw(void* to, V v, Whole) {
  __builtin_memcpy(to, &v, sizeof v);
}

#if BIFURDGL_VECTOR_BYTES == 32
BIFURDGL_INLINE __m256i first_words(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

template <class V>
BIFURDGL_INLINE V load_raw(const void* from, First part) {
  V v{};
  constexpr int size = sizeof v[0];
#if BIFURDGL_VECTOR_BYTES == 64
  if constexpr (size == 2) {
    return bit_cast<V>(_mm256_maskz_loadu_epi16((1u << part.count) - 1, from));
  } else {
    return bit_cast<V>(_mm512_maskz_loadu_ps((1u << part.count * size / 4) - 1, from));
  }
#elif BIFURDGL_VECTOR_BYTES == 32
  if constexpr (size > 2) {
    return bit_cast<V>(
        _mm256_maskload_ps(static_cast<const float*>(from), first_words(part.count * size / 4)));
  }
#endif
#pragma GCC unroll 8
  for (int i = 0; i < int(sizeof v / size) - 1; ++i) {
    using Element = std::decay_t<decltype(v[0])>;
    if (i < part.count)
      v[i] = load_raw<Element>(static_cast<const char*>(from) + i * size, Whole{});
  }
  return v;
}

template <class V>
BIFURDGL_INLINE void store_raw(void* to, V v, First part) {
  constexpr int size = sizeof v[0];
#if BIFURDGL_VECTOR_BYTES == 64
  if constexpr (size == 2) {
    return _mm256_mask_storeu_epi16(to, (1u << part.count) - 1, bit_cast<__m256i>(v));
  } else {
    return _mm512_mask_storeu_ps(to, (1u << part.count * size / 4) - 1, bit_cast<__m512>(v));
  }
#endif
  // AVX2's masked store is microcoded on AMD, and slower than this.
#pragma GCC unroll 8
  for (int i = 0; i < int(sizeof v / size) - 1; ++i) {
    if (i < part.count) store_raw(static_cast<char*>(to) + i * size, v[i], Whole{});
  }
}

#if BIFURDGL_VECTOR_BYTES == 64
// The all-ones masks avoid a false "uninitialized" warning from GCC 12's unmasked forms.
BIFURDGL_INLINE Words widen(Shorts v) {
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(v)));
}
BIFURDGL_INLINE Vec<float> from_float16(Shorts v) {
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(v));
}
BIFURDGL_INLINE Shorts to_float16(Vec<float> v) {
  return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}
#elif BIFURDGL_VECTOR_BYTES == 32
BIFURDGL_INLINE Words widen(Shorts v) {
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(v)));
}
BIFURDGL_INLINE Vec<float> from_float16(Shorts v) { return _mm256_cvtph_ps(bit_cast<__m128i>(v)); }
BIFURDGL_INLINE Shorts to_float16(Vec<float> v) {
  return bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#else
BIFURDGL_INLINE Words widen(Shorts v) { return __builtin_convertvector(v, Words); }
// A subnormal float16 is converted as an integer, as the kernels take subnormal floats for zero.
BIFURDGL_INLINE Vec<float> from_float16(Shorts v) {
  const Words bits = widen(v), size = bits & 0x7fff;
  const Vec<float> subnormal =
      __builtin_convertvector(bit_cast<Vec<int32_t>>(size), Vec<float>) * 0x1p-24f;
  const Words finite = size < 0x400 ? bit_cast<Words>(subnormal) : (size << 13) + (112u << 23);
  return bit_cast<Vec<float>>((size >= 0x7c00 ? finite | 0x7f800000 : finite) | bits >> 15 << 31);
}
BIFURDGL_INLINE Shorts to_float16(Vec<float> v) {
  const Words bits = bit_cast<Words>(v), size = bits & 0x7fffffff;
  // Floats just above 0.5 are spaced as subnormal float16s are, so the addition does the rounding.
  const Words subnormal = bit_cast<Words>(bit_cast<Vec<float>>(size) + 0.5f) & 0x7ff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
  return __builtin_convertvector(half | bits >> 31 << 15, Shorts);
}
#endif

// `add_pair_products` reads each lane of a and b as two bfloat16, and adds both products to `sum`.
#if defined(BIFURDGL_PAIRS_FOR) && BIFURDGL_VECTOR_BYTES == 64
BIFURDGL_INLINE Shorts to_bfloat16(Vec<float> v) { return bit_cast<Shorts>(_mm512_cvtneps_pbh(v)); }
BIFURDGL_INLINE Vec<float> add_pair_products(Vec<float> sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}
#else
BIFURDGL_INLINE Shorts to_bfloat16(Vec<float> v) {
  const Words bits = bit_cast<Words>(v);
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Words{} + 0x7fc0, Shorts);
}
// Only the tests' build runs this, to check the pairs' logic on any processor.
BIFURDGL_INLINE Vec<float> add_pair_products(Vec<float> sum, Words a, Words b) {
  sum += bit_cast<Vec<float>>(a & 0xffff0000) * bit_cast<Vec<float>>(b & 0xffff0000);
  return sum + bit_cast<Vec<float>>(a << 16) * bit_cast<Vec<float>>(b << 16);
}
#endif

template <class T, class Part = Whole>
BIFURDGL_INLINE Vec<Real<T>> load(const T* from, Part part = {}) {
  if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(load_raw<Shorts>(from, part));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<Vec<float>>(widen(load_raw<Shorts>(from, part)) << 16);
  } else {
    return load_raw<Vec<T>>(from, part);
  }
}

template <class T, class Part = Whole>
BIFURDGL_INLINE void store(T* to, Vec<Real<T>> v, Part part = {}) {
  if constexpr (std::is_same_v<T, Float16>) {
    store_raw(to, to_float16(v), part);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_raw(to, to_bfloat16(v), part);
  } else {
    store_raw(to, v, part);
  }
}

// `v` as it would be after storing it as a T.
template <class T>
BIFURDGL_INLINE Vec<Real<T>> rounded(Vec<Real<T>> v) {
  if constexpr (sizeof(T) > 2) return v;
  T stored[lanes<Real<T>>];
  store(stored, v);
  return load(stored);
}

// `v` with zeros past the part.
template <class R, class Part>
BIFURDGL_INLINE Vec<R> only(Vec<R> v, Part part) {
  return load_raw<Vec<R>>(&v, part);
}

template <class T>
constexpr bool has_masked_load = vector_bytes == 64 || (vector_bytes == 32 && sizeof(T) > 2);

template <class T>
BIFURDGL_INLINE Real<T> number(T stored) {
  if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(Shorts{stored.bits})[0];
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(uint32_t(stored.bits) << 16);
  } else {
    return stored;
  }
}

#define BIFURDGL_LAMBDA __attribute__((always_inline))

// Calls body(i, part) for each vector of `count` numbers.
template <class R, class Body>
BIFURDGL_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + lanes<R> <= count; i += lanes<R>) body(i, Whole{});
  if (i < count) body(i, First{int(count - i)});
}

// Calls body(std::integral_constant<int, count>{}), for a count from 1 to `most`.
template <int most, class Body>
BIFURDGL_INLINE void with_count(int64_t count, Body body) {
  if constexpr (most > 1) {
    if (count < most) return with_count<most - 1>(count, body);
  }
  body(std::integral_constant<int, most>{});
}

template <class V>
BIFURDGL_INLINE auto sum_lanes(V v) {
  constexpr int count = sizeof v / sizeof v[0];
  if constexpr (count == 2) {
    return v[0] + v[1];
  } else {
    using Half = typename VectorOf<std::decay_t<decltype(v[0])>, count / 2>::type;
    Half halves[2];
    __builtin_memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

}  // namespace
}  // namespace bifurdgl::cpu
