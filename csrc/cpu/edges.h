// Preparing a graph on the CPU, where a new one may come at every step.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "../hop.h"
#include "team.h"

namespace bifurdgl::cpu {

// How many threads `edges` edges are worth. Each keeps a count for each of `keys`, and those counts
// never outnumber the edges.
inline int threads_for(int64_t edges, int64_t keys, const Launch& launch) {
  return int(std::clamp<int64_t>(edges / std::max<int64_t>(keys, 16384), 1, launch.workers));
}

// Calls body(row, first, last) for each row's share of `entries`.
template <class Body>
void each_row(const Csr& matrix, Range entries, Body body) {
  const int32_t* const rowptr = matrix.rowptr;
  int64_t row = std::upper_bound(rowptr, rowptr + matrix.rows, entries.begin) - rowptr - 1;
  for (int64_t first = entries.begin; first < entries.end; first = rowptr[++row]) {
    body(row, first, std::min<int64_t>(rowptr[row + 1], entries.end));
  }
}

// Compressed rows in the making; entry i comes from the edge or entry order[i].
struct Structure {
  int64_t rows, entries;
  int32_t *rowptr, *col, *order;
  BIFURDGL_FIELDS(rows, entries, rowptr, col, order)

  // A stable counting sort by `row`, in which walk(edges, place) calls place(edge, column) for each
  // of those edges in turn. Returns the count of empty rows, or -1 if some row is out of range.
  template <class Id, class Walk>
  int64_t sort(const Id* row, const Launch& launch, Walk walk) const {
    const int threads = threads_for(entries, rows, launch);
    // Each thread has one more count, of the rows that are out of range.
    const int64_t keys = rows + 1;
    std::vector<int32_t> starts(threads * keys);
    int64_t empty_rows = 0;
    in_parallel(threads, [&](Team team) {
      const Range mine = team.share(entries);
      int32_t* const next = starts.data() + team.thread * keys;
      const std::uint64_t beyond = rows;
      for (int64_t edge = mine.begin; edge < mine.end; ++edge) {
        ++next[std::min<std::uint64_t>(row[edge], beyond)];
      }
      team.barrier();
      if (team.thread == 0) empty_rows = accumulate(starts.data(), team.threads);
      team.barrier();
      if (empty_rows < 0) return;
      int32_t *const col = this->col, *const order = this->order;
      walk(mine, [&](int64_t edge, int32_t column) {
        // Stores that miss the cache would otherwise wait for each other.
        if (constexpr int64_t ahead = 24; edge + ahead < mine.end) {
          __builtin_prefetch(col + next[row[edge + ahead]], 1);
          __builtin_prefetch(order + next[row[edge + ahead]], 1);
        }
        const int32_t entry = next[row[edge]]++;
        col[entry] = column;
        order[entry] = edge;
      });
    });
    return empty_rows;
  }

  // The same for edges that come row by row, as a sampler's do, with columns below `cols`.
  template <class Id>
  int64_t copy(const Id* row, const Id* partner, int64_t cols) const {
    if (row[0] < 0 || row[entries - 1] >= rows) return -1;
    std::fill_n(rowptr, rows + 1, 0);
    int32_t *const ends = rowptr + 1, *const col = this->col, *const order = this->order;
    std::uint64_t highest = 0;
    for (int64_t edge = 0, count = entries; edge < count; ++edge) {
      highest = std::max<std::uint64_t>(highest, partner[edge]);
      ends[row[edge]] = edge + 1;
      col[edge] = partner[edge];
      order[edge] = edge;
    }
    int64_t empty_rows = 0;
    for (int32_t r = 0, end = 0; r < rows; ++r) {
      empty_rows += ends[r] == 0;
      ends[r] = end = std::max(end, ends[r]);
    }
    return highest < std::uint64_t(cols) ? empty_rows : -1;
  }

