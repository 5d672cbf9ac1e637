// Breaks each hop of the general layer into the paper's hops, which gather and multiply, and row
// kernels for all that lies between those.
#pragma once

#include "launcher.cuh"
#include "return.cuh"
#include "update.cuh"

namespace bifurdgl::cuda {

template <class T>
bool is_packed(const MixHop<T>& hop) {
  return is_packed(hop.sum) && are_packed<T>(hop.sum.width, hop.field, hop.pre);
}

// From a call's first general hop on, no launch starts early. backward_kernel reads its input
// before it waits, and here the launch just before it may have written that. So the row kernels
// never wait, and any launch may read all that earlier ones wrote.
template <class T>
class GeneralLauncher : public Launcher<T> {
  using R = Real<T>;
  using Base = Launcher<T>;

 public:
  using Base::Base;
  using Base::operator();

  void operator()(const MixHop<T>& whole) {
    stop_overlapping();
    const MixHop<T> hop = gather(whole);
    const RowPlan<R> plan = divide_rows(hop.sum.matrix.rows, hop.sum.width);
    const int64_t packs = ceil_div(plan.width, pack_size<T>);
    auto* const parts = hop.moments ? statistics<Moments<T>>(plan.row_blocks * packs) : nullptr;
    with_packing(is_packed(hop), [&](auto packed) {
      launch<mix_kernel<T, packed>, Moments<T>>(plan, hop, plan, parts);
    });
    if (!hop.moments) return;
    // Few lanes leave many groups, so that each has only a few parts to wait for.
    const RowPlan<R> merging{plan.row_blocks, plan.width, 2, int(ceil_div(packs, 2)), 1};
    launch<moments_kernel<T>, Moments<T>>(merging, merging, parts, hop.moments);
  }

  void operator()(const UpdateHop<T>& whole) {
    stop_overlapping();
    const int64_t rows = whole.mix.sum.matrix.rows, width = whole.mix.sum.width;
    UpdateHop<T> hop = whole;
    hop.mix = gather(whole.mix);
    if (hop.out && !hop.state) hop.state = temporary(for_state, rows, width);
    update(hop);
    if (hop.out) project(rows, hop.state, width, hop.weight, width, hop.out);
  }

  void operator()(const ReturnHop<T>& hop) {
    stop_overlapping();
    check_numbering(hop.update.f);
    const FilterGrads<T>& filter = hop.filter;
    const int64_t rows = filter.sum.matrix.rows, width = filter.in_width;
    const bool ends_with_dx = hop.filtered && !hop.pre && !hop.carried && !hop.arriving;
    const bool forms_x = hop.filtered && !filter.input;
    UpdateHop<T> again;
    again.mix.sum = by_row(rows, width, hop.pre);
    again.update = hop.update;
    T* dx = nullptr;
    if (hop.filtered) {
      if (forms_x) {
        again.state = temporary(for_state, rows, width);
        update(again);
      }
      if (hop.pre || hop.state_grad) {
        dx = ends_with_dx ? hop.state_grad : temporary(for_state, rows, width);
      }
      go_back_through(filter, forms_x ? again.state : filter.input, dx);
    }
    if (ends_with_dx || !(hop.pre || hop.state_grad)) return;

    RowPlan<R> plan = divide_rows(rows, width);
    const bool packed = are_packed<T>(width, dx, hop.carried, hop.arriving, hop.state_grad, hop.pre,
                                      hop.grads.out, hop.grads.field_grad);
    const auto run = [&](const Reductions<R>& own, const Reductions<R>& earlier) {
      with_packing(packed, [&](auto packed) {
        launch<return_kernel<T, packed>, Wide<T>>(plan, hop, dx, plan, own, earlier);
      });
    };
    if (hop.pre && needs_passes(hop.update, plan)) {
      if (!forms_x) update(again, Pass::moments);
      plan = with_row_parts(plan, Pass::means);
      run({}, {});
      plan.pass = Pass::last;
    }
    const Reductions<R> own =
        column_sums(plan, {hop.grads.bias_grad, hop.norm_weight_grad, hop.norm_bias_grad});
    run(own, this->take_earlier(own, plan.blocks()));
  }

  void operator()(const BatchNormHop<T>& hop) {
    stop_overlapping();
    this->finish();  // the norm's gradients are still in parts
    const RowPlan<R> plan = divide_rows(hop.rows, hop.width);
    const Reductions<R> own = column_sums(plan, {hop.grads.bias_grad});
    this->take_earlier(own, plan.blocks());
    const bool packed = are_packed<T>(hop.width, hop.pre, hop.grads.out, hop.grads.field_grad);
    with_packing(packed, [&](auto packed) {
      launch<batch_norm_kernel<T, packed>, Wide<T>>(plan, hop, plan, own.of[of_bias]);
    });
  }

