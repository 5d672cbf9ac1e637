// The threads of one call, and how work is split between them.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include <algorithm>

#include "../calls.h"

namespace bifurdgl::cpu {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

struct Range {
  int64_t begin, end;
};

struct Team {
  int thread, threads;

  void barrier() const {
    if (threads > 1) {
#pragma omp barrier
    }
  }

  // This thread's part of `count` equal items, which begins at a multiple of `unit`.
  Range share(int64_t count, int64_t unit = 1) const {
    const int64_t each = round_up(divide_up(count, threads), unit);
    return {std::min(count, each * thread), std::min(count, each * (thread + 1))};
  }

  // This thread's rows, when a row costs as much as `row_cost` entries besides its own.
  Range share(const Csr& matrix, bool gathers, int64_t row_cost) const {
    const auto cost = [&](int64_t row) {
      return row * row_cost + (gathers ? matrix.rowptr[row] : 0);
    };
    const auto row_at = [&](int64_t target) {
      int64_t low = 0, high = matrix.rows;
      while (low < high) {
        const int64_t middle = (low + high) / 2;
        cost(middle) < target ? low = middle + 1 : high = middle;
      }
      return low;
    };
    const Range mine = share(cost(matrix.rows));
    return {row_at(mine.begin), row_at(mine.end)};
  }
};

// A lone thread stays out of OpenMP, whose pool does not survive a fork.
template <class Body>
void in_parallel(int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    body(Team{omp_get_thread_num(), omp_get_num_threads()});
    return;
  }
#endif
  body(Team{0, 1});
}

}  // namespace bifurdgl::cpu
