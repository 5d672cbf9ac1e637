// The kernel of an EdgeHop: a block for each record of the schedule, and a group for each entry.
#pragma once

#include "block.cuh"

namespace bifurdgl::cuda {

inline constexpr int edge_threads = 256;

template <class T, bool packed>
__global__ void __launch_bounds__(edge_threads)
    edge_kernel(const __grid_constant__ EdgeHop<T> hop, const Tile* schedule, int lanes) {
  using R = Real<T>;
  const Team team{lanes, edge_threads / lanes, threadIdx.x};
  const int width = int(hop.width);
  const Tile tile = schedule[blockIdx.x];
  await_previous_launch();
  admit_next_launch();
  if (tile.rows == 0) return;  // a hub's segments have blocks of their own
  const R scale = hop.scale.value();
  // Idle groups go round too, as the shuffles name the whole warp.
  for (int64_t first = tile.begin; first < tile.end; first += team.groups) {
    const int64_t entry = first + team.group();
    R sum = 0;
    if (entry < tile.end) {
      const int32_t col = hop.matrix.col[entry];
      int row = 0;
#pragma unroll
      for (int step = tile_rows / 2; step > 0; step /= 2) {
        if (row + step < tile.rows && hop.matrix.rowptr[tile.row + row + step] <= entry)
          row += step;
      }
#pragma unroll 4
      for (int column = team.lane() * pack_size<T>; column < width;
           column += lanes * pack_size<T>) {
        sum += dot(Place<T, packed>(tile.row + row, column, width).load(hop.left),
                   Place<T, packed>(col, column, width).load(hop.right));
      }
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(whole_warp, sum, distance);
    }
    if (entry < tile.end && team.lane() == 0) {
      hop.out[entry] = scale * sum + (hop.accumulates ? hop.out[entry] : 0);
    }
  }
}

}  // namespace bifurdgl::cuda
