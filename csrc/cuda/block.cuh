// How a block's threads and shared memory are arranged, and sums across the block.
#pragma once

#include "pack.cuh"

namespace bifurdgl::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;
inline constexpr unsigned whole_warp = 0xffffffffu;

// These two limits are shared with bifurdgl/runtime/cuda_schedule.py.
inline constexpr int tile_rows = 32;
inline constexpr int tile_entries = 1536;

extern __shared__ __align__(16) char shared_memory[];

template <class Item>
BIFURDGL_DEVICE Item* shared_at(int offset) {
  return reinterpret_cast<Item*>(shared_memory + offset);
}

// The smallest power of two of lanes whose packs cover `width`, up to `most`.
BIFURDGL_INLINE int lanes_for(int64_t width, int most = warp_size) {
  int lanes = 1;
  while (lanes < most && lanes * pack_size < width) lanes *= 2;
  return lanes;
}

// A block is `groups` groups of `lanes` threads. A group works on one row, a pack per lane.
struct Team {
  int lanes, groups, lane, group;

  BIFURDGL_DEVICE explicit Team(int lanes)
      : lanes(lanes),
        groups(block_size / lanes),
        lane(int(threadIdx.x) & (lanes - 1)),
        group(int(threadIdx.x) / lanes) {}

  BIFURDGL_DEVICE int columns() const { return lanes * pack_size; }
};

template <class R>
struct alignas(2 * sizeof(R)) Nonzero {
  int32_t col;
  R value;
};

// Offsets into shared memory, in bytes. Rows of a tile are padded by a pack, to spread the banks.
template <class R>
struct Layout {
  static constexpr int pack = sizeof(Pack<R>);
  static constexpr int starts = 0;                              // the tile's slice of rowptr
  static constexpr int carries = (tile_rows + 8) * 4;           // a pack per thread
  static constexpr int nonzeros = carries + block_size * pack;  // the tile's entries
  static constexpr int second_tile = carries;                   // once those two are spent
  int sums;                                                     // the tile's rows
  int weight;                                                   // everything from here on

  BIFURDGL_INLINE explicit Layout(int lanes) {
    const int tile = tile_rows * (lanes + 1) * pack;
    sums = greatest<int>(nonzeros + tile_entries * sizeof(Nonzero<R>), second_tile + tile);
    weight = sums + tile;
  }
};

template <class R>
struct SharedRows {
  Pack<R>* packs;
  int lanes;

  BIFURDGL_DEVICE Pack<R>& operator()(int row, int lane) const {
    return packs[row * (lanes + 1) + lane];
  }
};

// The sum of `x` over all groups, lane by lane and in a fixed order; only group 0 receives it.
// Every thread of the block must call this. It overwrites Layout::carries.
template <class R>
BIFURDGL_DEVICE Pack<R> sum_groups(const Team& team, Pack<R> x) {
  for (int distance = warp_size / 2; distance >= team.lanes; distance /= 2) {
#pragma unroll
    for (int i = 0; i < pack_size; ++i) x.at[i] += __shfl_xor_sync(whole_warp, x.at[i], distance);
  }
  Pack<R>* exchange = shared_at<Pack<R>>(Layout<R>::carries);
  exchange[threadIdx.x] = x;
  __syncthreads();
  if (team.group == 0) {
#pragma unroll
    for (int from = warp_size; from < block_size; from += warp_size) {
      add_scaled(x, R(1), exchange[from + team.lane]);
    }
  }
  __syncthreads();
  return x;
}

// Rows [begin, end) of a matrix, summed at this lane's `column`. Called as sum_groups is.
template <int in_flight, class R>
BIFURDGL_DEVICE Pack<R> sum_rows(const Team& team, const R* matrix, int width, int column,
                                 int begin, int end) {
  Pack<R> sum{};
#pragma unroll 1
  for (int first = begin + team.group; first < end; first += in_flight * team.groups) {
    Pack<R> x[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int row = first + i * team.groups;
      x[i] = Place(row, column, width).load(row < end ? matrix : nullptr);
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) add_scaled(sum, R(1), x[i]);
  }
  return sum_groups(team, sum);
}

// A gradient that `rows` blocks each computed a part of: out = the column sums of `parts`.
template <class R>
struct Reduction {
  R* parts = nullptr;
  R* out = nullptr;
  int width = 0, rows = 0;

  BIFURDGL_INLINE int lanes() const { return lanes_for(width, warp_size / 2); }
  BIFURDGL_INLINE int slices() const { return out ? ceil_div(width, lanes() * pack_size) : 0; }
};

// The gradients of one backward hop. Spare blocks of the next launch finish them.
template <class R>
struct Reductions {
  enum { weight, bias, first_dot, count = first_dot + 3 };
  Reduction<R> of[count];

  BIFURDGL_INLINE int slices() const {
    int total = 0;
    for (int i = 0; i < count; ++i) total += of[i].slices();
    return total;
  }

  BIFURDGL_DEVICE void finish(int block, int blocks) const {
    int slice = block;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Reduction<R>& job = of[i];
      const Team team(job.lanes());
      const int slices = job.slices();
      for (; slice < slices; slice += blocks) {
        const int column = slice * team.columns() + team.lane * pack_size;
        const Pack<R> sum =
            sum_rows<32 / sizeof(R)>(team, job.parts, job.width, column, 0, job.rows);
        if (team.group == 0) Place(0, column, job.width).store(job.out, sum);
      }
      slice -= slices;
    }
  }
};

}  // namespace bifurdgl::cuda
