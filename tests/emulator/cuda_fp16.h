// CUDA's float16 conversions, on the compiler's own type.
#pragma once

using __half = _Float16;
struct __half2 {
  __half low, high;
};

inline float __half2float(__half x) { return x; }
inline __half2 __floats2half2_rn(float low, float high) { return {__half(low), __half(high)}; }
inline __half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(__half, bits); }
