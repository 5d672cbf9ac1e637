// The hops of the general layer. They are apart from hop.h's, so the paper's layer pays for none.
//
// As there, a stage is skipped when its address is null, an output may share memory with any input
// that is not gathered, and gradients are overwritten. Arrays of features are (rows, width).
#pragma once

#include "hop.h"

namespace bifurdgl {

//   z = t + bias + field, rounded to T;  pre = z
//   moments = the mean of each column of z, and then each one's biased variance
template <class T>
struct MixHop {
  Sum<T> sum;
  bool by_channel = false;  // each factor in `sum` that is not null points at one for each column
  const Real<T>* bias = nullptr;
  const T* field = nullptr;
  T* pre = nullptr;
  Real<T>* moments = nullptr;  // complete before the next hop
};

//   u = z, standardised by rows for `layer`, or by `moments` for `batch`
//   y = u * norm_weight + norm_bias, unless there is no norm
//   x = keep * previous + step * f(y)
template <class T>
struct Update {
  FeatureNorm norm = FeatureNorm::none;
  const Real<T>*norm_weight = nullptr, *norm_bias = nullptr, *moments = nullptr;
  Nonlinearity f;
  Real<T> keep = 0, step = 1;
  const T* previous = nullptr;
};

//   x from the z of `mix`, which has no moments;  state = kept = x;  out = x weight
template <class T>
struct UpdateHop {
  MixHop<T> mix;
  Update<T> update;
  T *state = nullptr, *kept = nullptr;
  const Real<T>* weight = nullptr;  // (width, width); null exactly when `out` is
  T* out = nullptr;
};

// Where the gradient of z goes:  out = dz;  bias_grad = its column sums;  field_grad (+)= dz
template <class T>
struct MixGrads {
  T* out = nullptr;  // never null
  Real<T>* bias_grad = nullptr;
  Real<T>* field_grad = nullptr;  // (rows, width)
  bool field_accumulates = false;
};

// Back through one layer's filter and weight, given G_k = p_k(A^T) dZ for every k below `order`.
//
//   G_order = t
//   v = x weight, or x without a weight;  projected = v
//   coeffs_grad[k] = <v, G_k>, over each column if `by_channel`
//   s = sum_k coeffs[k] G_k, or G_order without coeffs
//   weight_grad = x^T s
//   dx = s weight^T, or s without a weight
template <class T>
struct FilterGrads {
  Sum<T> sum;  // at order 0, it only copies dZ
  int64_t order = 0;
  const T* first = nullptr;   // G_0
  const T* middle = nullptr;  // G_1 to G_{order - 1}, one after the other
  bool by_channel = false;
  const Real<T>* coeffs = nullptr;  // (order + 1), or (order + 1, width) if `by_channel`
  Real<T>* coeffs_grad = nullptr;
  int64_t in_width = 0;             // of x and dx
  const T* input = nullptr;         // x; if null, it is the x of the hop's `update`
  const Real<T>* weight = nullptr;  // (in_width, width)
  Real<T>* weight_grad = nullptr;
  T* projected = nullptr;

  BIFURDGL_INLINE const T* earlier(int64_t k) const {
    return k == 0 ? first : middle + (k - 1) * sum.matrix.rows * sum.width;
  }
};

// From one layer's dZ to the dZ of the layer before it. Without `filtered` it starts at the stack's
// output, and only the sizes in `filter` count. Without `pre` it ends at the stack's input.
//
//   d = dx + keep * carried + arriving;  state_grad = d
//   dy = step * d * f'(y), where y comes from z = pre
//   norm_weight_grad = column sums of dy * u;  norm_bias_grad = column sums of dy
//   dz from dy, into `grads`
//
// BatchNorm's dz needs those two sums, so they are complete before the next hop, and here
// grads.out = dy, with no other member of `grads` set.
template <class T>
struct ReturnHop {
  bool filtered = false;
  FilterGrads<T> filter;
  const T *carried = nullptr, *arriving = nullptr;  // these two and state_grad are in_width wide
  T* state_grad = nullptr;
  const T* pre = nullptr;
  Update<T> update;  // `keep` is always set, and `previous` only where x is needed
  Real<T>*norm_weight_grad = nullptr, *norm_bias_grad = nullptr;
  MixGrads<T> grads;
};

// Turns BatchNorm's dy in grads.out into
//   dz = norm_weight / sqrt(variance + epsilon) * (dy - (norm_bias_grad + u norm_weight_grad) /
//   rows)
template <class T>
struct BatchNormHop {
  int64_t rows = 0, width = 0;
  const T* pre = nullptr;
  const Real<T>*norm_weight = nullptr, *moments = nullptr;
  const Real<T>*norm_weight_grad = nullptr, *norm_bias_grad = nullptr;
  MixGrads<T> grads;
};

}  // namespace bifurdgl
