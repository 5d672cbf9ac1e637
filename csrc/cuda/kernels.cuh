// The kernels. `Width` is the padded width of the fused weight, or 0 for a hop without one.
// `packed` is as in Place.
#pragma once

#include "gather.cuh"
#include "product.cuh"

namespace bifurdgl::cuda {

// How many blocks should share a multiprocessor, which caps a thread's registers.
template <class T>
constexpr int forward_occupancy(int width) {
  return sizeof(T) == 8 || width > 64 ? 2 : 3;
}
template <class T>
constexpr int backward_occupancy(int width, bool packed) {
  return (sizeof(T) == 8 && width > 0) || (width > 64 && !packed) ? 1 : 2;
}

// Packs that a thread loads before it uses the first: 32 registers' worth at most.
template <class T>
inline constexpr int loads_in_flight = sizeof(T) == 8 ? 4 : 8;

template <class T, int Width, bool packed>
__global__ void __launch_bounds__(block_size, forward_occupancy<T>(Width))
    forward_kernel(const __grid_constant__ ForwardHop<T> hop,
                   const __grid_constant__ Plan<Real<T>> plan) {
  using R = Real<T>;
  const Team team(Width ? Width / pack_size : plan.lanes);
  const int width = int(hop.sum.width), out_width = int(hop.out_width);
  const int column = Width ? team.lane * pack_size : plan.column(team);
  const Gather<T, packed> gather(hop.sum, team, column);
  Tile next = plan.tile(plan.first_tile());
  const Product<R, Width, packed, false> product(hop.weight, width, out_width, plan.weight_rows);

  for (int index = plan.first_tile(); index < plan.tiles; index += plan.row_blocks) {
    const Tile tile = next;
    next = plan.tile(index + plan.row_blocks);
#pragma unroll 1
    for (int row = team.group; row < tile.height(); row += team.groups) {
      const Place<packed> place(tile.row + row, column, width);
      place.prefetch(hop.sum.added[0].data);
      place.prefetch(hop.sum.added[1].data);
    }
    gather.template run<loads_in_flight<T>>(tile, plan.segment_sums);

#pragma unroll 1
    for (int row = team.group; row < tile.height(); row += team.groups) {
      const Place<packed> place(tile.row + row, column, width);
      const Pack<R> bias = Place<packed>(0, column, width).load(hop.bias);
      Pack<R> z = gather.total(tile, row, place);
      add_scaled(z, R(1), bias);
      place.store(hop.pre, z);
      const Pack<R> x = activate_pack(hop.f, z, place.offset).value;
      if constexpr (Width == 0) {
        place.store(hop.out, x);
      } else {
        gather.sums()(row, team.lane) = x;
      }
    }
    if constexpr (Width > 0) {
      __syncthreads();  // f(z) is complete
      Pack<R> out[product.rows];
      product.run(gather.sums(), tile.height(), out);
#pragma unroll
      for (int r = 0; r < product.rows; ++r) {
        const int row = team.group + r * team.groups;
        if (row < tile.height())
          Place<packed>(tile.row + row, column, out_width).store(hop.out, out[r]);
      }
    }
    __syncthreads();  // the next tile may overwrite this one
  }
}

// Leaves this hop's gradients in parts, one per block, and finishes those of the hop before.
template <class T, int Width, bool packed>
__global__ void __launch_bounds__(block_size, backward_occupancy<T>(Width, packed))
    backward_kernel(const __grid_constant__ BackwardHop<T> hop,
                    const __grid_constant__ Plan<Real<T>> plan,
                    const __grid_constant__ Reductions<Real<T>> own,
                    const __grid_constant__ Reductions<Real<T>> earlier) {
  using R = Real<T>;
  if (int(blockIdx.x) >= plan.blocks) {
    earlier.finish(blockIdx.x - plan.blocks, gridDim.x - plan.blocks);
    return;
  }
  const Team team(Width ? Width / pack_size : plan.lanes);
  const int width = int(hop.sum.width), out_width = int(hop.out_width);
  const int column = Width ? team.lane * pack_size : plan.column(team);
  const Gather<T, packed> gather(hop.sum, team, column);
  Tile next = plan.tile(plan.first_tile());
  const Product<R, Width, packed, true> product(hop.weight, width, out_width, plan.weight_rows);
  const T* input = hop.weight_grad || !hop.f.is_identity() ? hop.input : nullptr;
  [[maybe_unused]] OuterProduct<R, Width, packed> weight_grad;
  Pack<R> bias_grad{};
  Pack<R> dots{};  // coeff_grad, then each carried_grad
  // The widest weight gradient takes half of the registers, and leaves few for loading ahead.
  constexpr bool crowded = Width > 64 && (packed || sizeof(T) == 8);

  for (int index = plan.first_tile(); index < plan.tiles; index += plan.row_blocks) {
    const Tile tile = crowded ? plan.tile(index) : next;
    if (!crowded) next = plan.tile(index + plan.row_blocks);
#pragma unroll 1
    for (int row = team.group; row < tile.height(); row += team.groups) {
      const Place<packed> place(tile.row + row, column, width);
      place.prefetch(hop.sum.added[0].data);
      place.prefetch(hop.carried[0].data);
      place.prefetch(hop.carried[1].data);
      place.prefetch(hop.projected);
      Place<packed>(tile.row + row, column, out_width).prefetch(input);
    }
    gather.template run<loads_in_flight<T> / (crowded ? 2 : 1)>(tile, plan.segment_sums);

#pragma unroll 1
    for (int row = team.group; row < tile.height(); row += team.groups) {
      const Place<packed> place(tile.row + row, column, width);
      const Pack<T> carried[2] = {place.load(hop.carried[0].data), place.load(hop.carried[1].data)};
      const Pack<T> projected = place.load(hop.projected);
      const Pack<T> z = place.load(Width ? nullptr : input);
      const Pack<R> t = gather.total(tile, row, place);
      place.store(hop.basis, t);
      dots.at[0] += dot(projected, t);
      add_scaled(bias_grad, R(1), carried[0]);
      Pack<R> s{};
      add_scaled(s, hop.coeff.value(), t);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        dots.at[1 + i] += dot(projected, carried[i]);
        if (hop.carried[i].counts()) add_scaled(s, hop.carried[i].scale.value(), carried[i]);
      }
      if constexpr (Width == 0) {
        place.store(hop.out, times(s, activate_pack(hop.f, z, place.offset).slope));
      } else {
        gather.sums()(row, team.lane) = place.trim(s);
      }
    }
    if constexpr (Width > 0) {
      __syncthreads();  // s is complete
      // Each thread parks its packs of s W^T here, and then trades them for f(input).
      const SharedRows<R> x{shared_at<Pack<R>>(Layout<R>::second_tile), team.lanes};
      Pack<R> out[product.rows];
      product.run(gather.sums(), hop.out ? tile.height() : 0, out);
#pragma unroll
      for (int r = 0; r < product.rows; ++r) x(team.group + r * team.groups, team.lane) = out[r];
#pragma unroll 1
      for (int row = team.group; row < tile.height(); row += team.groups) {
        const Place<packed> place(tile.row + row, column, out_width);
        const Activated<R> f = activate_pack(hop.f, place.load(input), place.offset);
        place.store(hop.out, times(x(row, team.lane), f.slope));
        x(row, team.lane) = f.value;
      }
      __syncthreads();  // f(input) is complete
      if (hop.weight_grad) weight_grad.add(x, gather.sums(), tile.height());
    }
    __syncthreads();  // the next tile may overwrite this one
  }

