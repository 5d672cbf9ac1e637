// The sparse products: rows of A y, and the inner products along edges.
#pragma once

#include "simd.h"

namespace bifurdgl::cpu {
namespace {

// A hub is summed in segments of this many entries, or its rounding error would grow with it.
constexpr int64_t segment_entries = 256;
constexpr int gather_vectors = 8;

// With AVX-512 an entry takes so few instructions that the processor mostly runs ahead unaided.
// It gains only if a row takes one pass, and the source is several times a core's cache.
template <class T>
bool prefetching_pays(int64_t rows, int64_t width) {
  if (vector_bytes < 64) return true;
  return width <= gather_vectors * lanes<Real<T>> && rows * width * sizeof(T) >= 4 << 20;
}

// The less time an entry takes, the further ahead its row must be asked for.
constexpr int entries_ahead(int vectors) { return vector_bytes < 64 ? 28 : 24 + 64 / vectors; }

// The rest of a Sum, which finishes each gathered row and stores it in `out`. The loads of its
// terms then overlap those of the gather. Rows must be whole vectors, as `out` may be one of the
// terms.
template <class R>
struct Finish {
  R* out;
  const R *first, *second;
  R scale, first_scale, second_scale;

  template <int count>
  BIFURDGL_INLINE void row(Vec<R>* sum, int64_t at) const {
#pragma GCC unroll 8
    for (int j = 0; j < count; ++j) sum[j] *= scale;
    if (first) {
#pragma GCC unroll 8
      for (int j = 0; j < count; ++j) sum[j] += first_scale * load(first + at + j * lanes<R>);
    }
    if (second) {
#pragma GCC unroll 8
      for (int j = 0; j < count; ++j) sum[j] += second_scale * load(second + at + j * lanes<R>);
    }
#pragma GCC unroll 8
    for (int j = 0; j < count; ++j) store(out + at + j * lanes<R>, sum[j]);
  }
};

// `count` vectors of each row. The last starts at `last`, and may overlap the one before it.
template <int count, class T, class Part, class Ending = std::nullptr_t>
__attribute__((noinline)) void gather_columns(const Csr& matrix, Range rows, const T* source,
                                              int64_t width, int64_t last, Part part, Real<T>* tile,
                                              const Ending ending = {}, int64_t column = 0) {
  using R = Real<T>;
  const int32_t* const rowptr = matrix.rowptr;
  const int32_t* const col = matrix.col;
  const R* const value = static_cast<const R*>(matrix.value);
  const auto offset = [&](int j) BIFURDGL_LAMBDA { return j + 1 < count ? j * lanes<R> : last; };
  // Without a masked load it is faster to read on into the next rows, and ignore those lanes.
  constexpr bool reads_past_row = std::is_same_v<Part, First> && !has_masked_load<T>;
  const int64_t last_whole = matrix.cols * width - lanes<R>;
  constexpr int line = 64 / sizeof(T);
  constexpr bool prefetches = count * lanes<R> >= line;
  const int64_t prefetch_end =
      prefetching_pays<T>(matrix.cols, width) ? matrix.entries - entries_ahead(count) : 0;
  const auto add_entry = [&](int64_t entry, Vec<R>* sum, bool looks_ahead) BIFURDGL_LAMBDA {
    if (looks_ahead) {
      const T* const ahead = source + col[entry + entries_ahead(count)] * width;
#pragma GCC unroll 8
      for (int i = 0; i < count * lanes<R>; i += line) __builtin_prefetch(ahead + i);
    }
    const int64_t start = col[entry] * width;
    if (reads_past_row && start <= last_whole) {
      sum[0] += value[entry] * load(source + start);
      return;
    }
#pragma GCC unroll 8
    for (int j = 0; j < count; ++j) sum[j] += value[entry] * load(source + start + offset(j), part);
  };
  // Four independent sums hide the latency of an addition.
  constexpr int chains = count < 3 ? 4 / count : 1;
  int64_t entry = rowptr[rows.begin];
  for (int64_t row = rows.begin; row < rows.end; ++row, tile += width) {
    const int64_t row_end = rowptr[row + 1];
    for (bool fresh = true;; fresh = false) {
      const int64_t end = std::min(row_end, entry + segment_entries);
      Vec<R> sums[chains][count] = {};
      Vec<R>* const sum = sums[0];
      const auto add_segment = [&](bool looks_ahead) BIFURDGL_LAMBDA {
        if (chains > 1 && entry + chains <= end) {
          for (; entry + chains <= end; entry += chains) {
#pragma GCC unroll 4
            for (int i = 0; i < chains; ++i) add_entry(entry + i, sums[i], looks_ahead);
          }
#pragma GCC unroll 4
          for (int i = count; i < chains * count; ++i) sum[i % count] += sums[i / count][i % count];
        }
        for (; entry < end; ++entry) add_entry(entry, sum, looks_ahead);
      };
      // Two copies of the loops, so that neither has a test for each entry.
      if (prefetches && end <= prefetch_end) {
        add_segment(true);
      } else {
        add_segment(false);
      }
      if (__builtin_expect(!fresh, 0)) {
#pragma GCC unroll 8
        for (int j = 0; j < count; ++j) sum[j] += load(tile + offset(j));
      }
      if constexpr (!std::is_null_pointer_v<Ending>) {
        if (__builtin_expect(entry == row_end, 1)) {
          ending.template row<count>(sum, row * width + column);
          break;
        }
      }
      // A narrow row spills into the next one's place, which is written later.
#pragma GCC unroll 8
      for (int j = 0; j < count; ++j) store(tile + offset(j), sum[j]);
      if (__builtin_expect(entry == row_end, 1)) break;
    }
  }
}

// A matrix-vector product, which has nothing to vectorise along.
template <class T>
void gather_numbers(const Csr& matrix, Range rows, const T* source, Real<T>* tile) {
  using R = Real<T>;
  const R* const value = static_cast<const R*>(matrix.value);
  int64_t entry = matrix.rowptr[rows.begin];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t end = matrix.rowptr[row + 1];
    const auto term = [&](int64_t e) { return value[e] * number(source[matrix.col[e]]); };
    double total = 0;
    for (; entry + 4 <= end; entry += 4) {
      total += (term(entry) + term(entry + 1)) + (term(entry + 2) + term(entry + 3));
    }
    R rest = 0;
    for (; entry < end; ++entry) rest += term(entry);
    *tile++ = R(total) + rest;
  }
}

// tile = (A source)[rows]. The tile needs one vector of slack at its end. Given a Finish as
// `ending`, it holds only the partial sums of hubs.
template <class T, class Ending = std::nullptr_t>
void gather(const Csr& matrix, Range rows, const T* source, int64_t width, Real<T>* tile,
            const Ending& ending = {}) {
  constexpr int step = lanes<Real<T>>;
  if (width == 1) return gather_numbers(matrix, rows, source, tile);
  if (width < step)
    return gather_columns<1>(matrix, rows, source, width, 0, First{int(width)}, tile);
  // Wide rows take several passes, which go faster while a few rows' sources are still at hand.
  const int64_t together = width > gather_vectors * step ? 4 : rows.end - rows.begin;
  for (int64_t row = rows.begin; row < rows.end; row += together, tile += together * width) {
    const Range some{row, std::min(row + together, rows.end)};
    for (int64_t column = 0; column < width; column += gather_vectors * step) {
      with_count<gather_vectors>(divide_up(width - column, step), [&](auto count) {
        const int64_t last = std::min<int64_t>((count - 1) * step, width - step - column);
        gather_columns<count>(matrix, some, source + column, width, last, Whole{}, tile + column,
                              ending, column);
      });
    }
  }
}

// The sums of adjacent lanes: those of `a`, and then those of `b`.
template <class V, size_t... lane>
BIFURDGL_INLINE V add_pairs(V a, V b, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, 2 * lane...) +
         __builtin_shufflevector(a, b, 2 * lane + 1 ...);
#else
  using Index = decltype(a < b);
  return __builtin_shuffle(a, b, Index{2 * lane...}) +
         __builtin_shuffle(a, b, Index{2 * lane + 1 ...});
#endif
}

