// What a tensor core computes for a warp, with the fragments laid out as the PTX manual has them.
#pragma once

#include <cmath>

#include "cuda_runtime.h"

namespace emulator {

// Number `half` of a word. TF32 ignores a float's last 13 bits.
inline double number_in(unsigned word, int half, Format format) {
  const auto bits = static_cast<unsigned short>(word >> 16 * half);
  if (format == Format::float16) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, format == Format::tf32 ? word & ~0x1fffu : unsigned(bits) << 16);
}

inline float towards_zero(double x) {
  const auto nearest = float(x);
  const bool is_beyond = std::abs(nearest) > std::abs(x) && !std::isinf(nearest);
  return is_beyond ? __builtin_bit_cast(float, __builtin_bit_cast(unsigned, nearest) - 1) : nearest;
}

// Products are exact, and their sum is rounded towards zero.
inline void multiply_in_warp(Format format, Fragments* const (&lanes)[32]) {
  const int per_word = format == Format::tf32 ? 1 : 2, depth = 8 * per_word;
  double left[16][16], right[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& own = *lanes[lane];
    for (int i = 0; i < 2 * per_word; ++i) {
      const int word = i / per_word, half = i % per_word;
      const int k = (lane % 4 + 4 * word) * per_word + half;
      left[lane / 4][k] = number_in(own.top[word], half, format);
      left[lane / 4 + 8][k] = number_in(own.bottom[word], half, format);
      right[lane / 4][k] = number_in(own.right[word], half, format);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const double *row = left[lane / 4 + i / 2 * 8], *column = right[lane % 4 * 2 + i % 2];
      double sum = lanes[lane]->sum[i];
      for (int k = 0; k < depth; ++k) sum += row[k] * column[k];
      lanes[lane]->sum[i] = towards_zero(sum);
    }
  }
}

}  // namespace emulator