 private:
  // Forward needs only the first, for z and then x. Backward has x there, and then dx.
  enum Temporary { for_state, for_projected, for_filtered };

  void stop_overlapping() {
    if (this->device_) this->device_->stop_overlapping();
  }

  // Launches a row kernel whose threads each have one `Shared` in shared memory.
  template <auto kernel, class Shared, class... Arguments>
  void launch(const RowPlan<R>& plan, const Arguments&... arguments) {
    if (!this->device_) return;
    const int bytes = std::is_empty_v<Shared> ? 0 : row_threads * sizeof(Shared);
    this->device_->template launch<kernel>({plan.blocks(), row_threads, bytes}, arguments...);
  }

  // While scratch is only measured, hops must still see an address.
  template <class Item>
  Item* in_scratch(int64_t offset) const {
    alignas(16) static Item stand_in;
    return this->scratch_ ? reinterpret_cast<Item*>(this->scratch_ + offset) : &stand_in;
  }
  template <class Item>
  static int64_t numbers_in(int64_t count) {
    return Base::padded(ceil_div(count * int64_t(sizeof(Item)), sizeof(R)));
  }
  T* temporary(Temporary which, int64_t rows, int64_t width) {
    ScratchSize& size = this->size_;
    size.temporary = greatest(size.temporary, numbers_in<T>(rows * width));
    size.temporaries = greatest<int64_t>(size.temporaries, which + 1);
    return in_scratch<T>(size.temporary_start(which));
  }
  template <class Item>
  Item* statistics(int64_t count) {
    ScratchSize& size = this->size_;
    size.statistics = greatest(size.statistics, numbers_in<Item>(count));
    return in_scratch<Item>(size.statistics_start());
  }

  // Blocks take the rows in a fixed rotation, which fixes the order of every sum.
  RowPlan<R> divide_rows(int64_t rows, int64_t width) const {
    check_width(width);
    const int packs = int(ceil_div(width, pack_size<T>));
    const int lanes = power_of_two(packs, warp_size), slices = ceil_div(packs, lanes);
    const int64_t resident = this->workers_ * resident_row_blocks<T> / slices;
    const int64_t row_blocks = least(resident, ceil_div(rows, row_threads / lanes));
    return {rows, int(width), lanes, slices, greatest(int(row_blocks), 1)};
  }

  static bool needs_passes(const Update<T>& update, const RowPlan<R>& plan) {
    return update.norm == FeatureNorm::layer && plan.slices > 1;
  }
  RowPlan<R> with_row_parts(RowPlan<R> plan, Pass pass) {
    plan.row_parts = statistics<Numbers<R, 2>>(2 * plan.rows * plan.slices);
    plan.pass = pass;
    return plan;
  }

  // Gradients of `height` rows, of which each block of a row kernel leaves a part.
  Reductions<R> column_sums(const RowPlan<R>& plan, std::initializer_list<R*> outs,
                            int64_t height = 1) {
    const int columns = plan.slices * plan.lanes * pack_size<T>;
    if (height * columns > INT_MAX) throw std::runtime_error("a gradient has over 2^31 numbers");
    auto reserve = this->next_parts();
    Reductions<R> reductions;
    Reduction<R>* job = reductions.of;
    for (R* out : outs) {
      *job++ = reserve(out, plan.row_blocks, int(height), columns, height, plan.width);
    }
    return reductions;
  }

  static Sum<T> by_row(int64_t rows, int64_t width, const T* data) {
    Sum<T> sum;
    sum.matrix.rows = sum.matrix.cols = rows;
    sum.width = width;
    sum.added[0].data = data;
    return sum;
  }

  T* store_sum(const Sum<T>& sum, T* out, const R* bias = nullptr) {
    ForwardHop<T> hop;
    hop.sum = sum, hop.bias = bias, hop.out_width = sum.width, hop.out = out;
    (*this)(hop);
    return out;
  }

  // out = x weight, or x without one
  T* project(int64_t rows, const T* x, int64_t in_width, const R* weight, int64_t width, T* out) {
    ForwardHop<T> hop;
    hop.sum = by_row(rows, in_width, x), hop.weight = weight, hop.out_width = width, hop.out = out;
    (*this)(hop);
    return out;
  }

