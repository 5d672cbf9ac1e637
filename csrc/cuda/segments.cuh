// Sums each segment of each hub, ahead of the hop. The plan's tiles are the segments.
#pragma once

#include "forward.cuh"

namespace bifurdgl::cuda {

// The steps that run_tiles takes.
template <class T, bool packed>
struct SegmentSteps : NoSteps {
  static constexpr int operands = 0;

  const Gather<T, sliced, packed> gather;
  const Plan<Real<T>>& plan;
  const int width;

  template <class At>
  BIFURDGL_DEVICE void finish_rows(int turn, const At&, Loaded) const {
    if (gather.team.group() > 0 || gather.column >= width) return;
    const int64_t segment = gather.index(turn);
    const Wide<T> sum = gather.product(turn)[0];
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      const int column = gather.column + i;
      if (packed || column < width) plan.segment_sums[segment * width + column] = sum[i];
    }
  }
};

template <class T, bool packed>
__global__ void __launch_bounds__(Shape<T, sliced>::most_threads,
                                  forward_threads<T>(sliced) / Shape<T, sliced>::most_threads)
    segment_kernel(const __grid_constant__ Sum<T> sum, const __grid_constant__ Plan<Real<T>> plan) {
  SegmentSteps<T, packed> steps{{}, {sum, plan, 0}, plan, int(sum.width)};
  run_tiles(steps.gather, steps);
}

}  // namespace bifurdgl::cuda
