// The kernel of a ForwardHop. `packed` promises that are_packed holds for all of its matrices.
#pragma once

#include "nonlinearity.cuh"
#include "pipeline.cuh"
#include "product.cuh"

namespace bifurdgl::cuda {

// The steps that run_tiles takes.
template <class T, int Width, bool packed>
class ForwardSteps : public NoSteps {
  using R = Real<T>;
  static constexpr int rows = Shape<T, Width>::rows;
  static constexpr int padded =
      Width > 0 ? Width : 32;  // without a weight, any width that compiles
  using At = Places<T, rows, packed>;
  using Dense = Products<T, padded>;

 public:
  static constexpr int operands = 1;
  using Loaded = Packs<T, rows>;

  const Gather<T, Width, packed> gather;

  BIFURDGL_DEVICE ForwardSteps(const ForwardHop<T>& hop, const Plan<R>& plan)
      : gather(hop.sum, plan, operands), hop_(hop), plan_(plan) {}

  BIFURDGL_DEVICE void begin() {
    if constexpr (Width > 0) {
      weight_.template load<packed, false>(gather.team, hop_.weight, int(hop_.sum.width),
                                           int(hop_.out_width));
    }
    if (hop_.bias && gather.team.group() == 0) {
      gather.pack_at(gather.layout.bias) =
          Place<T, packed>(0, gather.column, int(hop_.sum.width)).load_parameter(hop_.bias);
    }
  }

  BIFURDGL_DEVICE void start() {
    if constexpr (Width > 0) Dense::round(weight_, plan_.tf32);
  }

  BIFURDGL_DEVICE void load_early(const At& places, Loaded& loaded) const {
    const T* const added = hop_.sum.added[0].data;
    if (added) loaded = places.load(added);
  }

  BIFURDGL_DEVICE void finish_rows(int turn, const At& places, const Loaded& added) const {
    Wides<T, rows> z = gather.total(turn, places, [&] { return added; });
    if (hop_.bias) {
      const Wide<T> bias = gather.pack_at(gather.layout.bias);
#pragma unroll
      for (int r = 0; r < rows; ++r) add_scaled(z.at[r], R(1), bias);
    }
    if (hop_.pre) places.template store<Use::once>(hop_.pre, z);
    const Wides<T, rows> x = activate_rows(hop_.f, z, places).value;
    if constexpr (Width > 0) {
      fill_operand<padded>(gather.team, gather.operand(0), x, places, plan_.tf32);
    } else {
      places.store(hop_.out, x);
    }
  }

  BIFURDGL_DEVICE void multiply(int turn) const {
    Dense::multiply(gather.team, gather.operand(0), weight_, gather.height(turn), plan_.tf32,
                    [&](int row, int column, const auto& numbers) {
                      gather.result().at(row, column, numbers) = numbers;
                    });
  }

  BIFURDGL_DEVICE void store(int turn) const {
    gather.store_result(turn, hop_.out, hop_.out_width);
  }

 private:
  const ForwardHop<T>& hop_;
  const Plan<R>& plan_;
  WeightColumns<T, padded> weight_;
};

// How many threads should share a multiprocessor, which caps a thread's registers.
template <class T>
constexpr int forward_threads(int width) {
  return sizeof(T) == 8 ? (width > 0 ? 256 : 512) : width <= 0 ? 768 : 512;
}

template <class T, int Width, bool packed>
__global__ void __launch_bounds__(Shape<T, Width>::most_threads,
                                  forward_threads<T>(Width) / Shape<T, Width>::most_threads)
    forward_kernel(const __grid_constant__ ForwardHop<T> hop,
                   const __grid_constant__ Plan<Real<T>> plan) {
  ForwardSteps<T, Width, packed> steps(hop, plan);
  run_tiles(steps.gather, steps);
}

}  // namespace bifurdgl::cuda
