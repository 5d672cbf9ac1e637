// Turns each hop of hop.h into a launch.
#pragma once

#include <utility>

#include "backward.cuh"
#include "device.cuh"
#include "edges.cuh"
#include "forward.cuh"
#include "segments.cuh"

namespace bifurdgl::cuda {

// Kernels count a row's bytes in 32 bits.
inline void check_width(int64_t width) {
  if (width < 1 << 28) return;
  throw std::runtime_error("features are under 2^28 wide on CUDA, got " + std::to_string(width));
}

inline void check_numbering(const Nonlinearity& f) {
  if (f.dropout.row_ids) throw std::runtime_error("row_ids must be absent on CUDA, got some");
}

inline const Tile* records_of(const Csr& matrix) {
  if (matrix.schedule.records) return static_cast<const Tile*>(matrix.schedule.records);
  throw std::runtime_error("a matrix needs a schedule to run on CUDA, got none");
}

template <class T>
bool is_packed(const Sum<T>& sum) {
  return are_packed<T>(sum.width, sum.gathered.data, sum.added[0].data, sum.added[1].data);
}
template <class T>
bool is_packed(const ForwardHop<T>& hop) {
  return is_packed(hop.sum) && are_packed<T>(hop.out_width, hop.bias, hop.pre, hop.out);
}
template <class T>
bool is_packed(const BackwardHop<T>& hop) {
  return is_packed(hop.sum) &&
         are_packed<T>(hop.out_width, hop.basis, hop.projected, hop.carried[0].data,
                       hop.carried[1].data, hop.weight, hop.input, hop.out);
}

template <class Body>
void with_packing(bool packed, Body body) {
  packed ? body(std::true_type{}) : body(std::false_type{});
}

template <class T>
inline constexpr int widest = sizeof(T) == 8 ? 64 : 128;

template <int Width>
using WidthTag = std::integral_constant<int, Width>;

// Calls body(Width, packed) for the hop's kernel. Rare cases have fewer, to keep the build short.
template <class T, class Hop, class Body>
void with_variant(const Hop& hop, Body body) {
  const int64_t width = greatest(hop.sum.width, hop.out_width);
  check_width(width);
  check_numbering(hop.f);
  with_packing(is_packed(hop), [&](auto packed) {
    if (!hop.weight && width > 8 * pack_size<T>) return body(WidthTag<sliced>{}, packed);
    if (!hop.weight) return body(WidthTag<narrow>{}, packed);
    if constexpr (packed && sizeof(T) < 8) {
      if (width <= 32) return body(WidthTag<32>{}, packed);
    }
    if (width <= 64) return body(WidthTag<64>{}, packed);
    if (width <= widest<T>) return body(WidthTag<widest<T>>{}, packed);
    throw std::runtime_error("a fused weight of this type is at most " + std::to_string(widest<T>) +
                             " wide on CUDA, got " + std::to_string(width));
  });
}

// Scratch is the segments' sums and three sets of gradient parts, which hops take in turn. The
// general layer adds its norms' statistics, and matrices that last for one hop.
struct ScratchSize {
  int64_t segments = 0, parts = 0, statistics = 0, temporary = 0;  // counts of numbers
  int64_t temporaries = 0;

  int64_t statistics_start() const { return segments + 3 * parts; }
  int64_t temporary_start(int64_t i) const {
    return statistics_start() + statistics + i * temporary;
  }
  int64_t total() const { return temporary_start(temporaries); }
};

// Runs hops in order. Without a device it only measures the scratch that they need.
template <class T>
class Launcher {
  using R = Real<T>;

 public:
  explicit Launcher(int workers) : workers_(workers) {}
  Launcher(Device& device, ScratchSize size)
      : workers_(device.call.workers),
        device_(&device),
        scratch_(static_cast<R*>(device.call.scratch)),
        size_(size) {}

  ScratchSize size() const { return size_; }

  void operator()(const ForwardHop<T>& hop) {
    with_variant<T>(hop, [&](auto width, auto packed) {
      sum_segments(hop.sum);
      if (!device_) return;
      const Plan<R> plan = divide<width>(hop.sum, forward_threads<T>(width), packed);
      const int operands = ForwardSteps<T, width, packed>::operands;
      device_->launch<forward_kernel<T, width, packed>>(grid<width>(plan, operands), hop, plan);
    });
  }

  void operator()(const BackwardHop<T>& hop) {
    if (hop.only_sums()) return (*this)(hop.as_forward());
    with_variant<T>(hop, [&](auto width, auto packed) {
      sum_segments(hop.sum);
      const Plan<R> plan = divide<width>(hop.sum, backward_threads<T>(width), packed);
      const Reductions<R> own = reserve_parts<width>(hop, plan);
      if (!device_) return;
      const int operands = BackwardSteps<T, width, packed>::operands;
      device_->launch<backward_kernel<T, width, packed>>(grid<width>(plan, operands), hop, plan,
                                                         own, take_earlier(own, plan.blocks));
    });
  }

  void operator()(const EdgeHop<T>& hop) {
    check_width(hop.width);
    const Tile* const records = records_of(hop.matrix);
    if (!device_) return;
    const Grid grid{hop.matrix.schedule.tiles + hop.matrix.schedule.segments, edge_threads, 0};
    // Four packs for each lane keep loads in flight, and the shuffles few.
    const int lanes = power_of_two(ceil_div(hop.width, 4 * pack_size<T>), warp_size);
    with_packing(are_packed<T>(hop.width, hop.left, hop.right), [&](auto packed) {
      device_->launch<edge_kernel<T, packed>>(grid, hop, records, lanes);
    });
  }