 private:
  // Turns each thread's counts into the entries at which it starts each row.
  int64_t accumulate(int32_t* counts, int threads) const {
    int64_t empty_rows = 0;
    int32_t total = rowptr[0] = 0;
    for (int64_t r = 0; r < rows; ++r) {
      for (int thread = 0; thread < threads; ++thread) {
        total += std::exchange(counts[thread * (rows + 1) + r], total);
      }
      rowptr[r + 1] = total;
      empty_rows += total == rowptr[r];
    }
    return total == entries ? empty_rows : -1;
  }
};

// Sorts the edges (row[e], partner[e]), whose ids are 4 or 8 bytes wide.
struct CompressCall {
  const void *row, *partner;
  int64_t id_bytes, cols;
  Structure out;
  BIFURDGL_FIELDS(row, partner, id_bytes, cols, out)
};

// Returns the count of empty rows, or -1 if an id is out of range.
inline int64_t compress(const CompressCall& call, const Launch& launch) {
  const auto sort = [&](auto id) {
    const auto* const row = static_cast<const decltype(id)*>(call.row);
    const auto* const partner = static_cast<const decltype(id)*>(call.partner);
    const int64_t entries = call.out.entries;
    // One thread that copies is as fast as about four that sort.
    if (entries && threads_for(entries, call.out.rows, launch) <= 4 &&
        std::is_sorted(row, row + entries)) {
      return call.out.copy(row, partner, call.cols);
    }
    bool in_range = true;
    const int64_t empty_rows = call.out.sort(row, launch, [&](Range edges, auto place) {
      std::uint64_t highest = 0;
      for (int64_t edge = edges.begin; edge < edges.end; ++edge) {
        highest = std::max<std::uint64_t>(highest, partner[edge]);
        place(edge, partner[edge]);
      }
      if (edges.begin < edges.end && highest >= std::uint64_t(call.cols)) {
        __atomic_store_n(&in_range, false, __ATOMIC_RELAXED);
      }
    });
    return in_range ? empty_rows : -1;
  };
  return call.id_bytes == 8 ? sort(int64_t{}) : sort(int32_t{});
}

struct TransposeCall {
  Csr matrix;
  Structure out;
  BIFURDGL_FIELDS(matrix, out)
};

inline void transpose(const TransposeCall& call, const Launch& launch) {
  call.out.sort(call.matrix.col, launch, [&](Range entries, auto place) {
    each_row(call.matrix, entries, [&](int64_t row, int64_t first, int64_t last) {
      for (int64_t entry = first; entry < last; ++entry) place(entry, row);
    });
  });
}

// out[e] = 1 / (row's degree ^ row_power * column's degree ^ column_power), for powers of 0, 1/2
// or 1. A degree counts entries, and is 1 at least.
struct NormalizeCall {
  Dtype dtype;
  Csr matrix;
  double row_power, column_power;
  const int32_t* column_degrees;  // a rowptr whose steps they are; null to count them here
  void* out;
  BIFURDGL_FIELDS(dtype, matrix, row_power, column_power, column_degrees, out)
};

// 1 / degree ^ power. Most degrees are small, and a table spares them a root and a division.
template <class R>
class InversePower {
 public:
  explicit InversePower(double power) : power(power) {
    for (int32_t count = 0; count < listed; ++count) table[count] = computed(count);
  }
  R operator()(int32_t count) const { return count < listed ? table[count] : computed(count); }

 private:
  R computed(int32_t count) const {
    const R degree = std::max(count, 1);
    return power == 0 ? 1 : 1 / (power == 1 ? degree : std::sqrt(degree));
  }

  static constexpr int32_t listed = 64;
  double power;
  R table[listed];
};

template <class R>
void normalize_as(const NormalizeCall& call, const Launch& launch) {
  const Csr& matrix = call.matrix;
  const InversePower<R> row_scale(call.row_power), column_scale(call.column_power);
  const auto step = [](const int32_t* rowptr, int64_t i) { return rowptr[i + 1] - rowptr[i]; };
  const int threads = threads_for(matrix.entries, matrix.cols, launch);
  const bool counts_columns = !call.column_degrees && call.column_power != 0;
  std::vector<int32_t> counts(counts_columns ? threads * matrix.cols : 0);
  std::vector<R> of_column(matrix.cols);
  in_parallel(threads, [&](Team team) {
    const Range entries = team.share(matrix.entries), columns = team.share(matrix.cols);
    const int32_t* const col = matrix.col;
    if (counts_columns) {
      int32_t* const own = counts.data() + team.thread * matrix.cols;
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) ++own[col[entry]];
      team.barrier();
    }
    for (int64_t i = columns.begin; i < columns.end; ++i) {
      int32_t degree = call.column_degrees ? step(call.column_degrees, i) : 0;
      for (size_t at = i; at < counts.size(); at += matrix.cols) degree += counts[at];
      of_column[i] = column_scale(degree);
    }
    team.barrier();
    R* const out = static_cast<R*>(call.out);
    each_row(matrix, entries, [&](int64_t row, int64_t first, int64_t last) {
      const R of_row = row_scale(step(matrix.rowptr, row));
      for (int64_t entry = first; entry < last; ++entry)
        out[entry] = of_row * of_column[col[entry]];
    });
  });
}

inline void normalize(const NormalizeCall& call, const Launch& launch) {
  call.dtype == Dtype::float64 ? normalize_as<double>(call, launch)
                               : normalize_as<float>(call, launch);
}

}  // namespace bifurdgl::cpu
