// The dense product of a tile that is in cache with a small matrix.
#pragma once

#include "simd.h"

namespace bifurdgl::cpu {
namespace {

// A block of the result stays in registers: 24 of AVX-512's 32, or 12 of the others' 16.
constexpr int block_rows = 6;
constexpr int block_vectors = vector_bytes == 64 ? 4 : 2;
template <class R>
constexpr int panel_width = block_vectors * lanes<R>;

template <class R>
struct Left {
  const R* data;
  int64_t row_stride, column_stride;
};

// Read in whole vectors, so up to one vector past the end of each row.
template <class R>
struct Right {
  const R* data;
  int64_t row_stride, panel_stride;
};

// data = product, or data + product, and then times `factor`, which is laid out as `data` is.
template <class R>
struct Result {
  R* data;
  int64_t row_stride;
  bool accumulate = false;
  const R* factor = nullptr;
};

// Two ranges of memory that are needed next. A product uses no memory bandwidth of its own, so it
// fetches them as it goes, a little at each step.
struct Upcoming {
  const void *first, *second;
  int64_t bytes;
};

struct Prefetcher {
  std::uintptr_t first, second, step;

  BIFURDGL_INLINE void next() {
    __builtin_prefetch(reinterpret_cast<const void*>(first), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(second), 0, 2);
    first += step;
    second += step;
  }
};

template <bool by_pairs, int rows, int vectors, class R>
BIFURDGL_INLINE void multiply_block(const Left<R>& left, const Right<R>& right, int64_t depth,
                                    const Result<R>& result, int64_t row, int last_lanes,
                                    Prefetcher& prefetcher) {
  Vec<R> sum[rows][vectors] = {};
  const R* a = left.data + row * left.row_stride;
  const R* b = right.data;
  for (int64_t k = 0; k < depth; ++k, a += left.column_stride, b += right.row_stride) {
    if (rows == block_rows) prefetcher.next();
    Vec<R> line[vectors];
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) line[j] = load(b + j * lanes<R>);
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) {
        if constexpr (by_pairs) {
          const Words pair = Words{} + load_raw<uint32_t>(a + i * left.row_stride, Whole{});
          sum[i][j] = add_pair_products(sum[i][j], pair, bit_cast<Words>(line[j]));
        } else {
          sum[i][j] += a[i * left.row_stride] * line[j];
        }
      }
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) {
      const int64_t at = (row + i) * result.row_stride + j * lanes<R>;
      const auto finish = [&](auto part) BIFURDGL_LAMBDA {
        Vec<R> v = sum[i][j];
        if (result.accumulate) v += load(result.data + at, part);
        if (result.factor) v *= load(result.factor + at, part);
        store(result.data + at, v, part);
      };
      j + 1 < vectors || last_lanes == lanes<R> ? finish(Whole{}) : finish(First{last_lanes});
    }
  }
}

template <bool by_pairs, int vectors, class R>
__attribute__((noinline)) void multiply_panel(const Left<R> left, const Right<R> right,
                                              int64_t rows, int64_t depth, const Result<R> result,
                                              int last_lanes, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  int64_t row = 0;
  for (; row + block_rows <= rows; row += block_rows) {
    multiply_block<by_pairs, block_rows, vectors>(left, right, depth, result, row, last_lanes,
                                                  prefetcher);
  }
  if (row < rows) {
    with_count<block_rows - 1>(rows - row, [&](auto rest) BIFURDGL_LAMBDA {
      multiply_block<by_pairs, rest, vectors>(left, right, depth, result, row, last_lanes,
                                              prefetcher);
    });
  }
  shared = prefetcher;
}

// result (rows, columns) from left (rows, depth) and right (depth, columns)
template <bool by_pairs, class R>
void multiply(Left<R> left, Right<R> right, int64_t rows, int64_t depth, int64_t columns,
              Result<R> result, Upcoming upcoming) {
  const int64_t steps = divide_up(columns, panel_width<R>) * divide_up(rows, block_rows) * depth;
  Prefetcher prefetcher{std::uintptr_t(upcoming.first), std::uintptr_t(upcoming.second),
                        std::uintptr_t(divide_up(upcoming.bytes, steps))};
  // A tall result, which is a wide weight's gradient, would leave the cache between two panels.
  constexpr int64_t band_rows = 16 * block_rows;
  for (int64_t row = 0; row < rows; row += band_rows, left.data += band_rows * left.row_stride) {
    Right<R> panel = right;
    for (int64_t column = 0; column < columns; column += panel_width<R>) {
      const int64_t at = row * result.row_stride + column, rest = columns - column;
      const Result<R> part{result.data + at, result.row_stride, result.accumulate,
                           result.factor ? result.factor + at : nullptr};
      with_count<block_vectors>(divide_up(rest, lanes<R>), [&](auto vectors) {
        const int last_lanes = std::min<int64_t>(lanes<R>, rest - (vectors - 1) * lanes<R>);
        multiply_panel<by_pairs, vectors>(left, panel, std::min(band_rows, rows - row), depth, part,
                                          last_lanes, prefetcher);
      });
      panel.data += panel.panel_stride;
    }
  }
}

template <class R>
constexpr int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, panel_width<R>);
}

template <int first, class V, int... lane>
BIFURDGL_INLINE V interleave(V a, V b, std::integer_sequence<int, lane...>) {
  return V{(lane % 2 ? b[first + lane / 2] : a[first + lane / 2])...};
}

// Interleaving the two halves of a square log2(size) times transposes it.
template <class V, int size>
BIFURDGL_INLINE void transpose_square(V (&square)[size]) {
  constexpr auto each_lane = std::make_integer_sequence<int, size>{};
#pragma GCC unroll 4
  for (int round = 1; round < size; round *= 2) {
    V mixed[size];
#pragma GCC unroll 8
    for (int i = 0; i < size / 2; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[i + size / 2], each_lane);
      mixed[2 * i + 1] = interleave<size / 2>(square[i], square[i + size / 2], each_lane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < size; ++i) square[i] = mixed[i];
  }
}

// Copies M (depth, columns) into contiguous, zero-padded panels. `matrix` is M or its transpose.
template <bool transposed, class R>
Right<R> pack(const R* matrix, int64_t depth, int64_t columns, R* packed) {
  constexpr int size = lanes<R>;
  const int64_t stride = std::min<int64_t>(panel_width<R>, round_up(columns, size));
  const int64_t height = transposed ? columns : depth, length = transposed ? depth : columns;
  for (int64_t top = 0; top < height; top += size) {
    for_each_vector<R>(length, [&](int64_t left, auto part) BIFURDGL_LAMBDA {
      Vec<R> square[size];
#pragma GCC unroll 16
      for (int i = 0; i < size; ++i) {
        square[i] = top + i < height ? load(matrix + (top + i) * length + left, part) : Vec<R>{};
      }
      if constexpr (transposed) transpose_square(square);
      const int64_t k = transposed ? left : top, column = transposed ? top : left;
      const int64_t in_panel = column % panel_width<R>;
      R* const to = packed + (column - in_panel) * depth + k * stride + in_panel;
#pragma GCC unroll 16
      for (int i = 0; i < size; ++i) {
        if (k + i < depth) store(to + i * stride, square[i]);
      }
    });
  }
  return {packed, stride, stride * depth};
}

}  // namespace
}  // namespace bifurdgl::cpu
