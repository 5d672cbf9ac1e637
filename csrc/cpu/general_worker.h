// One thread's share of each hop of the general layer.
#pragma once

#include "norms.h"
#include "worker.h"

namespace bifurdgl::cpu {
namespace {

// x = keep * previous + step * f(y), into `values` and each place that is given. With
// `with_slopes`, also slopes = step * f'(y).
template <Activation A, bool with_slopes, class T>
__attribute__((noinline)) void update_tile(const Update<T>& update, const Tile tile,
                                           const TileMask<Real<T>> mask, const Real<T>* y,
                                           Real<T>* values, Real<T>* slopes, T* state, T* kept) {
  using R = Real<T>;
  const T* const previous = tile.in(update.previous);
  const R keep = update.keep, step = update.step;
  for_each_vector<R>(tile.span().count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
    Vec<R> x, slope;
    activate<A, Simd<R>>(load(y + i, part), x, slope);
    const Vec<R> factor = mask.active ? step * mask.at(i) : Vec<R>{} + step;
    x *= factor;
    if (previous) x += keep * load(streamed(previous + i), part);
    store(values + i, x);
    if constexpr (with_slopes) {
      store(slopes + i, slope * factor);
    } else {
      if (state) store(state + i, x, part);
      if (kept) store(kept + i, x, part);
    }
  });
}

// The sizes of what one thread needs beyond a ScratchLayout, in numbers.
template <class R>
struct GeneralLayout {
  // The column sums are those of norm_weight, norm_bias and bias, and then of each coefficient.
  enum { norm_sums = 0, bias_sums = 2, first_dots = 3 };
  int64_t tile = 0, packed = 0, statistics = 0, sums = 0;

  GeneralLayout() = default;
  GeneralLayout(const ScratchLayout<R>& base, int64_t width, int64_t order)
      : tile(base.tile),
        packed(round_up(base.packed, base.line)),
        statistics(round_up(std::max(4 * base.tile_rows, width), base.line)),
        sums(round_up((first_dots + order + 1) * width, base.line)) {}

  int64_t totals() const { return sums * sizeof(double) / sizeof(R); }
  int64_t size() const { return tile + packed + statistics + sums + 2 * totals(); }
};

template <class T>
class GeneralWorker : public Worker<T> {
  using R = Real<T>;
  using Base = Worker<T>;
  using Layout = GeneralLayout<R>;
  using Base::team, Base::tile, Base::second_tile, Base::slope_tile, Base::multiplier;

 public:
  using Base::operator();

  GeneralWorker(Team team, Interruption& interruption, const ScratchLayout<R>& layout,
                const Layout& extra, void* scratch)
      : Base(team, interruption, layout, scratch),
        extra(extra),
        extra_scratch(static_cast<R*>(scratch) + team.threads * layout.size()),
        unit_tile(extra_scratch + team.thread * extra.size()),
        second_packed(unit_tile + extra.tile),
        statistics(second_packed + extra.packed),
        sums(statistics + extra.statistics) {}

  void operator()(const MixHop<T>& hop) {
    if (this->is_interrupted()) return;
    const int64_t width = hop.sum.width;
    const auto spreads = [&](int thread) { return reinterpret_cast<Spread*>(totals(thread)); };
    Spread* const own = spreads(team.thread);
    if (hop.moments) std::fill_n(own, width, Spread{});
    this->for_each_tile(hop.sum, this->share(hop.sum, 0), nullptr, [&](int64_t row, int64_t rows) {
      mix_tile(hop, {row, rows, width}, tile);
      if (!hop.moments) return;
      // Squares are taken about the mean so far, as about an outlying row they would cancel.
      R* const origins = statistics;
      if (own[0].count == 0) {
        std::copy_n(tile, width, origins);
        measure_columns(tile, {row, rows, width}, origins, sums);
        for (int64_t column = 0; column < width; ++column) origins[column] += sums[column] / rows;
      }
      measure_columns(tile, {row, rows, width}, origins, sums);
      for (int64_t column = 0; column < width; ++column) {
        const double sum = sums[column], shift = sum / rows;
        own[column].add(
            {double(rows), origins[column] + shift, sums[width + column] - sum * shift});
        origins[column] = own[column].mean;
      }
    });
    this->finish_hop();
    if (!hop.moments) return;
    for (auto [column, end] = team.share(width); column < end; ++column) {
      Spread all;
      for (int thread = 0; thread < team.threads; ++thread) all.add(spreads(thread)[column]);
      hop.moments[column] = all.mean;
      hop.moments[width + column] = std::max(all.squares, 0.0) / all.count;
    }
    team.barrier();
  }