// The inner products of `count` entries from `first` on, each still spread over lanes / count
// lanes. Entries beyond `last` repeat it.
template <int count, class T>
BIFURDGL_INLINE Vec<Real<T>> dot_some(const EdgeHop<T>& hop, const int32_t* row, const int32_t* col,
                                      int64_t first, int64_t last) {
  using R = Real<T>;
  constexpr auto each_lane = std::make_index_sequence<lanes<R>>{};
  if constexpr (count > 4) {
    const Vec<R> low = dot_some<count / 2>(hop, row, col, first, last);
    return add_pairs(low, dot_some<count / 2>(hop, row, col, first + count / 2, last), each_lane);
  } else {
    const int64_t width = hop.width;
    const T *left[count], *right[count];
#pragma GCC unroll 4
    for (int j = 0; j < count; ++j) {
      left[j] = hop.left + row[std::min(first + j, last)] * width;
      right[j] = hop.right + col[std::min(first + j, last)] * width;
    }
    Vec<R> sums[count] = {};
    for_each_vector<R>(width, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
#pragma GCC unroll 4
      for (int j = 0; j < count; ++j) sums[j] += load(left[j] + i, part) * load(right[j] + i, part);
    });
    const Vec<R> low = add_pairs(sums[0], sums[1], each_lane);
    if constexpr (count == 2) return low;
    return add_pairs(low, add_pairs(sums[count - 2], sums[count - 1], each_lane), each_lane);
  }
}

