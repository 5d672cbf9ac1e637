// CUDA's rounding to bfloat16: to nearest, ties to even.
#pragma once

struct __nv_bfloat162 {
  unsigned short bits[2];
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  const auto rounded = [](float x) -> unsigned short {
    const auto bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return {{rounded(low), rounded(high)}};
}
