// 16 bytes of a row, which is what a thread loads, computes and stores at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../activation.h"
#include "instructions.cuh"

namespace bifurdgl::cuda {

template <class I>
BIFURDGL_INLINE constexpr I least(I a, I b) {
  return a < b ? a : b;
}
template <class I>
BIFURDGL_INLINE constexpr I greatest(I a, I b) {
  return a < b ? b : a;
}
template <class I>
BIFURDGL_INLINE constexpr I ceil_div(I a, int b) {
  return (a + b - 1) / b;
}

template <class To, class From>
BIFURDGL_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The same word, of which the compiler knows nothing, and so cannot move or redo the computation.
template <class Word>
BIFURDGL_DEVICE Word opaque(Word word) {
  asm volatile("" : "+r"(word));
  return word;
}

template <class T>
inline constexpr int pack_size = 16 / sizeof(T);

// N numbers to compute with.
template <class R, int N>
struct alignas(least<size_t>(16, (N & -N) * sizeof(R))) Numbers {
  R at[N];

  BIFURDGL_DEVICE const R& operator[](int i) const { return at[i]; }
};

// The numbers of one pack.
template <class T>
using Wide = Numbers<Real<T>, pack_size<T>>;

// N numbers as they are stored. Whole words keep two of half precision in one register.
template <class T, int N = pack_size<T>>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int words = N * sizeof(T) / 4;
  uint32_t word[words];

  BIFURDGL_DEVICE Real<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, Float16>) {
      return __half2float(__ushort_as_half(uint16_t(word[i / 2] >> i % 2 * 16)));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bits_as<float>(i % 2 ? word[i / 2] & 0xffff0000u : word[i / 2] << 16);
    } else {
      return bits_as<Numbers<T, N>>(*this).at[i];
    }
  }

  static BIFURDGL_DEVICE Pack of(const Numbers<Real<T>, N>& x) {
    if constexpr (sizeof(T) == 2) {
      Pack pack;
#pragma unroll
      for (int i = 0; i < words; ++i) {
        pack.word[i] = std::is_same_v<T, Float16>
                           ? bits_as<uint32_t>(__floats2half2_rn(x[2 * i], x[2 * i + 1]))
                           : bits_as<uint32_t>(__floats2bfloat162_rn(x[2 * i], x[2 * i + 1]));
      }
      return pack;
    } else {
      return bits_as<Pack>(x);
    }
  }
};

// sum += scale * x
template <class R, int N, class X>
BIFURDGL_DEVICE void add_scaled(Numbers<R, N>& sum, R scale, const X& x) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum.at[i] += scale * x[i];
}

template <class R, int M, int N, class X>
BIFURDGL_DEVICE void add_scaled(Numbers<Numbers<R, M>, N>& sums, R scale, const X& x) {
#pragma unroll
  for (int r = 0; r < N; ++r) add_scaled(sums.at[r], scale, x[r]);
}

template <class T, class Y>
BIFURDGL_DEVICE Real<T> dot(const Pack<T>& x, const Y& y) {
  Real<T> sum = 0;
#pragma unroll
  for (int i = 0; i < pack_size<T>; ++i) sum += x[i] * y[i];
  return sum;
}

template <class T, int N, class Y>
BIFURDGL_DEVICE Real<T> dot(const Numbers<Pack<T>, N>& x, const Y& y) {
  Real<T> sum = 0;
#pragma unroll
  for (int r = 0; r < N; ++r) sum += dot(x[r], y[r]);
  return sum;
}

template <class R, int N>
BIFURDGL_DEVICE Numbers<R, N> times(Numbers<R, N> x, const Numbers<R, N>& y) {
#pragma unroll
  for (int i = 0; i < N; ++i) x.at[i] *= y[i];
  return x;
}

// Whether rows of `width` features of type T are whole packs, and each matrix starts on one.
template <class T, class... Matrix>
BIFURDGL_INLINE bool are_packed(int64_t width, const Matrix*... matrices) {
  return width % pack_size<T> == 0 && (reinterpret_cast<std::uintptr_t>(matrices) | ...) % 16 == 0;
}

