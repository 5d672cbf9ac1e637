// One thread's share of each hop, a tile of rows at a time.
#pragma once

#include "elementwise.h"
#include "gather.h"
#include "multiplier.h"

namespace bifurdgl::cpu {
namespace {

// The sizes of one thread's scratch arrays, in numbers.
template <class R>
struct ScratchLayout {
  static constexpr int64_t line = 64 / sizeof(R);
  static constexpr int tiles = 5 + Multiplier<R, multiplies_pairs>::tiles;
  int64_t tile_rows, tile, packed, gradients;

  ScratchLayout(int64_t rows, int64_t in_width, int64_t width, bool has_weight) {
    const int64_t widest = std::max(in_width, width);
    // A product needs enough rows to pay for reading the weight once more.
    constexpr int64_t fewest_rows = vector_bytes == 64 ? 48 : 96;
    tile_rows =
        has_weight ? round_up(std::max<int64_t>(64 * fewest_rows / widest, fewest_rows), block_rows)
                   : divide_up(1024, widest);
    tile = round_up(std::min(tile_rows, rows) * widest, line) + line;
    packed =
        has_weight ? std::max(packed_size<R>(in_width, width), packed_size<R>(width, in_width)) : 0;
    gradients = line + round_up(width, line) + (has_weight ? round_up(in_width * width, line) : 0);
  }

  int64_t size() const { return tiles * tile + round_up(packed, line) + 2 * gradients; }
};

template <class T>
class Worker {
  using R = Real<T>;
  static constexpr bool stored_as_computed = std::is_same_v<T, R>;

 public:
  using Dense = Multiplier<R, multiplies_pairs>;

  Worker(Team team, Interruption& interruption, const ScratchLayout<R>& layout, void* scratch)
      : team(team),
        interruption(interruption),
        layout(layout),
        scratch(static_cast<R*>(scratch)),
        tile(this->scratch + team.thread * layout.size()),
        second_tile(tile + layout.tile),
        slope_tile(second_tile + layout.tile),
        bias_tile(slope_tile + layout.tile),
        positions(reinterpret_cast<uint32_t*>(bias_tile + layout.tile)),
        packed(tile + layout.tiles * layout.tile),
        multiplier{bias_tile + 2 * layout.tile, packed - layout.tile} {}

  // `next` takes each tile of the result at once. It gathers nothing, and only it may have a bias.
  void operator()(const ForwardHop<T>& hop, const ForwardHop<T>* next = nullptr) {
    if (is_interrupted()) return;
    const int64_t width = hop.sum.width, out_width = hop.out_width;
    const Range mine = share(hop.sum, hop.weight ? out_width : 0);
    Right<R> weight{};
    if (hop.weight) weight = Dense::template weight<false>(hop.weight, width, out_width, packed);
    if (const ForwardHop<T>& last = next ? *next : hop; last.bias) {
      for (int64_t row = 0; row < tile_rows(mine); ++row) {
        write_tile(last.bias, nullptr, last.sum.width, bias_tile + row * last.sum.width);
      }
    }
    const bool is_plain = stored_as_computed && !hop.bias && hop.f.is_identity();
    const bool only_multiplies =
        is_plain && hop.weight && is_copy(hop.sum) && !hop.pre && hop.sum.added[0].data != hop.out;
    T* in_place = nullptr;
    if (is_plain && can_finish(hop.sum))
      in_place = hop.weight ? hop.pre : hop.pre ? nullptr : hop.out;
    for_each_tile(hop.sum, mine, in_place, [&](int64_t row, int64_t rows) {
      const R* x = tile;
      if (only_multiplies || in_place) {
        x = reinterpret_cast<const R*>(in_place ? in_place : hop.sum.added[0].data) + row * width;
      } else {
        activate_rows(hop, row, rows);
      }
      if (hop.weight)
        project(x, weight, rows, width, out_width, nullptr, hop.out + row * out_width,
                upcoming(hop.pre ? hop.pre : hop.sum.added[0].data, width, hop.out, out_width,
                         row + rows));
      if (next) activate_rows(*next, row, rows);
    });
    finish_hop();
  }

  void operator()(const PullBack<T>& hop) {
    if (is_interrupted()) return;
    for_each_tile(hop.sum, share(hop.sum, 0), nullptr, [&](int64_t row, int64_t rows) {
      pull_back_rows(hop, row, rows, nullptr, nullptr);
    });
    finish_hop();
  }