  // Runs as much of the hop as a ForwardHop can, and returns the rest for a row kernel.
  MixHop<T> gather(MixHop<T> hop) {
    Sum<T> sum = hop.sum;
    if (!sum.gathered.data) return hop;
    const int64_t rows = sum.matrix.rows, width = sum.width;
    if (hop.by_channel) {
      // A column's factor commutes with A.
      sum.gathered.scale = {}, sum.added[0] = sum.added[1] = {};
      hop.sum.gathered.data = store_sum(sum, temporary(for_state, rows, width));
      return hop;
    }
    if (!sum.added[1].data) sum.added[1] = {std::exchange(hop.field, nullptr), {}};
    const R* const bias = hop.field ? nullptr : std::exchange(hop.bias, nullptr);
    T* const z =
        hop.field || !hop.pre ? temporary(for_state, rows, width) : std::exchange(hop.pre, nullptr);
    hop.sum = by_row(rows, width, store_sum(sum, z, bias));
    return hop;
  }

  // Runs update_kernel's passes up to `last`.
  void update(const UpdateHop<T>& hop, Pass last = Pass::last) {
    struct Nothing {};
    check_numbering(hop.update.f);
    RowPlan<R> plan = divide_rows(hop.mix.sum.matrix.rows, hop.mix.sum.width);
    const bool packed =
        is_packed(hop.mix) && are_packed<T>(plan.width, hop.update.previous, hop.state, hop.kept);
    const auto run = [&] {
      with_packing(
          packed, [&](auto packed) { launch<update_kernel<T, packed>, Nothing>(plan, hop, plan); });
    };
    if (needs_passes(hop.update, plan)) {
      plan = with_row_parts(plan, Pass::moments);
      run();
    }
    plan.pass = Pass::last;
    if (last == Pass::last) run();
  }

  // All that FilterGrads describes. `dx` may be null, or share memory with `x`.
  void go_back_through(const FilterGrads<T>& filter, const T* x, T* dx) {
    const int64_t rows = filter.sum.matrix.rows, width = filter.sum.width;
    const T* v = filter.weight ? nullptr : x;
    if (filter.projected || (filter.coeffs_grad && !v)) {
      T* const out = filter.projected ? filter.projected : temporary(for_projected, rows, width);
      v = project(rows, x, filter.in_width, filter.weight, width, out);
    }
    if (!filter.coeffs_grad) v = nullptr;

    BackwardHop<T> hop;
    if (!filter.coeffs) {
      hop.sum = filter.sum;
    } else if (!filter.by_channel) {
      hop = add_terms(filter, v);
    } else {
      T* const s = filter.weight ? temporary(for_filtered, rows, width) : dx;
      add_channels(filter, v, s);
      if (!filter.weight) return;
      hop.sum = by_row(rows, width, s);
    }
    hop.weight = filter.weight, hop.out_width = filter.in_width, hop.out = dx;
    hop.weight_grad = filter.weight_grad, hop.input = x;
    if (hop.out || hop.weight_grad || hop.coeff_grad) (*this)(hop);
  }

  // A BackwardHop takes the sum so far and two more terms. This returns the last, which forms s.
  BackwardHop<T> add_terms(const FilterGrads<T>& filter, const T* v) {
    const int64_t rows = filter.sum.matrix.rows, width = filter.sum.width, order = filter.order;
    const auto coeff = [&](int64_t k) { return Scale<R>{1, filter.coeffs + k}; };
    const auto grad = [&](int64_t k) { return v ? filter.coeffs_grad + k : nullptr; };
    Term<T> so_far;
    if (order > 0) so_far = {filter.first, coeff(0)};
    for (int64_t k = least<int64_t>(order, 1);; ++k) {
      BackwardHop<T> hop;
      hop.carried[0] = so_far;
      if (k == 1) hop.carried_grad[0] = grad(0);
      if (k < order) {
        hop.carried[1] = {filter.earlier(k), coeff(k)};
        hop.carried_grad[1] = grad(k++);
      }
      hop.sum = k == order ? filter.sum : by_row(rows, width, filter.earlier(k));
      hop.projected = v, hop.coeff = coeff(k), hop.coeff_grad = grad(k);
      if (k == order) return hop;
      hop.out_width = width, hop.out = temporary(for_filtered, rows, width);
      (*this)(hop);
      so_far = {hop.out, {}};
    }
  }

  void add_channels(const FilterGrads<T>& filter, const T* v, T* s) {
    const int64_t rows = filter.sum.matrix.rows, width = filter.sum.width;
    ChannelFilter<T> hop{filter, filter.first, v, s};
    if (filter.order > 0) hop.last = store_sum(filter.sum, temporary(for_filtered, rows, width));
    const RowPlan<R> plan = divide_rows(rows, width);
    const Reductions<R> own = column_sums(plan, {filter.coeffs_grad}, filter.order + 1);
    const Reductions<R> earlier = this->take_earlier(own, plan.blocks());
    with_packing(are_packed<T>(width, filter.first, filter.middle, hop.last, v, s),
                 [&](auto packed) {
                   launch<filter_kernel<T, packed>, Wide<T>>(plan, hop, plan, own, earlier);
                 });
  }
};

}  // namespace bifurdgl::cuda
