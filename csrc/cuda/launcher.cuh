// Turns each hop of a call into a launch. Nothing here allocates, copies or waits for the device.
#pragma once

#include <atomic>
#include <climits>
#include <stdexcept>
#include <string>

#include "../stack.h"
#include "backend.h"
#include "kernels.cuh"
#include "launcher.h"

namespace bifurdgl::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall bifurdgl with this GPU's architecture in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

// Makes the call's device current for as long as it lives, and launches on the call's stream.
class Device {
 public:
  explicit Device(const Launch& launch) : launch_(launch) {
    check(cudaDeviceGetAttribute(&shared_limit_, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                 launch.device),
          "query the device");
    check(cudaGetDevice(&previous_), "read the current device");
    if (previous_ != launch.device) check(cudaSetDevice(launch.device), "select the device");
  }
  ~Device() {
    if (previous_ != launch_.device) cudaSetDevice(previous_);
  }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  int shared_limit() const { return shared_limit_; }

  template <auto kernel, class... Arguments>
  void launch(int64_t blocks, int shared_bytes, const Arguments&... arguments) const {
    if (blocks == 0) return;
    if (blocks > INT_MAX) throw std::runtime_error("the call needs more than 2^31 CUDA blocks");
    // Raising the limit can wait for copies in flight, so it is done once per kernel and device.
    static std::atomic<std::uint64_t> raised{0};
    const std::uint64_t bit = launch_.device < 64 ? 1ull << launch_.device : 0;
    if (shared_bytes > default_shared_limit && !(raised & bit)) {
      check(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit_),
          "raise a kernel's shared memory");
      raised |= bit;
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(unsigned(blocks));
    config.blockDim = dim3(block_size);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(launch_.stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }

 private:
  static constexpr int default_shared_limit = 48 * 1024;

  const Launch& launch_;
  int previous_ = 0, shared_limit_ = 0;
};

// Csr::schedule_size holds the count of tiles in its low half, and that of segments in its high
// one.
struct Schedule {
  const Tile* records;
  int tiles, segments;

  explicit Schedule(const Csr& matrix)
      : records(reinterpret_cast<const Tile*>(matrix.schedule)),
        tiles(int(matrix.schedule_size & INT_MAX)),
        segments(int(matrix.schedule_size >> 32)) {
    if (!records) throw std::runtime_error("a matrix needs a schedule to run on CUDA, got none");
  }
};

// Kernels count columns in an int.
inline void check_width(int64_t width) {
  if (width <= INT_MAX / 2) return;
  throw std::runtime_error("features are under 2^30 wide on CUDA, got " + std::to_string(width));
}

template <class... Matrix>
bool all_packed(int64_t width, const Matrix*... matrices) {
  return (is_packed(matrices, width) && ...);
}
template <class T>
bool all_packed(const ForwardHop<T>& hop) {
  const Sum<T>& sum = hop.sum;
  return all_packed(sum.width, sum.gathered.data, sum.added[0].data, sum.added[1].data, hop.bias,
                    hop.pre) &&
         all_packed(hop.out_width, hop.weight, hop.out);
}
template <class T>
bool all_packed(const BackwardHop<T>& hop) {
  const Sum<T>& sum = hop.sum;
  return all_packed(sum.width, sum.gathered.data, sum.added[0].data, sum.added[1].data, hop.basis,
                    hop.projected, hop.carried[0].data, hop.carried[1].data, hop.weight) &&
         all_packed(hop.out_width, hop.input, hop.out);
}

template <int Width, bool Packed>
struct Variant {
  static constexpr int width = Width;
  static constexpr bool packed = Packed;
};

template <bool packed, class Hop, class Body>
void with_width(const Hop& hop, Body body) {
  const int64_t width = greatest(hop.sum.width, hop.out_width);
  check_width(width);
  if (!hop.weight) return body(Variant<0, packed>{});
  if constexpr (packed) {
    if (width <= 32) return body(Variant<32, packed>{});
  }
  if (width <= 64) return body(Variant<64, packed>{});
  if (width <= max_fused_width) return body(Variant<max_fused_width, packed>{});
  throw std::runtime_error("a fused weight is at most " + std::to_string(max_fused_width) +
                           " wide on CUDA, got " + std::to_string(width));
}

// Calls body(Variant) for the hop's kernel. Only float32 has packed ones, to keep the build short.
template <class T, class Hop, class Body>
void with_variant(const Hop& hop, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (all_packed(hop)) return with_width<true>(hop, body);
  }
  with_width<false>(hop, body);
}

// Scratch is the segments' sums and two sets of gradient parts, which successive hops take in turn.
struct ScratchSize {
  int64_t segments = 0, parts = 0;  // counts of numbers

  int64_t total() const { return segments + 2 * parts; }
};

// Runs hops in order. Without a device it only measures the scratch that they need.
template <class T>
class Launcher {
  using R = Real<T>;

 public:
  explicit Launcher(int workers) : workers_(workers) {}
  Launcher(const Launch& launch, Device& device, ScratchSize size)
      : workers_(launch.workers),
        device_(&device),
        scratch_(static_cast<R*>(launch.scratch)),
        size_(size) {}

  ScratchSize size() const { return size_; }

  void operator()(const ForwardHop<T>& hop) {
    with_variant<T>(hop, [&](auto variant) {
      constexpr int width = decltype(variant)::width;
      Plan<R> plan = divide(hop.sum, width, forward_occupancy<T>(width));
      sum_segments(hop.sum);
      if (!device_) return;
      const int shared = fit_weight(plan, width ? hop.sum.width : 0);
      device_->launch<forward_kernel<T, width, decltype(variant)::packed>>(plan.blocks, shared, hop,
                                                                           plan);
    });
  }