  // With `before`, each tile of the sum is formed in place. The sum is then its result alone.
  void operator()(const BackwardHop<T>& hop, const PullBack<T>* before = nullptr) {
    if (is_interrupted()) return;
    const int64_t width = hop.sum.width, out_width = hop.out_width;
    const bool projects = hop.weight && hop.out, linear = hop.f.is_identity();
    if (hop.only_sums()) return (*this)(hop.as_forward());
    const Range mine = share(hop.sum, out_width * (projects + (hop.weight_grad != nullptr)));
    Right<R> weight{};
    if (projects) weight = Dense::template weight<true>(hop.weight, width, out_width, packed);
    const T* aligned = hop.carried[0].data ? hop.carried[0].data : hop.sum.added[0].data;
    if (before) aligned = before->sum.added[0].data;
    const Gradients own = gradients(team.thread, width);
    *own.products = {};
    if (hop.weight_grad) std::fill_n(own.weight, out_width * width, 0);
    if (hop.bias_grad) std::fill_n(bias_tile, layout.tile, 0);

    for_each_tile(hop.sum, mine, nullptr, [&](int64_t row, int64_t rows) {
      const Span input{row * out_width, rows * out_width};
      T* const out = advance(hop.out, input);
      R* const bias = hop.bias_grad ? bias_tile : nullptr;
      if (before) {
        pull_back_rows(*before, row, rows, bias, tile);
      } else {
        backward_tile(hop, {row * width, rows * width}, *own.products, bias, tile,
                      !hop.weight && linear ? out : nullptr);
      }
      const R* x = second_tile;
      if (linear && stored_as_computed) {
        x = reinterpret_cast<const R*>(advance(hop.input, input));
      } else if (hop.weight_grad || !linear) {
        const TileMask<R> mask(hop.f.dropout, {row, row + rows}, out_width, positions);
        with_activation(hop.f.activation, [&](auto activation) {
          linearize_tile<activation>(hop.input, mask, input, second_tile, slope_tile);
        });
      }
      if (hop.weight_grad) {
        multiplier.add_outer(x, tile, rows, out_width, width, own.weight,
                             upcoming(hop.input, out_width, before ? before->input : hop.projected,
                                      width, row + rows));
      }
      if (projects) {
        project(tile, weight, rows, width, out_width, linear ? nullptr : slope_tile, out,
                upcoming(aligned, width, hop.out, out_width, row + rows));
      } else if (out && !linear) {
        write_tile(tile, slope_tile, input.count, out);
      }
    });

    if (hop.bias_grad) add_up(bias_tile, tile_rows(mine), width, {0, width}, own.bias);
    finish_hop();
    reduce(hop);
  }

  void operator()(const EdgeHop<T>& hop) {
    if (is_interrupted()) return;
    edge_dots(hop, team.share(hop.matrix, true, 1));
    finish_hop();
  }

 protected:
  bool is_interrupted() const { return interruption.came_by(hops); }

  void activate_rows(const ForwardHop<T>& hop, int64_t row, int64_t rows) {
    const int64_t width = hop.sum.width;
    const TileMask<R> mask(hop.f.dropout, {row, row + rows}, width, positions);
    with_activation(hop.f.activation, [&](auto activation) {
      forward_tile<activation>(hop, {row * width, rows * width}, mask,
                               hop.bias ? bias_tile : nullptr, tile);
    });
  }

  void pull_back_rows(const PullBack<T>& hop, int64_t row, int64_t rows, R* bias, R* result) {
    const int64_t width = hop.sum.width;
    const TileMask<R> mask(hop.f.dropout, {row, row + rows}, width, positions);
    T* const out = result && !hop.is_read_again ? nullptr : hop.out + row * width;
    with_activation(hop.f.activation, [&](auto activation) {
      pull_back_tile<activation>(hop, {row * width, rows * width}, mask, bias, result, out);
    });
  }

  void finish_hop() {
    ++hops;
    if (team.thread == 0) interruption.poll(hops);
    team.barrier();
  }

  // One thread's part of a hop's gradients.
  struct Gradients {
    InnerProducts* products;
    R *bias, *weight;
  };

  // Two sets take turns, so that a thread may start the next hop while another still reduces.
  Gradients gradients(int thread, int64_t width) const {
    R* base = scratch + (thread + 1) * layout.size() - (1 + turn) * layout.gradients;
    R* bias = base + layout.line;
    return {reinterpret_cast<InnerProducts*>(base), bias, bias + round_up(width, layout.line)};
  }

