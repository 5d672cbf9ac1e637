// Dense products of a tile, for float64 and for GPUs before sm_80, and the choice between these and
// TensorProducts, whose interface they share.
#pragma once

#include "tensor_product.cuh"

namespace bifurdgl::cuda {

template <class T, int Width>
struct PlainProducts {
  using R = Real<T>;
  using Operand = SharedRows<Pack<T>>;

  static BIFURDGL_DEVICE Pack<T> operand(const Wide<T>& numbers, bool) {
    return Pack<T>::of(numbers);
  }

  static BIFURDGL_DEVICE void round(WeightColumns<T, Width>&, bool) {}

  // Four threads share a column, and each ends up with the sum of one of four rows.
  template <class Body>
  static BIFURDGL_DEVICE void multiply(Seat seat, const Operand& tile,
                                       const WeightColumns<T, Width>& weight, int height, bool,
                                       Body body) {
#pragma unroll 1
    for (int row = 0; row < height; row += 4) {
      R sum[4] = {};
#pragma unroll
      for (int i = 0; i < weight.packs; ++i) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          sum[r] += dot(Pack<T>(tile(row + r, weight.position(seat, i))), weight.pack[i]);
        }
      }
      const auto trade = [&](R even, R odd, int bit) {
        const bool is_odd = seat.t & bit;
        return (is_odd ? odd : even) + __shfl_xor_sync(whole_warp, is_odd ? even : odd, bit);
      };
      const R low = trade(sum[0], sum[1], 1), high = trade(sum[2], sum[3], 1);
      body(row + seat.t, seat.warp * 8 + seat.g, Numbers<R, 1>{{trade(low, high, 2)}});
    }
  }

  // A thread holds its lane's pack of adjacent rows.
  class Outer {
    using Own = Shape<T, Width>;
    static constexpr int rows = Width / Own::groups;

   public:
    BIFURDGL_DEVICE void add(const Team& team, const Operand& x, const Operand& s, int height,
                             bool) {
      constexpr int together = greatest<int>(least(rows, pack_size<T>), 4 / sizeof(T));
#pragma unroll 2
      for (int node = 0; node < height; ++node) {
        const Pack<T> right = s(node, team.lane());
#pragma unroll
        for (int r = 0; r < rows; ++r) {
          const int column = team.group() * rows + r;
          const auto left = x.template as<Pack<T, together>>()(node, column / together);
          add_scaled(sum_[r], left[rows < together ? column % together : r % together], right);
        }
      }
    }

    template <class Body>
    BIFURDGL_DEVICE void each(const Team& team, Body body) const {
#pragma unroll
      for (int r = 0; r < rows; ++r) {
        body(team.group() * rows + r, team.lane() * pack_size<T>, sum_[r]);
      }
    }

   private:
    Wide<T> sum_[rows] = {};
  };
};

template <class T, int Width>
using Products = std::conditional_t<has_tensor_cores && !std::is_same_v<T, double>,
                                    TensorProducts<T, Width>, PlainProducts<T, Width>>;

// Writes a thread's packs of an operand. Whatever lies outside the matrix becomes zero.
template <int Width, class T, int N, bool packed>
BIFURDGL_DEVICE void fill_operand(const Team& team, const SharedRows<Pack<T>>& tile,
                                  const Wides<T, N>& numbers, const Places<T, N, packed>& places,
                                  bool tf32) {
  const auto fill = [&](bool rounds) {
#pragma unroll
    for (int r = 0; r < N; ++r) {
      tile(team.group() + r * team.groups, team.lane()) =
          Products<T, Width>::operand(places.of[r].trim(numbers[r]), rounds);
    }
  };
  std::is_same_v<T, float>&& tf32 ? fill(true) : fill(false);
}

}  // namespace bifurdgl::cuda