  void operator()(const UpdateHop<T>& hop) {
    if (this->is_interrupted()) return;
    const Sum<T>& sum = hop.mix.sum;
    const int64_t width = sum.width;
    const bool mixes =
        !Base::is_copy(sum) || hop.mix.by_channel || hop.mix.bias || hop.mix.field || hop.mix.pre;
    Right<R> weight{};
    if (hop.weight)
      weight = Base::Dense::template weight<false>(hop.weight, width, width, this->packed);
    invert_deviations(hop.update.moments, width);
    const Range mine = this->share(sum, hop.weight ? width : 0);
    this->for_each_tile(sum, mine, nullptr, [&](int64_t row, int64_t rows) {
      const Tile here{row, rows, width};
      if (mixes) mix_tile(hop.mix, here, tile);
      const R* const z = mixes ? tile : widened(sum.added[0].data, here, tile);
      const R* const y = normalized(hop.update, z, here, nullptr, tile);
      update_rows<false>(hop.update, here, y, tile, here.in(hop.state), here.in(hop.kept));
      if (!hop.weight) return;
      const T* const z_place = hop.mix.pre ? hop.mix.pre : sum.added[0].data;
      this->project(tile, weight, rows, width, width, nullptr, here.in(hop.out),
                    next_of(z_place, hop.kept ? hop.kept : hop.out, here));
    });
    this->finish_hop();
  }

  void operator()(const ReturnHop<T>& hop) {
    if (this->is_interrupted()) return;
    const FilterGrads<T>& filter = hop.filter;
    const int64_t width = filter.sum.width, in_width = filter.in_width;
    const bool needs_v = filter.coeffs_grad || filter.projected;
    const bool needs_dx = hop.pre || hop.state_grad;
    Right<R> weight{}, transposed{};
    if (filter.weight && needs_v)
      weight = Base::Dense::template weight<false>(filter.weight, in_width, width, this->packed);
    if (filter.weight && needs_dx) {
      transposed =
          Base::Dense::template weight<true>(filter.weight, width, in_width, second_packed);
    }
    R* const weight_grad = this->gradients(team.thread, width).weight;
    if (filter.weight_grad) std::fill_n(weight_grad, in_width * width, 0);
    invert_deviations(hop.update.moments, width);
    const int64_t summed =
        (Layout::first_dots + (filter.coeffs_grad ? filter.order + 1 : 0)) * width;
    R* const dots = filter.coeffs_grad ? sums + Layout::first_dots * width : nullptr;
    R* const product = this->bias_tile;

    const int products = filter.weight ? needs_v + needs_dx + (filter.weight_grad != nullptr) : 0;
    const Range mine = this->share(filter.sum, in_width * products);
    sum_columns(filter.sum, mine, summed, [&](int64_t row, int64_t rows) {
      const Tile here{row, rows, width}, input{row, rows, in_width};
      if (hop.pre) {
        const R* const z = widened(hop.pre, here, second_tile);
        update_rows<true>(hop.update, here, normalized(hop.update, z, here, unit_tile, second_tile),
                          second_tile, nullptr, nullptr);
      }
      const R* dx = nullptr;
      if (hop.filtered) {
        const bool reads_input = filter.input && (needs_v || filter.weight_grad);
        const R* const x = reads_input ? widened(filter.input, input, second_tile) : second_tile;
        const R* const v = filter.weight ? product : x;
        if (filter.weight && needs_v) {
          multiplier.project(x, weight, rows, in_width, width, {product, width},
                             next_of(hop.carried, hop.grads.out, {row - rows, rows, width}));
        }
        if (filter.projected) write_tile(v, nullptr, rows * width, here.in(filter.projected));
        filter_tile(filter, here, v, tile, dots);
        if (filter.weight_grad) {
          const T* const saved = filter.input ? filter.input : hop.update.previous;
          multiplier.add_outer(x, tile, rows, in_width, width, weight_grad,
                               next_of(hop.pre, saved, input));
        }
        if (filter.weight && needs_dx) {
          multiplier.project(tile, transposed, rows, width, in_width, {product, in_width},
                             next_of(filter.first, hop.carried, here));
        }
        dx = filter.weight ? product : tile;
      }
      if (needs_dx) return_rows_of(hop, input, StateGrad<T>(hop, input, dx));
    });

    if (filter.weight_grad) this->reduce_weight(width, in_width * width, filter.weight_grad);
    reduce_columns(Layout::norm_sums * width, width, hop.norm_weight_grad);
    reduce_columns((Layout::norm_sums + 1) * width, width, hop.norm_bias_grad);
    reduce_columns(Layout::bias_sums * width, width, hop.grads.bias_grad);
    const int64_t together = filter.by_channel ? 1 : width;
    reduce_columns(Layout::first_dots * width, (filter.order + 1) * width / together,
                   filter.coeffs_grad, together);
    this->turn ^= 1;
    if (hop.update.norm == FeatureNorm::batch) team.barrier();
  }