// Entries go a vector's worth at a time, as they then share the sums over lanes.
template <class T>
__attribute__((noinline)) void dot_entries(const EdgeHop<T> hop, const int32_t* row,
                                           const int32_t* col, int64_t entries, Real<T>* dots) {
  constexpr int together = lanes<Real<T>>;
  if (hop.width == 1) {
    for (int64_t i = 0; i < entries; ++i) {
      dots[i] = number(hop.left[row[i]]) * number(hop.right[col[i]]);
    }
    return;
  }
  for (int64_t i = 0; i < entries; i += together) {
    store(dots + i, dot_some<together>(hop, row, col, i, entries - 1));
  }
}

template <class T>
void edge_dots(const EdgeHop<T>& hop, Range rows) {
  using R = Real<T>;
  constexpr int64_t batch = 512;
  const int32_t* const rowptr = hop.matrix.rowptr;
  const R scale = hop.scale.value();
  int32_t row_of[batch + lanes<int32_t>];
  R dots[batch];
  int64_t row = rows.begin;
  for (int64_t first = rowptr[row], end = rowptr[rows.end]; first < end; first += batch) {
    // Each entry's row is listed beforehand, so that no branch below depends on where rows end.
    const int64_t entries = std::min(batch, end - first);
    for (int64_t listed = 0; listed < entries;) {
      const int64_t row_end = rowptr[row + 1] - first, stop = std::min(row_end, entries);
      do {
        store_raw(row_of + listed, Vec<int32_t>{} + int32_t(row), Whole{});
      } while ((listed += lanes<int32_t>) < stop);
      listed = stop;
      row += stop == row_end;
    }
    dot_entries(hop, row_of, hop.matrix.col + first, entries, dots);
    R* const out = hop.out + first;
    for_each_vector<R>(entries, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
      const Vec<R> before = hop.accumulates ? load(out + i, part) : Vec<R>{};
      store(out + i, scale * load(dots + i, part) + before, part);
    });
  }
}

}  // namespace
}  // namespace bifurdgl::cpu
