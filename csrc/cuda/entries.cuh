// Defines what launcher.h declares.
#pragma once

#include "../schedule.h"
#include "general_launcher.cuh"
#include "launcher.h"

namespace bifurdgl::cuda {

template <class T, class Call>
struct Hops {
  static ScratchSize measure(const Call& call, int workers) {
    GeneralLauncher<T> launcher(workers);
    schedule<T>(call, launcher);
    return launcher.size();
  }
  static int64_t scratch_bytes(const Call& call, int workers) {
    return measure(call, workers).total() * sizeof(Real<T>);
  }
  static void run(const Call& call, const Launch& launch) {
    Device device(launch);
    GeneralLauncher<T> launcher(device, measure(call, launch.workers));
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

// The widest weight that a device's shared memory has room for, whatever the graph.
template <class T>
int typed_fused_width(const Limits& limits) {
  const auto fits = [&](Team team) {
    return Layout<T>(team, 2, limits.tile_entries / batch_size).bytes() <= limits.shared_bytes;
  };
  return fits(Shape<T, widest<T>>::team()) ? widest<T> : fits(Shape<T, 64>::team()) ? 64 : 0;
}

}  // namespace bifurdgl::cuda