// `count` numbers remain in the row at `from`, and the rest of the pack is zero. `packed` promises
// that the pack is whole and aligned.
template <bool packed, Use use, class T>
BIFURDGL_DEVICE Pack<T> load_pack(const T* from, int count) {
  Pack<T> pack{};
  if constexpr (packed) {
    load_words<use>(pack.word, from);
  } else if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      if (i < count) pack.word[i / 2] |= uint32_t(from[i].bits) << i % 2 * 16;
    }
  } else {
    Wide<T> numbers{};
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      if (i < count) numbers.at[i] = from[i];
    }
    pack = Pack<T>::of(numbers);
  }
  return pack;
}

// One pack's position in row-major matrices of a given width. It may lie outside them.
template <class T, bool packed>
struct Place {
  int64_t offset;
  int count;  // the numbers left in the row, if any

  Place() = default;
  BIFURDGL_DEVICE Place(int row, int column, int width, bool inside = true)
      : offset(std::uint64_t(uint32_t(row)) * uint32_t(width) + uint32_t(column)),
        count(inside ? width - column : 0) {}

  template <Use use = Use::normal>
  BIFURDGL_DEVICE Pack<T> load(const T* matrix) const {
    return count > 0 ? load_pack<packed, use>(matrix + offset, count) : Pack<T>{};
  }

  // The same for a parameter, which is never of half precision.
  BIFURDGL_DEVICE Wide<T> load_parameter(const Real<T>* matrix) const {
    Wide<T> numbers{};
    if (count <= 0) return numbers;
    if constexpr (packed) {
      numbers = *reinterpret_cast<const Wide<T>*>(matrix + offset);
    } else {
#pragma unroll
      for (int i = 0; i < pack_size<T>; ++i) {
        if (i < count) numbers.at[i] = matrix[offset + i];
      }
    }
    return numbers;
  }

  BIFURDGL_DEVICE void store_parameter(Real<T>* matrix, const Wide<T>& numbers) const {
    if constexpr (packed) {
      if (count > 0) *reinterpret_cast<Wide<T>*>(matrix + offset) = numbers;
    } else {
#pragma unroll
      for (int i = 0; i < pack_size<T>; ++i) {
        if (i < count) matrix[offset + i] = numbers[i];
      }
    }
  }

  template <Use use = Use::normal>
  BIFURDGL_DEVICE void store(T* matrix, const Wide<T>& numbers) const {
    if (count <= 0) return;
    const Pack<T> pack = Pack<T>::of(numbers);
    if constexpr (packed) {
      store_words<use>(matrix + offset, pack.word);
    } else {
      const auto stored = bits_as<Numbers<T, pack_size<T>>>(pack);
#pragma unroll
      for (int i = 0; i < pack_size<T>; ++i) {
        if (i < count) matrix[offset + i] = stored[i];
      }
    }
  }

  // Clears what lies outside, where an infinite factor may have made NaN of the zeros.
  BIFURDGL_DEVICE Wide<T> trim(Wide<T> numbers) const {
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      numbers.at[i] = (packed ? 0 : i) < count ? numbers[i] : 0;
    }
    return numbers;
  }
};

// A thread's packs of a tile, one from each of N rows. A stage that a hop may lack takes all of
// them behind one branch, since a lone warp waits about as long for a branch as for ten products.
template <class T, int N>
using Packs = Numbers<Pack<T>, N>;
template <class T, int N>
using Wides = Numbers<Wide<T>, N>;

template <class T, int N, bool packed>
struct Places {
  Place<T, packed> of[N];

  template <Use use = Use::normal>
  BIFURDGL_DEVICE Packs<T, N> load(const T* matrix) const {
    Packs<T, N> packs;
#pragma unroll
    for (int r = 0; r < N; ++r) packs.at[r] = of[r].template load<use>(matrix);
    return packs;
  }

  template <Use use = Use::normal>
  BIFURDGL_DEVICE void store(T* matrix, const Wides<T, N>& numbers) const {
#pragma unroll
    for (int r = 0; r < N; ++r) of[r].template store<use>(matrix, numbers[r]);
  }

  BIFURDGL_DEVICE void prefetch(const T* matrix) const {
#pragma unroll
    for (int r = 0; r < N; ++r) {
      if (of[r].count > 0) cuda::prefetch(matrix + of[r].offset);
    }
  }
};

}  // namespace bifurdgl::cuda
