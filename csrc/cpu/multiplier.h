// The products that a hop needs, of Real numbers or of pairs of bfloat16.
#pragma once

#include "dense.h"

namespace bifurdgl::cpu {
namespace {

// Each lane takes a number of `first` in its low half, and one of `second` in its high half.
BIFURDGL_INLINE Vec<float> paired(Vec<float> first, Vec<float> second) {
  return bit_cast<Vec<float>>(widen(to_bfloat16(first)) | widen(to_bfloat16(second)) << 16);
}

// Pairs each even row with the next one, or with zeros. `to` may be `from`.
inline void pair_rows(const float* from, int64_t rows, int64_t width, float* to) {
  for (int64_t row = 0; row < rows; row += 2, from += 2 * width, to += width) {
    for_each_vector<float>(width, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
      const Vec<float> second = row + 1 < rows ? load(from + width + i, part) : Vec<float>{};
      store(to + i, paired(load(from + i, part), second), part);
    });
  }
}

// Pairs each even column with the next one, or with zero. Writes up to a vector more.
inline void pair_columns(const float* from, int64_t rows, int64_t width, float* to) {
  for (int64_t row = 0; row < rows; ++row, from += width, to += divide_up(width, 2)) {
    for_each_vector<float>(width, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
      store_raw(to + i / 2, to_bfloat16(load(from + i, part)), Whole{});
    });
  }
}

// Tiles are contiguous rows. With `by_pairs`, both operands are rounded to bfloat16 and the sums
// stay float, so that one step of a product goes two deep.
template <class R, bool by_pairs>
struct Multiplier {
  static constexpr int tiles = by_pairs ? 2 : 0;
  R *first_room, *second_room;  // a tile each, if `tiles` asks for them

  template <bool transposed>
  static Right<R> weight(const R* matrix, int64_t depth, int64_t columns, R* room) {
    const Right<R> packed = pack<transposed>(matrix, depth, columns, room);
    if constexpr (by_pairs) {
      for (int64_t column = 0; column < columns; column += panel_width<R>) {
        pair_rows(room, depth, packed.row_stride, room);
        room += packed.panel_stride;
      }
    }
    return packed;
  }

  // result = x weight, for x (rows, depth)
  void project(const R* x, Right<R> weight, int64_t rows, int64_t depth, int64_t columns,
               Result<R> result, Upcoming next) const {
    if constexpr (by_pairs) {
      pair_columns(x, rows, depth, first_room);
      x = first_room, depth = divide_up(depth, 2);
    }
    multiply<by_pairs, R>({x, depth, 1}, weight, rows, depth, columns, result, next);
  }

  // total += x^T s, for x (rows, in_width) and s (rows, width)
  void add_outer(const R* x, const R* s, int64_t rows, int64_t in_width, int64_t width, R* total,
                 Upcoming next) const {
    if constexpr (by_pairs) {
      pair_rows(x, rows, in_width, first_room);
      pair_rows(s, rows, width, second_room);
      x = first_room, s = second_room, rows = divide_up(rows, 2);
    }
    multiply<by_pairs, R>({x, 1, in_width}, {s, width, panel_width<R>}, in_width, rows, width,
                          {total, width, true}, next);
  }
};

}  // namespace
}  // namespace bifurdgl::cpu
