// The row kernels of a ReturnHop and a BatchNormHop. `packed` promises that are_packed holds for
// all of their matrices.
//
// Like backward_kernel, each leaves its `own` gradients in parts, and finishes `earlier` ones.
#pragma once

#include "norm.cuh"

namespace bifurdgl::cuda {

// Which of a row kernel's Reductions is which.
enum ColumnSums { of_coeffs = 0, of_bias = 0, of_norm_weight, of_norm_bias };

template <class R>
BIFURDGL_DEVICE void finish_parts(const Reductions<R>& earlier) {
  earlier.finish(reinterpret_cast<Wide<R>*>(shared_memory()));
}

// What is left of a filter by channel once G_order and v are formed.
template <class T>
struct ChannelFilter {
  FilterGrads<T> filter;
  const T *last, *projected;  // G_order, and v if there is a coeffs_grad
  T* out;                     // s
};

template <class T, bool packed>
__global__ void __launch_bounds__(row_threads, resident_row_blocks<T>)
    filter_kernel(const __grid_constant__ ChannelFilter<T> hop,
                  const __grid_constant__ RowPlan<Real<T>> plan,
                  const __grid_constant__ Reductions<Real<T>> own,
                  const __grid_constant__ Reductions<Real<T>> earlier) {
  constexpr int together = 3;  // terms whose gradients a thread has registers for
  finish_parts(earlier);
  const Rows<T> rows(plan);
  const FilterGrads<T>& filter = hop.filter;
  const int order = int(filter.order);
  const auto term = [&](int k) {
    return k < order ? filter.earlier(k) : k == order ? hop.last : nullptr;
  };
  const auto coeffs = [&](int k) {
    return rows.parameter(k <= order ? filter.coeffs + int64_t(k) * plan.width : nullptr);
  };
  // The first terms come last and form s too, which may therefore overwrite any input.
#pragma unroll 1
  for (int first = hop.projected ? order - order % together : 0; first >= 0; first -= together) {
    Wides<T, together> dots{}, scales;
#pragma unroll
    for (int j = 0; j < together; ++j) scales.at[j] = coeffs(j);
    rows.template each<packed>([&](const Spot<T, packed>& spot) {
      const Wide<T> v = widened(spot.load(hop.projected));
      Packs<T, together> g;
#pragma unroll
      for (int j = 0; j < together; ++j) g.at[j] = spot.load(term(first + j));
      Wide<T> s{};
      const auto add = [&](const Wide<T>& scale, const Pack<T>& x) {
        s = for_pack<T>([&](int i) { return s[i] + scale[i] * x[i]; });
      };
#pragma unroll
      for (int j = 0; j < together; ++j) {
        dots.at[j] = for_pack<T>([&](int i) { return dots[j][i] + v[i] * g[j][i]; });
        add(scales[j], g[j]);
      }
      if (first > 0) return;
#pragma unroll 1
      for (int k = together; k <= order; ++k) add(coeffs(k), spot.load(term(k)));
      spot.store(hop.out, s);
    });
#pragma unroll
    for (int j = 0; j < together; ++j) {
      if (first + j <= order) rows.leave_part(own.of[of_coeffs], dots[j], first + j);
    }
  }
}

// Sends dz where MixGrads says, and adds it to the thread's part of the bias's gradient.
template <class T, bool packed>
BIFURDGL_DEVICE void store_grads(const MixGrads<T>& grads, const Spot<T, packed>& spot, Wide<T> dz,
                                 Wide<T>& bias_grad) {
  using R = Real<T>;
  if (spot.place.count <= 0) return;
  spot.place.store(grads.out, dz);
  add_scaled(bias_grad, R(1), dz);
  if (!grads.field_grad) return;
  if (grads.field_accumulates) add_scaled(dz, R(1), spot.place.load_parameter(grads.field_grad));
  spot.place.store_parameter(grads.field_grad, dz);
}

// All of the hop after its filter, which has left `dx`.
template <class T, bool packed>
__global__ void __launch_bounds__(row_threads, resident_row_blocks<T>)
    return_kernel(const __grid_constant__ ReturnHop<T> hop, const T* dx,
                  const __grid_constant__ RowPlan<Real<T>> plan,
                  const __grid_constant__ Reductions<Real<T>> own,
                  const __grid_constant__ Reductions<Real<T>> earlier) {
  using R = Real<T>;
  finish_parts(earlier);
  const Update<T>& update = hop.update;
  const Rows<T> rows(plan);
  Normalizer<T> norm(rows, update);
  Wide<T> bias_grad{}, norm_weight_grad{}, norm_bias_grad{};
  rows.template each<packed>([&](const Spot<T, packed>& spot) {
    const Pack<T> filtered = spot.load(dx), carried = spot.load(hop.carried);
    const Pack<T> arriving = spot.load(hop.arriving);
    const Wide<T> z = widened(spot.load(hop.pre));
    const Wide<T> d =
        for_pack<T>([&](int i) { return filtered[i] + update.keep * carried[i] + arriving[i]; });
    if (plan.pass == Pass::last) spot.store(hop.state_grad, d);
    if (!hop.pre) return;
    if (update.norm == FeatureNorm::layer) norm.standardized.fit_row(rows, spot, z);
    const Wide<T> u = norm.standardized(z), slope = norm.activated(update.f, spot, u).slope[0];
    const Wide<T> dy = for_pack<T>([&](int i) { return update.step * d[i] * slope[i]; });
    add_scaled(norm_weight_grad, R(1), times(dy, u));
    add_scaled(norm_bias_grad, R(1), dy);
    Wide<T> dz = update.norm == FeatureNorm::batch ? dy : times(dy, norm.weight);
    if (update.norm == FeatureNorm::layer) {
      Numbers<R, 2> sums{{total(dz), total(times(dz, u))}};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const auto own_sum = [&](Numbers<R, 2> part, int) { return part[j]; };
        sums.at[j] = plan.slices == 1 || plan.pass == Pass::means
                         ? rows.sum_in_group(sums[j])
                         : rows.sum_row_parts(Pass::means, spot.row, own_sum);
      }
      if (plan.pass == Pass::means) return rows.leave_row_part(spot.row, sums);
      const R per_column = 1 / R(plan.width), inverse = norm.standardized.inverse[0];
      dz = for_pack<T>(
          [&](int i) { return inverse * (dz[i] - (sums[0] + u[i] * sums[1]) * per_column); });
    }
    store_grads(hop.grads, spot, dz, bias_grad);
  });
  rows.leave_part(own.of[of_bias], bias_grad);
  rows.leave_part(own.of[of_norm_weight], norm_weight_grad);
  rows.leave_part(own.of[of_norm_bias], norm_bias_grad);
}

