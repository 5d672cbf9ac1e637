// Gradients that many blocks each computed a part of, added up in a fixed order.
#pragma once

#include "block.cuh"

namespace bifurdgl::cuda {

// out = the sum of `count` parts. A part is `size` numbers, in padded rows of `stride`.
template <class R>
struct Reduction {
  R* parts = nullptr;
  R* out = nullptr;  // (height, width)
  int count = 0, size = 0, stride = 0, height = 0, width = 0;
  int lanes = 0, slices = 0;  // a block adds up one slice of `lanes` packs at a time

  void spread_over(int blocks) {
    if (!out) return;
    const int packs = size / pack_size<R>;
    lanes = power_of_two(least(packs, greatest(4, ceil_div(packs, blocks))), warp_size);
    slices = ceil_div(packs, lanes);
  }

  template <int N>
  BIFURDGL_DEVICE void store(int part, int column, const Numbers<R, N>& numbers) const {
    *reinterpret_cast<Numbers<R, N>*>(parts + int64_t(part) * size + column) = numbers;
  }

  // Every thread of the block must call this. `exchange` has a pack for each of them.
  BIFURDGL_DEVICE void finish(int slice, Wide<R>* exchange) const {
    constexpr int in_flight = 10;
    const Team team{lanes, int(blockDim.x) >> (__ffs(lanes) - 1), threadIdx.x};
    const int first = (slice * lanes + team.lane()) * pack_size<R>;
    Wide<R> sum{};
#pragma unroll 1
    for (int part = team.group(); part < count && first < size; part += in_flight * team.groups) {
      Pack<R> x[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const int64_t own = part + i * team.groups;
        if (own < count) load_words<Use::current>(x[i].word, parts + own * size + first);
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) add_scaled(sum, R(1), x[i]);
    }
    exchange[threadIdx.x] = sum = team.sum_in_warp(sum);
    __syncthreads();
    if (team.group() == 0) {
#pragma unroll 4
      for (int warp = 1; warp < team.warps(); ++warp) {
        add_scaled(sum, R(1), exchange[warp * warp_size + team.lane()]);
      }
      const int row = first / stride;
      Place<R, false>(row, first % stride, width, row < height).store(out, sum);
    }
    __syncthreads();
  }
};

// The gradients of one backward hop.
template <class R>
struct Reductions {
  enum { weight, bias, first_dot, count = first_dot + 3 };
  Reduction<R> of[count];
  int slices = 0;

  Reductions spread_over(int blocks) const {
    Reductions spread = *this;
    for (Reduction<R>& job : spread.of) {
      job.spread_over(blocks);
      spread.slices += job.slices;
    }
    return spread;
  }

  // Every thread of the launch must call this.
  BIFURDGL_DEVICE void finish(Wide<R>* exchange) const {
#pragma unroll 1
    for (int slice = blockIdx.x; slice < slices; slice += gridDim.x) {
      int job = 0, own = slice;
      while (own >= of[job].slices) own -= of[job++].slices;
      of[job].finish(own, exchange);
    }
  }
};

inline constexpr int reducing_threads = 256;

// Finishes the gradients of a call's last two hops.
template <class R>
__global__ void __launch_bounds__(reducing_threads)
    reduce_kernel(const __grid_constant__ Reductions<R> older,
                  const __grid_constant__ Reductions<R> newer) {
  Wide<R>* const exchange = reinterpret_cast<Wide<R>*>(shared_memory());
  older.finish(exchange);
  await_previous_launch();
  newer.finish(exchange);
}

}  // namespace bifurdgl::cuda
