// The statistics of BatchNorm and LayerNorm, and y = norm(z) for a thread's pack.
//
// Squares are always taken about a mean, so a variance does not cancel however large the mean is.
#pragma once

#include "nonlinearity.cuh"
#include "rows.cuh"

namespace bifurdgl::cuda {

// The mean of some rows in each column of a pack, and their squared distances from it.
template <class T>
struct Moments {
  using R = Real<T>;
  Wide<T> mean, squares;
  R count;

  // Chan's formula, which for a single row is Welford's.
  BIFURDGL_DEVICE void merge(const Moments& other) {
    if (other.count == 0) return;
    const R share = other.count / (count + other.count), weight = count * share;
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      const R gap = other.mean[i] - mean[i];
      mean.at[i] += share * gap;
      squares.at[i] += other.squares[i] + weight * gap * gap;
    }
    count += other.count;
  }

  // Every thread must call this. The first group gets the block's moments.
  BIFURDGL_DEVICE void merge_block(const Rows<T>& rows) {
    rows.merge_groups(*this, [](Moments& own, const Moments& other) { own.merge(other); });
  }

  // Where this thread's pack lies among the parts, which are (row blocks, packs).
  static BIFURDGL_DEVICE int64_t index(const Rows<T>& rows, int64_t row_block) {
    return row_block * ceil_div(rows.plan.width, pack_size<T>) + rows.column / pack_size<T>;
  }
};

// Merges the blocks' moments into each column's mean and variance. The plan's rows are the blocks.
template <class T>
__global__ void __launch_bounds__(row_threads)
    moments_kernel(const __grid_constant__ RowPlan<Real<T>> plan, const Moments<T>* parts,
                   Real<T>* moments) {
  const Rows<T> rows(plan);
  Moments<T> all{};
  rows.template each<false>([&](const Spot<T, false>& spot) {
    if (spot.place.count > 0) all.merge(parts[all.index(rows, spot.row)]);
  });
  all.merge_block(rows);
  if (rows.team.group() > 0) return;
  const Real<T> per_row = 1 / all.count;
#pragma unroll
  for (int i = 0; i < pack_size<T>; ++i) {
    if (const int column = rows.column + i; column < plan.width) {
      moments[column] = all.mean[i];
      moments[plan.width + column] = all.squares[i] * per_row;
    }
  }
}

template <class R>
BIFURDGL_DEVICE R inverse_deviation(R variance) {
  return rsqrt(variance + R(norm_epsilon));
}

// u = (z - mean) * inverse, where no `moments` leave z as it is.
template <class T>
struct Standardizer {
  using R = Real<T>;
  Wide<T> mean, inverse;

  BIFURDGL_DEVICE Standardizer(const Rows<T>& rows, const R* moments)
      : mean(rows.parameter(moments)),
        inverse(rows.parameter(moments ? moments + rows.plan.width : nullptr, 1)) {
    if (moments) inverse = for_pack<T>([&](int i) { return inverse_deviation(inverse[i]); });
  }

  BIFURDGL_DEVICE Wide<T> operator()(const Wide<T>& z) const {
    return for_pack<T>([&](int i) { return (z[i] - mean[i]) * inverse[i]; });
  }

  // Takes the statistics of one row in place of the columns'. The whole warp must call this.
  template <bool packed>
  BIFURDGL_DEVICE void fit_row(const Rows<T>& rows, const Spot<T, packed>& spot, const Wide<T>& z) {
    const RowPlan<R>& plan = rows.plan;
    R centre, squares;
    if (plan.slices == 1 || plan.pass == Pass::moments) {
      centre = rows.sum_in_group(total(z)) / R(rows.columns_in(rows.slice));
      const Wide<T> gaps = spot.place.trim(for_pack<T>([&](int i) { return z[i] - centre; }));
      squares = rows.sum_in_group(total(times(gaps, gaps)));
      if (plan.pass == Pass::moments) rows.leave_row_part(spot.row, {{centre, squares}});
    } else {
      centre = rows.sum_row_parts(Pass::moments, spot.row, [&](Numbers<R, 2> part, int slice) {
        return R(rows.columns_in(slice)) * part[0];
      }) / R(plan.width);
      squares = rows.sum_row_parts(Pass::moments, spot.row, [&](Numbers<R, 2> part, int slice) {
        return part[1] + R(rows.columns_in(slice)) * (part[0] - centre) * (part[0] - centre);
      });
    }
    const R scale = inverse_deviation(squares / R(plan.width));
    mean = for_pack<T>([&](int) { return centre; });
    inverse = for_pack<T>([&](int) { return scale; });
  }
};

// From z to u, and on to f(y) and its slope.
template <class T>
struct Normalizer {
  Standardizer<T> standardized;
  Wide<T> weight, bias;

  BIFURDGL_DEVICE Normalizer(const Rows<T>& rows, const Update<T>& update)
      : standardized(rows, update.norm == FeatureNorm::batch ? update.moments : nullptr),
        weight(rows.parameter(update.norm != FeatureNorm::none ? update.norm_weight : nullptr, 1)),
        bias(rows.parameter(update.norm != FeatureNorm::none ? update.norm_bias : nullptr)) {}

  template <bool packed>
  BIFURDGL_DEVICE Activated<T, 1> activated(const Nonlinearity& f, const Spot<T, packed>& spot,
                                            const Wide<T>& u) const {
    const Wides<T, 1> y{{for_pack<T>([&](int i) { return u[i] * weight[i] + bias[i]; })}};
    return activate_rows(f, y, Places<T, 1, packed>{{spot.place}});
  }
};

}  // namespace bifurdgl::cuda