// No earlier gradients are left, as this hop needs them.
template <class T, bool packed>
__global__ void __launch_bounds__(row_threads, resident_row_blocks<T>)
    batch_norm_kernel(const __grid_constant__ BatchNormHop<T> hop,
                      const __grid_constant__ RowPlan<Real<T>> plan,
                      const __grid_constant__ Reduction<Real<T>> own) {
  using R = Real<T>;
  const Rows<T> rows(plan);
  const Standardizer<T> standardized(rows, hop.moments);
  const Wide<T> scale = times(rows.parameter(hop.norm_weight, 1), standardized.inverse);
  const Wide<T> offset = rows.parameter(hop.norm_bias_grad);
  const Wide<T> tilt = rows.parameter(hop.norm_weight_grad);
  const R per_row = 1 / R(plan.rows);
  Wide<T> bias_grad{};
  rows.template each<packed>([&](const Spot<T, packed>& spot) {
    const Pack<T> dy = spot.place.load(hop.grads.out);
    const Wide<T> u = standardized(widened(spot.place.load(hop.pre)));
    const Wide<T> dz = for_pack<T>(
        [&](int i) { return scale[i] * (dy[i] - (offset[i] + u[i] * tilt[i]) * per_row); });
    store_grads(hop.grads, spot, dz, bias_grad);
  });
  rows.leave_part(own, bias_grad);
}

}  // namespace bifurdgl::cuda