  if constexpr (Width > 0) {
    if (const Reduction<R>& job = own.of[own.weight]; job.out) {
      weight_grad.store(job.parts + blockIdx.x * job.width, out_width, width);
    }
  }
  if (const Reduction<R>& job = own.of[own.bias]; job.out) {
    bias_grad = sum_groups(team, bias_grad);
    if (team.group == 0)
      Place<packed>(plan.first_tile(), column, width).store(job.parts, bias_grad);
  }
  if (hop.projected) {
    dots = sum_groups(Team(1), dots);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const Reduction<R>& job = own.of[own.first_dot + i];
      if (threadIdx.x == 0 && job.out) job.parts[blockIdx.x] = dots.at[i];
    }
  }
}

// Finishes the gradients of a call's last hop.
template <class R>
__global__ void __launch_bounds__(block_size)
    reduce_kernel(const __grid_constant__ Reductions<R> reductions) {
  reductions.finish(blockIdx.x, gridDim.x);
}

// Sums each segment of each hub, ahead of the hop. The plan's tiles are the segments.
template <class T>
__global__ void __launch_bounds__(block_size, forward_occupancy<T>(0))
    segment_kernel(const __grid_constant__ Sum<T> sum, const __grid_constant__ Plan<Real<T>> plan) {
  const Team team(plan.lanes);
  const int column = plan.column(team);
  const Gather<T, false> gather(sum, team, column);
  for (int index = plan.first_tile(); index < plan.tiles; index += plan.row_blocks) {
    const Tile segment = plan.tile(index);
    gather.template run<loads_in_flight<T>>(segment, nullptr);
    if (team.group == 0) {
      Place(index, column, int(sum.width)).store(plan.segment_sums, gather.product(segment, 0));
    }
    __syncthreads();  // the next segment may overwrite this one
  }
}

// One block per record of the schedule, and one group per entry.
template <class T>
__global__ void __launch_bounds__(block_size)
    edge_dot_kernel(const __grid_constant__ EdgeHop<T> hop) {
  using R = Real<T>;
  const Team team(lanes_for(hop.width));
  const int width = int(hop.width);
  const Tile tile = reinterpret_cast<const Tile*>(hop.matrix.schedule)[blockIdx.x];
  if (tile.is_hub()) return;  // its segments have blocks of their own
  int row = tile.row;
  // Idle groups go round too, as the shuffles name the whole warp.
  for (int64_t first = tile.begin; first < tile.end; first += team.groups) {
    const int64_t entry = first + team.group;
    R sum = 0;
    if (entry < tile.end) {
      const int32_t col = hop.matrix.col[entry];
      while (hop.matrix.rowptr[row + 1] <= entry) ++row;
      for (int column = team.lane * pack_size; column < width; column += team.columns()) {
        sum += dot(Place(row, column, width).load(hop.left),
                   Place(col, column, width).load(hop.right));
      }
    }
    for (int distance = team.lanes / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(whole_warp, sum, distance);
    }
    if (entry < tile.end && team.lane == 0) {
      hop.out[entry] = hop.scale.value() * sum + (hop.accumulates ? hop.out[entry] : 0);
    }
  }
}

}  // namespace bifurdgl::cuda