  // Completes every gradient so far.
  void finish() {
    if (!device_) return;
    const Reductions<R> older = take_earlier({}, workers_), newer = take_earlier({}, workers_);
    const Grid grid{least(greatest(older.slices, newer.slices), workers_), reducing_threads,
                    reducing_threads * sizeof(Wide<R>)};
    device_->launch<reduce_kernel<R>>(grid, older, newer);
  }

 protected:
  static int64_t padded(int64_t count) { return ceil_div(count, 32) * 32; }

  // A function that reserves room for one gradient after another in the next set of parts.
  auto next_parts() {
    const int64_t start = size_.segments + turn_++ % 3 * size_.parts;
    return [this, start, used = int64_t(0)](R* out, int count, int rows, int stride, int64_t height,
                                            int64_t width) mutable -> Reduction<R> {
      if (!out) return {};
      R* parts = scratch_ ? scratch_ + start + used : nullptr;
      used += padded(int64_t(count) * rows * stride);
      size_.parts = greatest(size_.parts, used);
      return {parts, out, count, rows * stride, stride, int(height), int(width)};
    };
  }

  // The gradients that a launch of `blocks` blocks must finish, as it leaves its `own` in parts.
  Reductions<R> take_earlier(const Reductions<R>& own, int blocks) {
    return std::exchange(older_, std::exchange(newer_, own)).spread_over(blocks);
  }

  const int workers_;
  Device* const device_ = nullptr;
  R* const scratch_ = nullptr;
  ScratchSize size_;

 private:
  template <int Width>
  static Grid grid(const Plan<R>& plan, int operands) {
    const Team team = Shape<T, Width>::team(plan.lanes);
    const Layout<T> layout(team, Width > 0 ? operands : 0, plan.batches);
    return {plan.blocks, team.threads(), layout.bytes()};
  }

  // Blocks stay resident, about `threads` on a multiprocessor, and take tiles in a fixed rotation,
  // which fixes the order of every sum.
  template <int Width>
  Plan<R> divide(const Sum<T>& sum, int threads, bool packed, bool by_segments = false) const {
    const Csr& matrix = sum.matrix;
    Plan<R> plan{};
    plan.rows = matrix.rows;
    plan.segment_sums = scratch_;
    if (sum.gathered.data) {
      const Schedule& schedule = matrix.schedule;
      plan.schedule = records_of(matrix) + (by_segments ? schedule.tiles : 0);
      plan.tiles = int(by_segments ? schedule.segments : schedule.tiles);
      plan.batches = int(ceil_div(schedule.longest, batch_size));
    } else {
      plan.even_rows = int(least<int64_t>(tile_rows, matrix.rows / workers_ + 1));
      plan.tiles = int(ceil_div(matrix.rows, plan.even_rows));
    }
    if (device_) {
      plan.tf32 = device_->call.tf32;
      // A launch adds up parts from two launches earlier before it waits, so those must be done.
      plan.hurries = turn_ == 0;
      plan.is_large = matrix.cols * sum.width * int64_t(sizeof(T)) > device_->cache_bytes;
      plan.marked = packed && plan.is_large && matrix.schedule.marked_col;
      plan.col = plan.marked ? matrix.schedule.marked_col : matrix.col;
    }
    plan.lanes = Shape<T, Width>::team(Shape<T, Width>::lanes_for(sum.width)).lanes;
    const int64_t slices = Width > 0 ? 1 : ceil_div(sum.width, plan.lanes * pack_size<T>);
    const int resident = workers_ * (threads / Shape<T, Width>::team(plan.lanes).threads());
    plan.row_blocks = least(plan.tiles, greatest(1, int(resident / slices)));
    plan.blocks = int(plan.row_blocks * slices);
    return plan;
  }

  void sum_segments(const Sum<T>& sum) {
    const int64_t segments = sum.gathered.data ? sum.matrix.schedule.segments : 0;
    size_.segments = greatest(size_.segments, padded(segments * sum.width));
    if (segments == 0 || !device_) return;
    const Plan<R> plan = divide<sliced>(sum, forward_threads<T>(sliced), is_packed(sum), true);
    with_packing(is_packed(sum), [&](auto packed) {
      device_->launch<segment_kernel<T, packed>>(grid<sliced>(plan, 0), sum, plan);
    });
  }

  template <int Width>
  Reductions<R> reserve_parts(const BackwardHop<T>& hop, const Plan<R>& plan) {
    auto reserve = next_parts();
    const int warps = Shape<T, Width>::team(plan.lanes).warps();
    const int columns = plan.blocks / plan.row_blocks * plan.lanes * pack_size<T>;
    const auto dot = [&](R* out) {
      return reserve(out, plan.blocks * warps, 1, pack_size<R>, 1, 1);
    };
    return {{
        reserve(hop.weight_grad, plan.blocks, Width, Width, hop.out_width, hop.sum.width),
        reserve(hop.bias_grad, plan.row_blocks * warps, 1, columns, 1, hop.sum.width),
        dot(hop.coeff_grad),
        dot(hop.carried_grad[0]),
        dot(hop.carried_grad[1]),
    }};
  }

  int64_t turn_ = 0;
  Reductions<R> older_,
      newer_;  // the gradients of the last two launches that left any, still in parts
};

}  // namespace bifurdgl::cuda