  // Always in the order of the threads, so that two runs agree to the bit.
  void reduce(const BackwardHop<T>& hop) {
    const int64_t width = hop.sum.width;
    if (hop.weight_grad) reduce_weight(width, hop.out_width * width, hop.weight_grad);
    if (hop.bias_grad) reduce_share(gradients(0, width).bias, width, hop.bias_grad);
    if (hop.projected && team.thread == 0) {
      InnerProducts total;
      for (int thread = 0; thread < team.threads; ++thread) {
        const InnerProducts& part = *gradients(thread, width).products;
        total.coeff += part.coeff;
        for (int i = 0; i < 2; ++i) total.carried[i] += part.carried[i];
      }
      *hop.coeff_grad = total.coeff;
      for (int i = 0; i < 2; ++i) {
        if (hop.carried_grad[i]) *hop.carried_grad[i] = total.carried[i];
      }
    }
    turn ^= 1;
  }

  void reduce_weight(int64_t width, int64_t count, R* total) const {
    reduce_share(gradients(0, width).weight, count, total);
  }

  void reduce_share(const R* parts, int64_t count, R* total) const {
    const auto [begin, end] = team.share(count, layout.line);
    add_up(parts, team.threads, layout.size(), {begin, end - begin}, total);
  }

  // total[span] = the sum of `count` arrays that lie `stride` apart
  static void add_up(const R* parts, int64_t count, int64_t stride, Span span, R* total) {
    for_each_vector<R>(span.count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
      Vec<R> sum{};
      for (int64_t k = 0; k < count; ++k) sum += load(parts + k * stride + span.first + i, part);
      store(total + span.first + i, sum, part);
    });
  }

  // out = (x weight) * factor
  void project(const R* x, Right<R> weight, int64_t rows, int64_t width, int64_t out_width,
               const R* factor, T* out, Upcoming next) const {
    R* result = stored_as_computed ? reinterpret_cast<R*>(out) : second_tile;
    multiplier.project(x, weight, rows, width, out_width, {result, out_width, false, factor}, next);
    if (!stored_as_computed) write_tile(result, nullptr, rows * out_width, out);
  }

  // The next tile of two matrices. Prefetching past the end of either is harmless.
  Upcoming upcoming(const T* first, int64_t first_width, const T* second, int64_t second_width,
                    int64_t row) const {
    const auto at = [&](const T* data, int64_t width) -> const void* {
      return data ? static_cast<const void*>(data + row * width) : tile;
    };
    const int64_t count = layout.tile_rows * std::min(first_width, second_width);
    return {at(first, first_width), at(second, second_width), count * int64_t(sizeof(T))};
  }

  static bool is_copy(const Sum<T>& sum) {
    return !sum.gathered.data && sum.added[0].data && sum.added[0].scale.value() == 1 &&
           !sum.added[1].data;
  }

  static bool can_finish(const Sum<T>& sum) {
    return sum.gathered.data && sum.width % lanes<R> == 0;
  }

  // Gathering an entry takes about as long as three columns of a dense product.
  Range share(const Sum<T>& sum, int64_t dense_columns) const {
    return team.share(sum.matrix, sum.gathered.data, 6 + dense_columns / 3);
  }

  int64_t tile_rows(Range rows) const { return std::min(layout.tile_rows, rows.end - rows.begin); }

  // Each tile's rows are gathered into `tile`, or if `whole` is given, the sum goes straight there.
  template <class Body>
  void for_each_tile(const Sum<T>& sum, Range mine, T* whole, Body body) {
    for (int64_t row = mine.begin; row < mine.end; row += layout.tile_rows) {
      const int64_t rows = tile_rows({row, mine.end});
      if (sum.gathered.data && !whole) {
        gather(sum.matrix, {row, row + rows}, sum.gathered.data, sum.width, tile);
      } else if constexpr (stored_as_computed) {
        if (whole) {
          const TileSum<T> terms(sum, nullptr, {});
          gather(sum.matrix, {row, row + rows}, sum.gathered.data, sum.width, tile,
                 Finish<R>{whole, terms.first, terms.second, terms.gathered_scale,
                           terms.first_scale, terms.second_scale});
        }
      }
      body(row, rows);
    }
  }

  const Team team;
  Interruption& interruption;
  const ScratchLayout<R> layout;
  R* const scratch;
  R* const tile;
  R* const second_tile;
  R* const slope_tile;
  R* const bias_tile;
  uint32_t* const positions;
  R* const packed;
  const Dense multiplier;
  int turn = 0;
  int64_t hops = 0;
};

}  // namespace
}  // namespace bifurdgl::cpu