  void operator()(const BackwardHop<T>& hop) {
    with_variant<T>(hop, [&](auto variant) {
      constexpr int width = decltype(variant)::width;
      Plan<R> plan =
          divide(hop.sum, width, backward_occupancy<T>(width, decltype(variant)::packed));
      sum_segments(hop.sum);
      const Reductions<R> own = reserve_parts(hop, plan);
      if (!device_) return;
      const int shared = fit_weight(plan, width ? hop.sum.width : 0);
      device_->launch<backward_kernel<T, width, decltype(variant)::packed>>(
          plan.blocks + reducing_blocks(), shared, hop, plan, own, unfinished_);
      unfinished_ = own;
    });
  }

  void operator()(const EdgeHop<T>& hop) {
    check_width(hop.width);
    const Schedule schedule(hop.matrix);
    if (!device_) return;
    device_->launch<edge_dot_kernel<T>>(int64_t(schedule.tiles) + schedule.segments, 0, hop);
  }

  void finish() {
    device_->launch<reduce_kernel<R>>(reducing_blocks(), Layout<R>::nonzeros, unfinished_);
  }

 private:
  static int64_t padded(int64_t count) { return ceil_div(count, 16) * 16; }

  int64_t reducing_blocks() const { return least(unfinished_.slices(), workers_); }

  Plan<R> divide(const Sum<T>& sum, int fused_width, int occupancy) const {
    const Csr& matrix = sum.matrix;
    Plan<R> plan{};
    plan.rows = matrix.rows;
    plan.segment_sums = scratch_;
    if (sum.gathered.data) {
      const Schedule schedule(matrix);
      plan.schedule = schedule.records;
      plan.tiles = schedule.tiles;
    } else {
      plan.even_rows = int(least<int64_t>(tile_rows, matrix.rows / workers_ + 1));
      plan.tiles = int(ceil_div(matrix.rows, plan.even_rows));
    }
    spread(plan, fused_width ? fused_width : sum.width, occupancy);
    return plan;
  }

  // Blocks stay resident and take tiles in a fixed rotation, which fixes the order of every sum.
  void spread(Plan<R>& plan, int64_t width, int occupancy) const {
    plan.lanes = lanes_for(width);
    const int64_t slices = greatest<int64_t>(1, ceil_div(width, plan.lanes * pack_size));
    plan.row_blocks = least(plan.tiles, greatest(1, int(workers_ * occupancy / slices)));
    plan.blocks = int(plan.row_blocks * slices);
  }

  // Returns the launch's shared memory in bytes, with as many of the weight's rows as fit.
  int fit_weight(Plan<R>& plan, int64_t depth) const {
    const int fixed = Layout<R>(plan.lanes).weight;
    const int square_row = pack_size * plan.lanes * sizeof(Pack<R>);
    const int room = (device_->shared_limit() - fixed) / square_row;
    if (room < 1) throw std::runtime_error("this GPU has too little shared memory for the call");
    const int taken = least(room, int(ceil_div(depth, pack_size)));
    plan.weight_rows = taken * pack_size;
    return fixed + taken * square_row;
  }

  void sum_segments(const Sum<T>& sum) {
    const int segments = sum.gathered.data ? Schedule(sum.matrix).segments : 0;
    if (segments == 0) return;
    size_.segments = greatest(size_.segments, padded(segments * sum.width));
    if (!device_) return;
    Plan<R> plan = divide(sum, 0, 1);
    plan.schedule += plan.tiles;
    plan.tiles = segments;
    spread(plan, sum.width, forward_occupancy<T>(0));
    device_->launch<segment_kernel<T>>(plan.blocks, fit_weight(plan, 0), sum, plan);
  }

  Reductions<R> reserve_parts(const BackwardHop<T>& hop, const Plan<R>& plan) {
    const int64_t start = size_.segments + turn_++ % 2 * size_.parts;
    int64_t used = 0;
    const auto reserve = [&](R* out, int rows, int64_t width) -> Reduction<R> {
      if (!out) return {};
      R* parts = scratch_ ? scratch_ + start + used : nullptr;
      used += padded(rows * width);
      return {parts, out, int(width), rows};
    };
    const Reductions<R> reductions{{
        reserve(hop.weight_grad, plan.blocks, hop.out_width * hop.sum.width),
        reserve(hop.bias_grad, plan.row_blocks, hop.sum.width),
        reserve(hop.coeff_grad, plan.blocks, 1),
        reserve(hop.carried_grad[0], plan.blocks, 1),
        reserve(hop.carried_grad[1], plan.blocks, 1),
    }};
    size_.parts = greatest(size_.parts, used);
    return reductions;
  }

  const int workers_;
  Device* const device_ = nullptr;
  R* const scratch_ = nullptr;
  ScratchSize size_;
  int64_t turn_ = 0;
  Reductions<R> unfinished_;
};

template <class T, class Call>
struct Hops {
  static ScratchSize measure(const Call& call, int workers) {
    Launcher<T> launcher(workers);
    schedule<T>(call, launcher);
    return launcher.size();
  }
  static int64_t scratch_bytes(const Call& call, int workers) {
    return measure(call, workers).total() * sizeof(Real<T>);
  }
  static void run(const Call& call, const Launch& launch) {
    Device device(launch);
    Launcher<T> launcher(launch, device, measure(call, launch.workers));
    schedule<T>(call, launcher);
    launcher.finish();
  }
  static constexpr Entry<Call> entry{scratch_bytes, run};
};

template <class T>
const Backend& typed_backend() {
  static constexpr Backend backend{Hops<T, HopCall>::entry, Hops<T, EdgeDotCall>::entry,
                                   Hops<T, ForwardCall>::entry, Hops<T, BackwardCall>::entry};
  return backend;
}

}  // namespace bifurdgl::cuda
