// Sends each call to the backend for its dtype.
#include "backend.h"

#include "device.cuh"
#include "launcher.h"

namespace bifurdgl::cuda {
namespace {

template <class Call, Entry<Call> Backend::* member>
struct ByDtype {
  static Entry<Call> typed(const Call& call) {
    Dtype dtype;
    if constexpr (std::is_same_v<Call, ForwardCall> || std::is_same_v<Call, BackwardCall>) {
      dtype = call.stack.dtype;
    } else {
      dtype = call.dtype;
    }
    return with_dtype(dtype, [](auto type) { return typed_backend<decltype(type)>().*member; });
  }
  static int64_t scratch_bytes(const Call& call, int workers) {
    return typed(call).scratch_bytes(call, workers);
  }
  static void run(const Call& call, const Launch& launch) { typed(call).run(call, launch); }
  static constexpr Entry<Call> entry{scratch_bytes, run};
};

}  // namespace

Limits limits(int device) {
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  // Longer tiles would leave a small shared memory no room for the widest weight's operands.
  const int tile_entries = shared_bytes >= 128 * 1024 ? 1536 : 1024;
  return {shared_bytes, attribute(cudaDevAttrL2CacheSize, device), tile_entries};
}

std::pair<int, int> versions() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "read the driver's version");
  return {CUDART_VERSION, driver};
}

int fused_width(Dtype dtype, int device) {
  return with_dtype(dtype,
                    [&](auto type) { return typed_fused_width<decltype(type)>(limits(device)); });
}

const Backend& backend() {
  static constexpr Backend backend{
      ByDtype<HopCall, &Backend::hop>::entry,
      ByDtype<EdgeDotCall, &Backend::edge_dot>::entry,
      ByDtype<ForwardCall, &Backend::forward>::entry,
      ByDtype<BackwardCall, &Backend::backward>::entry,
  };
  return backend;
}

}  // namespace bifurdgl::cuda
