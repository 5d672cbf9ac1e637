// The row kernels of a MixHop and an UpdateHop. Here `sum.gathered.data` is already multiplied by
// A. `packed` promises that are_packed holds for all of their matrices.
#pragma once

#include "norm.cuh"

namespace bifurdgl::cuda {

// Gives a MixHop's z.
template <class T>
class Mixer {
  using R = Real<T>;

 public:
  BIFURDGL_DEVICE Mixer(const Rows<T>& rows, const MixHop<T>& hop)
      : hop_(hop),
        gathered_(scales(rows, hop.sum.gathered)),
        added_{scales(rows, hop.sum.added[0]), scales(rows, hop.sum.added[1])},
        bias_(rows.parameter(hop.bias)) {}

  template <bool packed>
  BIFURDGL_DEVICE Wide<T> operator()(const Spot<T, packed>& spot) const {
    const Sum<T>& sum = hop_.sum;
    const Pack<T> gathered = spot.load(sum.gathered.data), field = spot.load(hop_.field);
    const Pack<T> first = spot.load(sum.added[0].data), second = spot.load(sum.added[1].data);
    return widened(Pack<T>::of(for_pack<T>([&](int i) {
      R t = gathered_[i] * gathered[i];
      if (added_[0][i] != 0) t += added_[0][i] * first[i];
      if (added_[1][i] != 0) t += added_[1][i] * second[i];
      return t + bias_[i] + field[i];
    })));
  }

 private:
  BIFURDGL_DEVICE Wide<T> scales(const Rows<T>& rows, const Term<T>& term) const {
    const Scale<R> scale = term.data ? term.scale : Scale<R>{0};
    const R common = hop_.by_channel ? scale.constant : scale.value();
    const Wide<T> factors = rows.parameter(hop_.by_channel ? scale.factor : nullptr, 1);
    return for_pack<T>([&](int i) { return common * factors[i]; });
  }

  const MixHop<T>& hop_;
  const Wide<T> gathered_, added_[2], bias_;
};

// Given `parts`, it leaves each block's moments there for moments_kernel.
template <class T, bool packed>
__global__ void __launch_bounds__(row_threads, resident_row_blocks<T>)
    mix_kernel(const __grid_constant__ MixHop<T> hop, const __grid_constant__ RowPlan<Real<T>> plan,
               Moments<T>* parts) {
  const Rows<T> rows(plan);
  const Mixer<T> mixed(rows, hop);
  Moments<T> moments{};
  rows.template each<packed>([&](const Spot<T, packed>& spot) {
    const Wide<T> z = mixed(spot);
    spot.store(hop.pre, z);
    if (parts && spot.row < plan.rows) moments.merge({z, {}, 1});
  });
  if (!parts) return;
  moments.merge_block(rows);
  if (rows.team.group() == 0 && rows.column < plan.width) {
    parts[moments.index(rows, rows.row_block)] = moments;
  }
}

// All of the hop but its product.
template <class T, bool packed>
__global__ void __launch_bounds__(row_threads, resident_row_blocks<T>)
    update_kernel(const __grid_constant__ UpdateHop<T> hop,
                  const __grid_constant__ RowPlan<Real<T>> plan) {
  const Update<T>& update = hop.update;
  const Rows<T> rows(plan);
  const Mixer<T> mixed(rows, hop.mix);
  Normalizer<T> norm(rows, update);
  rows.template each<packed>([&](const Spot<T, packed>& spot) {
    const Pack<T> previous = spot.load(update.previous);
    const Wide<T> z = mixed(spot);
    if (update.norm == FeatureNorm::layer) norm.standardized.fit_row(rows, spot, z);
    if (plan.pass != Pass::last) return;
    spot.template store<Use::once>(hop.mix.pre, z);
    const Wide<T> value = norm.activated(update.f, spot, norm.standardized(z)).value[0];
    const Wide<T> x =
        for_pack<T>([&](int i) { return update.keep * previous[i] + update.step * value[i]; });
    spot.store(hop.state, x);
    spot.template store<Use::once>(hop.kept, x);
  });
}

}  // namespace bifurdgl::cuda
