// The part of CUDA that csrc/cuda uses, for a host compiler. runtime.cpp runs the kernels.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>

#define CUDART_VERSION 13000
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidDevice,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle,
  cudaErrorNoKernelImageForDevice,
};
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrL2CacheSize };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
};

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

extern char shared_memory[];

// Where in the source a thread waits. Threads meet only if they wait at the same place.
struct Site {
  const char* file;
  int line;
};

void barrier(Site site);
void shuffle_xor(unsigned mask, void* value, size_t bytes, int distance, Site site);

// One thread's share of a tensor core's operands, each of which is `format` in whole words.
enum class Format { tf32, float16, bfloat16 };
struct Fragments {
  unsigned top[2], bottom[2], right[2];
  float sum[4];
};
void multiply_add(Format format, Fragments& fragments, Site site);

void start_copy(void* to, const void* from, size_t bytes);
void finish_copies();
void admit_next_launch();
void await_previous_launch();
void read_earlier_results();
// Whether the environment's PLANTED_FAULT names this one of test_emulator.py's faults.
bool is_planted(const char* fault);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int value) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), value);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = 90;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters are limited to 4 KB");
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          [&] { kernel(arguments...); });
}

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::barrier({file, line});
}

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance, const char* file = __builtin_FILE(),
                      int line = __builtin_LINE()) {
  emulator::shuffle_xor(mask, &value, sizeof value, distance, {file, line});
  return value;
}

inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
