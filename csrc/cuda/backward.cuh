// The kernel of a BackwardHop. `packed` promises that are_packed holds for all of its matrices.
#pragma once

#include "nonlinearity.cuh"
#include "pipeline.cuh"
#include "product.cuh"
#include "reduction.cuh"

namespace bifurdgl::cuda {

// The steps that run_tiles takes. The operands are s and f(input), and the result starts as
// f'(input).
template <class T, int Width, bool packed>
class BackwardSteps {
  using R = Real<T>;
  static constexpr int rows = Shape<T, Width>::rows;
  static constexpr int padded =
      Width > 0 ? Width : 32;  // without a weight, any width that compiles
  using At = Places<T, rows, packed>;
  using Dense = Products<T, padded>;

 public:
  static constexpr int operands = 2;
  static constexpr bool loads_early = sizeof(T) < 8 && Width <= 64;
  // Measured at width 64, fetching ahead made this kernel slower.
  static constexpr bool fetches_ahead = Width != 64;
  struct Loaded {
    Packs<T, rows> carried[2], projected, input;
  };

  const Gather<T, Width, packed> gather;

  BIFURDGL_DEVICE BackwardSteps(const BackwardHop<T>& hop, const Plan<R>& plan,
                                const Reductions<R>& own, const Reductions<R>& earlier)
      : gather(hop.sum, plan, operands), hop_(hop), plan_(plan), own_(own), earlier_(earlier) {}

  BIFURDGL_DEVICE void begin() {
    if constexpr (Width > 0 && !rereads_weight) read_weight();
    if (int(gather.team.thread) == gather.team.threads() - 1) {
      const R own[] = {hop_.coeff.value(), gather.scale_of(hop_.carried[0]),
                       gather.scale_of(hop_.carried[1])};
      Header<R>& header = gather.header();
      header.coeff = own[0], header.carried[0] = own[1], header.carried[1] = own[2];
    }
    earlier_.finish(&gather.template shared<Wide<R>>(gather.layout.carries));
  }

  BIFURDGL_DEVICE void start() {
    // What the forward pass saved has long left the cache.
    if (hop_.projected) gather.places(0).prefetch(hop_.projected);
    if constexpr (Width > 0) {
      linearize(0, load_input(0));
      if constexpr (!rereads_weight) Dense::round(weight_, plan_.tf32);
    }
  }

  BIFURDGL_DEVICE void prefetch(int turn) const {
    if (!plan_.is_large || plan_.marked) return;
    if (hop_.projected) gather.places(turn).prefetch(hop_.projected);
    if (reads_input()) gather.places(turn, hop_.out_width).prefetch(hop_.input);
  }

  BIFURDGL_DEVICE void load_early(const At& places, Loaded& loaded) const {
    if constexpr (loads_early) load_most(places, loaded);
  }

  BIFURDGL_DEVICE void load_late(int turn, const At& places, Loaded& loaded) const {
    if constexpr (!loads_early) load_most(places, loaded);
    const T* const second = hop_.carried[1].data;
    if (second) loaded.carried[1] = places.load(second);
    if (Width <= 0 || turn > 0) loaded.input = load_input(turn);
  }

  BIFURDGL_DEVICE void finish_rows(int turn, const At& places, const Loaded& loaded) {
    const Header<R>& scales = gather.header();
    const Wides<T, rows> t =
        gather.total(turn, places, [&] { return places.load(hop_.sum.added[0].data); });
    if (hop_.basis) places.store(hop_.basis, t);
    Wides<T, rows> s{};
    add_scaled(s, scales.coeff, t);
    dots_.at[0] += dot(loaded.projected, t);
    const auto carry = [&](int i) {
      const Packs<T, rows>& carried = loaded.carried[i];
      dots_.at[1 + i] += dot(loaded.projected, carried);
      if (const R scale = scales.carried[i]; scale != 0) add_scaled(s, scale, carried);
    };
    carry(0);
    if (hop_.carried[1].data) carry(1);
    if (hop_.bias_grad) {
#pragma unroll
      for (int r = 0; r < rows; ++r) add_scaled(bias_grad_, R(1), loaded.carried[0][r]);
    }
    if constexpr (Width > 0) {
      fill_operand<padded>(gather.team, gather.operand(0), s, places, plan_.tf32);
      if (turn > 0) linearize(turn, loaded.input);
      if constexpr (rereads_weight) read_weight();
    } else if (hop_.out) {
      if (!hop_.f.is_identity()) {
        const Wides<T, rows> slope = activate_rows(hop_.f, loaded.input, places).slope;
#pragma unroll
        for (int r = 0; r < rows; ++r) s.at[r] = times(s[r], slope[r]);
      }
      places.store(hop_.out, s);
    }
  }

