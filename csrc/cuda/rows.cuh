// How the general layer's row kernels divide a matrix. They gather nothing, and never start early.
//
// A thread keeps one pack of columns and goes down the rows, so its parameters and its sums over
// rows stay in registers. Rows too wide for a warp are cut into slices, each with blocks of its
// own.
#pragma once

#include "../general_hop.h"
#include "reduction.cuh"

namespace bifurdgl::cuda {

inline constexpr int row_threads = 256;

// How many blocks should share a multiprocessor, which caps a thread's registers.
template <class T>
inline constexpr int resident_row_blocks = std::is_same_v<T, float> ? 3 : 2;

// LayerNorm needs sums over whole rows. With several slices, earlier launches leave each slice's
// part of them in `row_parts`, and write nothing else.
enum class Pass { moments, means, last };

template <class R>
struct RowPlan {
  int64_t rows;
  int width, lanes, slices;
  int row_blocks;  // for each slice, which take turns at the rows
  Pass pass = Pass::last;
  Numbers<R, 2>* row_parts = nullptr;  // (2, rows, slices)

  int blocks() const { return row_blocks * slices; }
};

// The pack whose i-th number is body(i).
template <class T, class Body>
BIFURDGL_DEVICE Wide<T> for_pack(Body body) {
  Wide<T> numbers;
#pragma unroll
  for (int i = 0; i < pack_size<T>; ++i) numbers.at[i] = body(i);
  return numbers;
}

template <class T>
BIFURDGL_DEVICE Wide<T> widened(const Pack<T>& pack) {
  return for_pack<T>([&](int i) { return pack[i]; });
}

template <class R, int N>
BIFURDGL_DEVICE R total(const Numbers<R, N>& numbers) {
  R sum = numbers[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum += numbers[i];
  return sum;
}

// A thread's pack of one row. A matrix that is null reads as zeros, and is not written.
template <class T, bool packed>
struct Spot {
  int64_t row;
  Place<T, packed> place;

  BIFURDGL_DEVICE Pack<T> load(const T* matrix) const {
    return matrix ? place.load(matrix) : Pack<T>{};
  }
  template <Use use = Use::normal>
  BIFURDGL_DEVICE void store(T* matrix, const Wide<T>& numbers) const {
    if (matrix) place.template store<use>(matrix, numbers);
  }
};

// One thread's view of a launch.
template <class T>
class Rows {
  using R = Real<T>;

 public:
  const RowPlan<R>& plan;
  const Team team;
  const int row_block, slice, column;

  BIFURDGL_DEVICE explicit Rows(const RowPlan<R>& plan)
      : plan(plan),
        team{plan.lanes, row_threads >> (__ffs(plan.lanes) - 1), threadIdx.x},
        row_block(blockIdx.x / plan.slices),
        slice(blockIdx.x - row_block * plan.slices),
        column((slice * team.lanes + team.lane()) * pack_size<T>) {}

  // Calls body(spot) for this thread's rows. Groups beyond the last row go round too, as shuffles
  // name the whole warp.
  template <bool packed, class Body>
  BIFURDGL_DEVICE void each(Body body) const {
    const int stride = plan.row_blocks * team.groups;
#pragma unroll 1
    for (int64_t first = row_block * team.groups; first < plan.rows; first += stride) {
      const int64_t row = first + team.group();
      body(Spot<T, packed>{row, {int(row), column, plan.width, row < plan.rows}});
    }
  }

  // This thread's pack of a vector with a number for each column, or else `absent` in each.
  BIFURDGL_DEVICE Wide<T> parameter(const R* vector, R absent = 0) const {
    return for_pack<T>(
        [&](int i) { return vector && column + i < plan.width ? vector[column + i] : absent; });
  }

  // Every lane of a group gets the same sum. The whole warp must call this.
  BIFURDGL_DEVICE R sum_in_group(R x) const {
#pragma unroll 1
    for (int distance = team.lanes / 2; distance > 0; distance /= 2) {
      x += __shfl_xor_sync(whole_warp, x, distance);
    }
    return x;
  }

  // Merges the block's groups in pairs, lane by lane, into the first one's `own`. Every thread must
  // call this, with room in shared memory for one `Value` each. It may be called again at once:
  // each round has slots of its own, so the other rounds' barriers lie between a slot's two uses.
  template <class Value, class Merge>
  BIFURDGL_DEVICE void merge_groups(Value& own, Merge merge) const {
    Value* const exchange = reinterpret_cast<Value*>(shared_memory()) + team.thread;
#pragma unroll 1
    for (int half = team.groups / 2; half > 0; half /= 2) {
      if (team.group() >= half && team.group() < 2 * half) *exchange = own;
      __syncthreads();  // the upper half has handed over
      if (team.group() < half) merge(own, exchange[half * team.lanes]);
    }
  }

  // Leaves the block's part of one row of a gradient. Every thread must call this.
  BIFURDGL_DEVICE void leave_part(const Reduction<R>& job, Wide<T> sum, int row = 0) const {
    if (!job.out) return;
    merge_groups(sum, [](Wide<T>& own, const Wide<T>& other) { add_scaled(own, R(1), other); });
    if (team.group() == 0) job.store(row_block, row * job.stride + column, sum);
  }

  // The parts, one for each slice, that `pass` leaves of a row.
  BIFURDGL_DEVICE Numbers<R, 2>* row_parts(Pass pass, int64_t row) const {
    return plan.row_parts + (int(pass) * plan.rows + row) * plan.slices;
  }
  BIFURDGL_DEVICE void leave_row_part(int64_t row, const Numbers<R, 2>& part) const {
    if (team.lane() == 0 && row < plan.rows) row_parts(plan.pass, row)[slice] = part;
  }
  // The sum of term(part, slice) over those parts. The whole warp must call this.
  template <class Summand>
  BIFURDGL_DEVICE R sum_row_parts(Pass pass, int64_t row, Summand term) const {
    R sum = 0;
#pragma unroll 1
    for (int i = team.lane(); i < plan.slices && row < plan.rows; i += team.lanes) {
      sum += term(row_parts(pass, row)[i], i);
    }
    return sum_in_group(sum);
  }

  BIFURDGL_DEVICE int columns_in(int some_slice) const {
    const int whole = team.lanes * pack_size<T>;
    return least(whole, plan.width - some_slice * whole);
  }
};

}  // namespace bifurdgl::cuda
