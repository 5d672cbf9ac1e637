// The CUDA runtime, as a call uses it. Nothing here allocates, copies or waits for the device.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <stdexcept>
#include <string>

#include "../calls.h"

namespace bifurdgl::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall bifurdgl with this GPU's architecture in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

inline int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

struct Grid {
  int64_t blocks;
  int threads, shared_bytes;
};

// Makes the call's device current for as long as it lives, and launches on the call's stream.
class Device {
 public:
  const Launch& call;
  const int cache_bytes;

  explicit Device(const Launch& call)
      : call(call), cache_bytes(attribute(cudaDevAttrL2CacheSize, call.device)) {
    check(cudaGetDevice(&previous_), "read the current device");
    if (previous_ != call.device) check(cudaSetDevice(call.device), "select the device");
  }
  ~Device() {
    if (previous_ != call.device) cudaSetDevice(previous_);
  }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // From now on, each launch starts only when all before it are complete.
  void stop_overlapping() { overlaps_ = false; }

  template <auto kernel, class... Arguments>
  void launch(Grid grid, const Arguments&... arguments) {
    if (grid.blocks == 0) return;
    if (grid.blocks > INT_MAX) throw std::runtime_error("the call needs over 2^31 CUDA blocks");
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(unsigned(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = static_cast<cudaStream_t>(call.stream);
    config.attrs = &early;
    // A call's first launch may not start early, as torch may still be writing its parameters.
    config.numAttrs = prepare<kernel>() == Start::early && has_launched_ && overlaps_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
    has_launched_ = true;
  }

 private:
  enum class Start { unknown, in_turn, early };

  // Raising the limit can wait for copies in flight, so it is done once per kernel and device.
  template <auto kernel>
  Start prepare() const {
    constexpr int remembered = 64;
    static std::atomic<Start> known[remembered];
    Start start = call.device < remembered ? known[call.device].load() : Start::unknown;
    if (start != Start::unknown) return start;
    const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, call.device);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
          "raise a kernel's shared memory");
    cudaFuncAttributes code{};
    check(cudaFuncGetAttributes(&code, kernel), "query a kernel");
    // A new GPU can run code built for an old one, which would not wait for the previous launch.
    start = code.ptxVersion >= 90 ? Start::early : Start::in_turn;
    if (call.device < remembered) known[call.device] = start;
    return start;
  }

  int previous_ = 0;
  bool has_launched_ = false, overlaps_ = true;
};

}  // namespace bifurdgl::cuda