  void operator()(const BatchNormHop<T>& hop) {
    if (this->is_interrupted()) return;
    const int64_t width = hop.width;
    R* const bias_sums = sums + Layout::bias_sums * width;
    invert_deviations(hop.moments, width);
    sum_columns({}, team.share(hop.rows), Layout::first_dots * width,
                [&](int64_t row, int64_t rows) {
                  const Tile here{row, rows, width};
                  return_columns(hop, here, statistics, Delivery<T>(hop.grads, here, bias_sums));
                });
    reduce_columns(Layout::bias_sums * width, width, hop.grads.bias_grad);
    this->turn ^= 1;
  }

 private:
  // The tile of `matrix` as Real numbers: where it lies, or else in `room`.
  static const R* widened(const T* matrix, Tile here, R* room) {
    const T* const rows = here.in(matrix);
    if constexpr (std::is_same_v<T, R>) {
      return rows;
    } else {
      for_each_vector<R>(here.span().count, [&](int64_t i, auto part) BIFURDGL_LAMBDA {
        store(room + i, load(rows + i, part));
      });
      return room;
    }
  }

  void invert_deviations(const R* moments, int64_t width) {
    for (int64_t column = 0; moments && column < width; ++column) {
      statistics[column] = inverse_deviation(moments[width + column]);
    }
  }

  // y, which is z itself without a norm. LayerNorm leaves the rows' inverses in `statistics`.
  const R* normalized(const Update<T>& update, const R* z, Tile here, R* u, R* y) {
    if (update.norm == FeatureNorm::none) return z;
    Standard<R> how{update.norm, update.moments, statistics};
    if (update.norm == FeatureNorm::layer) {
      how.mean = statistics + here.rows;
      measure_rows(z, here, statistics + here.rows, statistics);
    }
    normalize_tile(z, here, how, update.norm_weight, update.norm_bias, u, y);
    return y;
  }

  template <bool with_slopes>
  void update_rows(const Update<T>& update, Tile here, const R* y, R* x, T* state, T* kept) {
    const Range rows{here.row, here.row + here.rows};
    const TileMask<R> mask(update.f.dropout, rows, here.width, this->positions);
    with_activation(update.f.activation, [&](auto activation) {
      update_tile<activation, with_slopes>(update, here, mask, y, x, slope_tile, state, kept);
    });
  }

  // All of a ReturnHop from d on.
  void return_rows_of(const ReturnHop<T>& hop, Tile here, const StateGrad<T> d) {
    if (!hop.pre) {
      return for_each_vector<R>(here.span().count,
                                [&](int64_t i, auto part) BIFURDGL_LAMBDA { d.at(i, part); });
    }
    const Delivery<T> delivery(hop.grads, here, sums + Layout::bias_sums * here.width);
    const FeatureNorm norm = hop.update.norm;
    if (norm == FeatureNorm::none) return return_tile(d, here, slope_tile, delivery);
    if (norm == FeatureNorm::batch) {
      return norm_grads_tile(d, here, slope_tile, unit_tile, nullptr, sums, delivery.out);
    }
    norm_grads_tile(d, here, slope_tile, unit_tile, hop.update.norm_weight, sums, tile);
    return_rows(tile, unit_tile, here, norm == FeatureNorm::layer ? statistics : nullptr,
                statistics + here.rows, delivery);
  }

  // Runs a hop whose tiles add to the first `count` of `sums`. Each tile's are added up as doubles.
  template <class Body>
  void sum_columns(const Sum<T>& sum, Range mine, int64_t count, Body body) {
    double* const own = totals(team.thread);
    std::fill_n(own, count, 0);
    this->for_each_tile(sum, mine, nullptr, [&](int64_t row, int64_t rows) {
      std::fill_n(sums, count, 0);
      body(row, rows);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) own[i] += sums[i];
    });
    this->finish_hop();
  }

  // out[i] = the i-th `together` totals from `first` on, always in the order of the threads.
  void reduce_columns(int64_t first, int64_t count, R* out, int64_t together = 1) const {
    for (auto [i, end] = team.share(out ? count : 0); i < end; ++i) {
      double total = 0;
      for (int thread = 0; thread < team.threads; ++thread) {
        const double* const parts = totals(thread) + first + i * together;
        for (int64_t j = 0; j < together; ++j) total += parts[j];
      }
      out[i] = total;
    }
  }

  // Two sets take turns, as Worker's gradients do.
  double* totals(int thread) const {
    R* const end = extra_scratch + (thread + 1) * extra.size();
    return reinterpret_cast<double*>(end - (1 + this->turn) * extra.totals());
  }

  Upcoming next_of(const T* first, const T* second, Tile here) const {
    const int64_t row = std::max<int64_t>(0, here.row + here.rows);
    return this->upcoming(first, here.width, second, here.width, row);
  }

  const Layout extra;
  R* const extra_scratch;
  R* const unit_tile;
  R* const second_packed;
  R* const statistics;
  R* const sums;
};

}  // namespace
}  // namespace bifurdgl::cpu