  BIFURDGL_DEVICE void multiply(int turn) {
    const auto s = gather.operand(0);
    const int height = gather.height(turn);
    if (hop_.out) {
      if constexpr (rereads_weight) Dense::round(weight_, plan_.tf32);
      Dense::multiply(gather.team, s, weight_, height, plan_.tf32,
                      [&](int row, int column, const auto& numbers) {
                        auto& result = gather.result().at(row, column, numbers);
                        result = times(numbers, result);
                      });
    }
    if (hop_.weight_grad) weight_grad_.add(gather.team, gather.operand(1), s, height, plan_.tf32);
  }

  BIFURDGL_DEVICE void store(int turn) const {
    if (hop_.out) gather.store_result(turn, hop_.out, hop_.out_width);
  }

  // The block leaves one part of the weight's gradient, and each warp one part of the others.
  BIFURDGL_DEVICE void end() const {
    const int warps = gather.team.warps(), warp = gather.team.thread / warp_size;
    const int lane = gather.team.thread % warp_size;
    if (const Reduction<R>& job = own_.of[own_.weight]; Width > 0 && job.out) {
      weight_grad_.each(gather.team, [&](int row, int column, const auto& numbers) {
        job.store(blockIdx.x, row * padded + column, numbers);
      });
    }
    if (const Reduction<R>& job = own_.of[own_.bias]; job.out) {
      const Wide<T> sum = gather.team.sum_in_warp(bias_grad_);
      if (lane < gather.team.lanes) job.store(gather.first_tile * warps + warp, gather.column, sum);
    }
    if (hop_.projected) {
      const auto sum = Team{1, warp_size}.sum_in_warp(dots_);
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const Reduction<R>& job = own_.of[own_.first_dot + i];
        if (lane == 0 && job.out) job.store(int(blockIdx.x) * warps + warp, 0, Wide<R>{{sum[i]}});
      }
    }
  }

 private:
  // The widest weight and its gradient would together take half of the registers.
  static constexpr bool rereads_weight = Width == 128 && sizeof(T) == 4;

  BIFURDGL_DEVICE void read_weight() {
    weight_.template load<packed, true>(gather.team, hop_.weight, int(hop_.sum.width),
                                        int(hop_.out_width));
  }

  BIFURDGL_DEVICE bool reads_input() const { return hop_.weight_grad || !hop_.f.is_identity(); }

  BIFURDGL_DEVICE Packs<T, rows> load_input(int turn) const {
    if (!reads_input()) return {};
    return gather.places(turn, hop_.out_width).template load<Use::once>(hop_.input);
  }

  BIFURDGL_DEVICE void load_most(const At& places, Loaded& loaded) const {
    if (hop_.carried[0].data) loaded.carried[0] = places.load(hop_.carried[0].data);
    if (hop_.projected) loaded.projected = places.template load<Use::once>(hop_.projected);
  }

  BIFURDGL_DEVICE void linearize(int turn, const Packs<T, rows>& input) const {
    const auto places = gather.places(turn, hop_.out_width);
    const Activated<T, rows> f = activate_rows(hop_.f, input, places);
    fill_operand<padded>(gather.team, gather.operand(1), f.value, places, plan_.tf32);
#pragma unroll
    for (int r = 0; r < rows; ++r) gather.result()(gather.row(r), gather.team.lane()) = f.slope[r];
  }

  const BackwardHop<T>& hop_;
  const Plan<R>& plan_;
  const Reductions<R>&own_, &earlier_;
  WeightColumns<T, padded> weight_;
  typename Dense::Outer weight_grad_;
  Wide<T> bias_grad_{};
  Numbers<R, 3> dots_{};  // coeff_grad, then each carried_grad
};

// How many threads should share a multiprocessor, which caps a thread's registers.
template <class T>
constexpr int backward_threads(int width) {
  return sizeof(T) == 8 && width > 0 ? 256 : 512;
}

// Leaves this hop's gradients in parts, and finishes those of the hop two launches earlier.
template <class T, int Width, bool packed>
__global__ void __launch_bounds__(Shape<T, Width>::most_threads,
                                  backward_threads<T>(Width) / Shape<T, Width>::most_threads)
    backward_kernel(const __grid_constant__ BackwardHop<T> hop,
                    const __grid_constant__ Plan<Real<T>> plan,
                    const __grid_constant__ Reductions<Real<T>> own,
                    const __grid_constant__ Reductions<Real<T>> earlier) {
  BackwardSteps<T, Width, packed> steps(hop, plan, own, earlier);
  run_tiles(steps.gather, steps);
}

}  // namespace bifurdgl::cuda
