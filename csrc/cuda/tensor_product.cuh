// Dense products of a tile on tensor cores.
//
// A sum over k may take its terms in any order, and a product's rows and columns may be dealt out
// in any order too. So each thread takes whichever numbers lie side by side in shared memory.
#pragma once

#include "block.cuh"

namespace bifurdgl::cuda {

// The nearest TF32 number. This can turn a NaN into zero.
BIFURDGL_DEVICE uint32_t nearest_tf32(uint32_t bits) { return (bits + 0x1000) & ~0x1fffu; }

// A thread's four numbers of a row or column, out of the 16 that one step sums over. With `split`,
// a float is the sum of two TF32 numbers. The low ones have random signs, so it does no harm that
// tensor cores cut them short, and that their product is left out.
template <class T, bool split>
struct Factor {
  static constexpr int words = Pack<T, 4>::words;
  uint32_t high[words], low[split ? words : 1];

  Factor() = default;
  BIFURDGL_DEVICE explicit Factor(const Pack<T, 4>& x) {
#pragma unroll
    for (int i = 0; i < words; ++i) {
      high[i] = split ? nearest_tf32(x.word[i]) : x.word[i];
      if constexpr (split) low[i] = bits_as<uint32_t>(x[i] - bits_as<float>(high[i]));
    }
  }
};

// sum += (top, bottom) * right, over 16 terms, or for floats over the first 8 if `halved`.
template <bool halved = false, class T, bool split>
BIFURDGL_DEVICE void multiply_step(float (&sum)[4], const Factor<T, split>& top,
                                   const Factor<T, split>& bottom, const Factor<T, split>& right) {
  const auto add = [](float (&to)[4], const uint32_t* a, const uint32_t* b, const uint32_t* c) {
#pragma unroll
    for (int i = 0; i < (halved ? 2 : Factor<T, split>::words); i += 2)
      multiply_add<T>(to, a + i, b + i, c + i);
  };
  if constexpr (split) {
    // Tensor cores round towards zero, which over a long sum and 64 layers would shrink the signal.
    float part[4] = {};
    add(part, top.low, bottom.low, right.high);
    add(part, top.high, bottom.high, right.low);
    add(part, top.high, bottom.high, right.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += part[i];
  } else {
    add(sum, top.high, bottom.high, right.high);
  }
}

// A thread's place in its warp's fragments, named as in multiply_add.
struct Seat {
  int warp, g, t;

  BIFURDGL_DEVICE Seat(const Team& team)
      : warp(team.thread / warp_size), g(team.thread % warp_size / 4), t(team.thread % 4) {}
};

// The columns of M that this warp owns, in registers: the weight (depth, columns), or its
// transpose.
template <class T, int Width>
class WeightColumns {
 public:
  static constexpr int packs = Width / pack_size<T> / 4;
  Pack<T> pack[packs];

  // Which pack of a row the thread's i-th one meets. Eight threads' loads cover all the banks.
  static BIFURDGL_DEVICE int position(Seat seat, int i) {
    return packs == 1 ? seat.t : i / 2 * 8 + seat.t * 2 + i % 2;
  }

  template <bool packed, bool transposed>
  BIFURDGL_DEVICE void load(Seat seat, const Real<T>* weight, int depth, int columns) {
    const int column = seat.warp * 8 + seat.g;
#pragma unroll
    for (int i = 0; i < packs; ++i) {
      const int first = position(seat, i) * pack_size<T>;
      Wide<T> numbers{};
      if constexpr (transposed) {
        numbers = Place<T, packed>(column, first, depth, column < columns).load_parameter(weight);
      } else {
#pragma unroll
        for (int k = 0; k < pack_size<T>; ++k) {
          const bool inside = column < columns && first + (packed ? 0 : k) < depth;
          if (inside) numbers.at[k] = weight[(first + k) * columns + column];
        }
      }
      pack[i] = Pack<T>::of(numbers);
    }
  }
};

template <class T, int Width>
struct TensorProducts {
  using Operand = SharedRows<Pack<T>>;

  // The form in which a product takes its numbers. Tensor cores would cut a float short.
  static BIFURDGL_DEVICE Pack<T> operand(const Wide<T>& numbers, bool tf32) {
    Pack<T> pack = Pack<T>::of(numbers);
    if (std::is_same_v<T, float> && tf32) {
#pragma unroll
      for (uint32_t& word : pack.word) {
        const float x = bits_as<float>(word);
        word = x == x ? nearest_tf32(word) : 0x7fffffff;
      }
    }
    return pack;
  }

  // The same for a weight. A split one keeps all of its bits.
  static BIFURDGL_DEVICE void round(WeightColumns<T, Width>& weight, bool tf32) {
    if constexpr (std::is_same_v<T, float>) {
      if (!tf32) return;
#pragma unroll
      for (Pack<T>& pack : weight.pack) pack = operand(bits_as<Wide<T>>(pack), true);
    }
  }

  // Calls body(row, column, pair) with two adjacent numbers of tile * M at a time, for `height`
  // rows or more.
  template <class Body>
  static BIFURDGL_DEVICE void multiply(Seat seat, const Operand& tile,
                                       const WeightColumns<T, Width>& weight, int height, bool tf32,
                                       Body body) {
    with_split(tf32, [&](auto split) {
      if (height > 16) return multiply_rows<split, 2>(seat, tile, weight, body);
      multiply_rows<split, 1>(seat, tile, weight, body);
    });
  }

  // The sum of x^T s over all of a block's tiles. A warp holds a rectangle of it.
  class Outer {
    static constexpr int tall = Width > 32 ? 4 : 2, wide = Width / 8 / tall;  // in eights

   public:
    BIFURDGL_DEVICE void add(Seat seat, const Operand& x, const Operand& s, int height, bool tf32) {
      with_split(tf32, [&](auto split) {
#pragma unroll 1
        for (int node = 0; node < height; node += 16) {
          if constexpr (decltype(split)::value && Width <= 64) {
            if (height - node <= 8) return add_nodes<true, true>(seat, x, s, node);
          }
          add_nodes<split, false>(seat, x, s, node);
        }
      });
    }

    // Calls body(row, column, numbers) with adjacent numbers of a row at a time.
    template <class Body>
    BIFURDGL_DEVICE void each(Seat seat, Body body) const {
#pragma unroll
      for (int i = 0; i < tall; ++i) {
#pragma unroll
        for (int first = 0; first < 2 * wide; first += 4) {
          Numbers<float, 4> numbers;
#pragma unroll
          for (int j = first; j < first + 4; ++j) {
            numbers.at[j - first] = sum_[i / 2][j % wide][i % 2 * 2 + j / wide];
          }
          const int column = (left(seat) + dealt(2 * seat.t + first / wide)) * wide;
          body((top(seat) + dealt(seat.g)) * tall + i, column, numbers);
        }
      }
    }

   private:
    static constexpr int across = Width / 8 / wide;
    static BIFURDGL_DEVICE int top(Seat seat) { return seat.warp / across * 8; }
    static BIFURDGL_DEVICE int left(Seat seat) { return seat.warp % across * 8; }

    // Which of the warp's eight runs of columns a fragment's row or column stands for, and which
    // nodes a thread takes. Stores then fill whole sectors, and loads cover all the banks.
    static BIFURDGL_DEVICE int dealt(int index) {
      return wide == 4 ? index / 2 + index % 2 * 4 : index;
    }
    static BIFURDGL_DEVICE int node_of(Seat seat, int k) {
      return wide == 4 ? seat.t + 4 * k : 2 * seat.t + k % 2 + k / 2 * 8;
    }

    // N adjacent columns of a tile, each at the thread's four of the 16 nodes from `node` on.
    template <bool split, int N>
    static BIFURDGL_DEVICE void read_columns(Seat seat, const Operand& tile, int node, int index,
                                             Factor<T, split> (&columns)[N]) {
      Pack<T, N> rows[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        rows[k] = tile.template as<Pack<T, N>>()(node + node_of(seat, k), index);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Pack<T, 4> column;
#pragma unroll
        for (int k = 0; k < column.words; ++k) {
          if constexpr (sizeof(T) == 2) {
            const uint32_t halves = i % 2 ? 0x7632 : 0x5410;
            column.word[k] =
                __byte_perm(rows[2 * k].word[i / 2], rows[2 * k + 1].word[i / 2], halves);
          } else {
            column.word[k] = rows[k].word[i];
          }
        }
        columns[i] = Factor<T, split>(column);
      }
    }

    template <bool split, bool halved>
    BIFURDGL_DEVICE void add_nodes(Seat seat, const Operand& x, const Operand& s, int node) {
      Factor<T, split> of_x[tall], of_s[wide];
      read_columns(seat, x, node, top(seat) + dealt(seat.g), of_x);
      read_columns(seat, s, node, left(seat) + dealt(seat.g), of_s);
#pragma unroll
      for (int i = 0; i < tall / 2; ++i) {
#pragma unroll
        for (int j = 0; j < wide; ++j)
          multiply_step<halved>(sum_[i][j], of_x[2 * i], of_x[2 * i + 1], of_s[j]);
      }
    }

    float sum_[tall / 2][wide][4] = {};
  };

 private:
  template <class Body>
  static BIFURDGL_DEVICE void with_split(bool tf32, Body body) {
    if constexpr (std::is_same_v<T, float>) {
      if (!tf32) return body(std::true_type{});
    }
    body(std::false_type{});
  }

  template <bool split, int halves, class Body>
  static BIFURDGL_DEVICE void multiply_rows(Seat seat, const Operand& tile,
                                            const WeightColumns<T, Width>& weight, Body body) {
    using Fours = Numbers<Pack<T, 4>, pack_size<T> / 4>;
    float sum[halves][4] = {};
#pragma unroll
    for (int i = 0; i < weight.packs; ++i) {
      Fours rows[2 * halves];
#pragma unroll
      for (int r = 0; r < 2 * halves; ++r) {
        rows[r] = bits_as<Fours>(Pack<T>(tile(seat.g + 8 * r, weight.position(seat, i))));
      }
      const auto columns = bits_as<Fours>(split ? unhoisted(weight.pack[i]) : weight.pack[i]);
#pragma unroll
      for (int j = 0; j < pack_size<T> / 4; ++j) {
        using Own = Factor<T, split>;
        const Own right(columns[j]);
#pragma unroll
        for (int h = 0; h < halves; ++h) {
          multiply_step(sum[h], Own(rows[2 * h][j]), Own(rows[2 * h + 1][j]), right);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 2 * halves; ++r) {
      const Numbers<float, 2> pair{{sum[r / 2][r % 2 * 2], sum[r / 2][r % 2 * 2 + 1]}};
      body(seat.g + 8 * r, seat.warp * 8 + 2 * seat.t, pair);
    }
  }

  // Splitting the weight once, outside the loop over tiles, would take three times the registers.
  static BIFURDGL_DEVICE Pack<T> unhoisted(Pack<T> pack) {
#pragma unroll
    for (uint32_t& word : pack.word) word = opaque(word);
    return pack;
  }
};

}  // namespace bifurdgl::cuda
