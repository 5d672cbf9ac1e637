// How a block's threads and shared memory are arranged.
//
// `Width` is the padded width of a hop's fused weight, or not positive for a hop without one.
#pragma once

#include "pack.cuh"
#include "schedule.h"

namespace bifurdgl::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned whole_warp = 0xffffffffu;

// The smallest power of two that is at least `count`, up to `most`.
BIFURDGL_INLINE int power_of_two(int64_t count, int most) {
  int power = 1;
  while (power < most && power < count) power *= 2;
  return power;
}

// A block is `groups` groups of `lanes` threads. A group works on one row, a pack per lane.
struct Team {
  int lanes, groups;
  unsigned thread = 0;  // this one, in a kernel

  BIFURDGL_INLINE constexpr int threads() const { return lanes * groups; }
  BIFURDGL_INLINE constexpr int warps() const { return threads() / warp_size; }
  BIFURDGL_DEVICE int lane() const { return thread & (lanes - 1); }
  BIFURDGL_DEVICE int group() const { return thread >> (__ffs(lanes) - 1); }

  BIFURDGL_DEVICE Team joined() const { return {lanes, groups, unsigned(held(threadIdx.x))}; }

  // The sum of `x` over the groups of a warp, lane by lane and in a fixed order.
  template <class R, int N>
  BIFURDGL_DEVICE Numbers<R, N> sum_in_warp(Numbers<R, N> x) const {
    for (int distance = warp_size / 2; distance >= lanes; distance /= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) x.at[i] += __shfl_xor_sync(whole_warp, x[i], distance);
    }
    return x;
  }
};

// With a weight, each warp owns eight columns of the product.
template <class T, int Width, bool has_weight = (Width > 0)>
struct Shape {
  static constexpr int most_threads = 4 * Width;
  static constexpr int lanes = Width / pack_size<T>, groups = most_threads / lanes;
  static constexpr int rows = tile_rows / groups;  // of a tile, for each group

  static BIFURDGL_INLINE constexpr Team team(int = 0) { return {lanes, groups}; }
  static int lanes_for(int64_t) { return lanes; }
};

// Without one, wider rows are cut into slices of columns, each with blocks of its own. A Width of
// `narrow` stands for rows that do not fill a slice, whose lanes are counted when the kernel runs.
inline constexpr int sliced = 0, narrow = -1;

template <class T, int Width>
struct Shape<T, Width, false> {
  static constexpr int most_threads = 256, rows = 2;

  static BIFURDGL_INLINE constexpr Team team(int lanes) {
    return Width == sliced ? Team{16, 16} : Team{lanes, lanes > 1 ? 16 : 32};
  }
  static int lanes_for(int64_t width) { return power_of_two(ceil_div(width, pack_size<T>), 16); }
};

// The entries that a group loads before it uses the first.
inline constexpr int batch_size = 8;

template <class R>
struct Batch {
  Numbers<int32_t, batch_size> col;
  Numbers<R, batch_size> value;
  // A byte for each entry: 1 + the row of the tile that ends with it, or 0.
  Numbers<uint32_t, batch_size / 4> ends;
};

// Where a row's parts lie, as offsets into shared memory. A row without some part has the offset
// of zeros in its place, which spares most rows a branch.
struct alignas(16) Parts {
  int32_t last;          // from the group that the row ends in
  int32_t first, count;  // from the groups before that one, side by side
};

// One tile's part of the matrix. Its batches follow it.
struct alignas(16) Stage {
  Parts parts[tile_rows];
  int32_t ends[tile_rows];  // from rowptr
};

// What a block would otherwise hold in every thread's registers.
template <class R>
struct alignas(16) Header {
  Tile tiles[4];  // the previous one, this one and the next two, in rotation
  R gathered, added[2], coeff, carried[2];
};

// A tile in shared memory. Its rows are padded by 16 bytes, to spread them over the banks.
template <class Item>
struct SharedRows {
  char* base;
  int stride;

  BIFURDGL_DEVICE Item& operator()(int row, int index) const {
    return reinterpret_cast<Item*>(base + row * stride)[index];
  }
  // The numbers from `column` on, which is a multiple of their count.
  template <class R, int N>
  BIFURDGL_DEVICE Numbers<R, N>& at(int row, int column, const Numbers<R, N>&) const {
    return *reinterpret_cast<Numbers<R, N>*>(base + row * stride + column * sizeof(R));
  }
  template <class Other>
  BIFURDGL_DEVICE SharedRows<Other> as() const {
    return {base, stride};
  }
};

// Offsets into shared memory, for a hop that multiplies `operands` tiles and has room for `batches`
// in each of two stages.
template <class T>
struct Layout {
  using R = Real<T>;
  int row, wide_row,
      operand_row;  // in bytes: without padding, with it, and as the operands have it
  int carries, zeros, bias, sums, result, operands, stages, stage_bytes;

  BIFURDGL_INLINE constexpr Layout(Team team, int operand_count, int batches)
      : row(team.lanes * sizeof(Wide<T>)),
        wide_row(row + 16),
        operand_row(team.lanes * sizeof(Pack<T>) + 16),
        carries(sizeof(Header<R>)),
        zeros(carries + team.groups * row),
        bias(zeros + row),
        sums(bias + row),
        result(sums + tile_rows * row),
        operands(result + (operand_count ? tile_rows * wide_row : 0)),
        stages(operands + operand_count * tile_rows * operand_row),
        stage_bytes(sizeof(Stage) + batches * sizeof(Batch<R>)) {}

  constexpr int bytes() const { return stages + 2 * stage_bytes; }
};

}  // namespace bifurdgl::cuda
