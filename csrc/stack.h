// The hops of the paper's layers, and what every kind of Stack shares.
#pragma once

#include "hop.h"

namespace bifurdgl {

// Both bases obey p_{k+1} = lead(k) A p_k + lag p_{k-1}, with p_0 = 1.
struct Recurrence {
  Basis basis;

  int lead(int64_t k) const { return basis == Basis::chebyshev && k > 0 ? 2 : 1; }
  int lag() const { return basis == Basis::chebyshev ? -1 : 0; }
};

// How many (rows, width) buffers Stack::work holds. Neither count grows with depth.
inline int forward_work_buffers(int64_t order, bool holds_projected) {
  return (order < 2 ? 0 : order == 2 ? 1 : 2) + (holds_projected && order > 0 ? 2 : 0);
}
inline int64_t backward_work_buffers(int64_t order, bool with_value_grad) {
  return (order < 3 ? 2 : 3) + (with_value_grad ? order - 1 : 0);
}

// Typed access to a Stack.
template <class T>
struct Layers : Stack {
  using R = Real<T>;

  explicit Layers(const Stack& stack) : Stack(stack) {}

  static const R* slice(PerLayer parameter, int64_t layer) {
    if (!parameter.data) return nullptr;
    return static_cast<const R*>(parameter.data) + layer * parameter.stride;
  }
  T* buffer(void* base, int64_t index) const {
    return base ? static_cast<T*>(base) + index * matrix.rows * width : nullptr;
  }
  static R* grad(void* base, int64_t offset) {
    return base ? static_cast<R*>(base) + offset : nullptr;
  }
  Scale<R> theta(int64_t layer, int64_t k, int times = 1) const {
    if (!coeffs.data) return {R(k == order ? times : 0)};
    return {R(times), slice(coeffs, layer) + k * (channel_filter ? width : 1)};
  }
  Nonlinearity nonlinearity(int64_t layer) const {
    if (!seeds.data) return {activation, {}};
    const int64_t* seed = static_cast<const int64_t*>(seeds.data) + layer * seeds.stride;
    const auto threshold = static_cast<uint32_t>(dropout * 4294967295.0);
    return {activation, {seed, threshold, dropout < 1 ? 1 / (1 - dropout) : 0, row_ids}};
  }
  template <class Hop>
  Hop blank() const {
    Hop hop;
    hop.sum.matrix = matrix;
    hop.sum.width = hop.out_width = width;
    return hop;
  }
};

// One layer's P(A) V by Clenshaw: b_k = theta_k V + lead(k) A b_{k+1} + lag b_{k+2}, down to b_0.
// b_K = theta_K V is never stored, and the others are in partial(k).
template <class T, class Partial>
struct Clenshaw {
  const Layers<T>& s;
  int64_t layer;
  const T* v;
  Partial partial;

  Term<T> b(int64_t k, int times) const {
    if (k > s.order || times == 0) return {};
    if (k == s.order) return {v, s.theta(layer, k, times)};
    return {partial(k), {Real<T>(times)}};
  }
  // The hop that forms b_k. The caller says where b_0 goes.
  ForwardHop<T> hop(int64_t k) const {
    const Recurrence recurrence{s.basis};
    auto hop = s.template blank<ForwardHop<T>>();
    hop.sum.gathered = b(k + 1, recurrence.lead(k));
    hop.sum.added[0] = {v, s.theta(layer, k)};
    hop.sum.added[1] = b(k + 2, recurrence.lag());
    if (k > 0) hop.out = partial(k);
    return hop;
  }
};

// The hop that takes the output's gradient back through the last activation, and does no more.
template <class T>
struct PullBack : BackwardHop<T> {
  bool is_read_again = true;  // after the next hop

  PullBack(const Layers<T>& s, int64_t rows, const T* grad, T* result) {
    this->sum.matrix.rows = this->sum.matrix.cols = rows;
    this->sum.width = this->out_width = s.width;
    this->sum.added[0].data = grad;
    this->input = s.buffer(s.pre, s.layers - 1);
    this->f = s.nonlinearity(s.layers - 1);
    this->out = result;
  }
};

// The first layer's V.
template <class T, class Run>
T* project_input(const Layers<T>& s, T* out, Run& run) {
  auto hop = s.template blank<ForwardHop<T>>();
  hop.sum.width = s.in_width;
  hop.sum.added[0].data = static_cast<const T*>(s.feat);
  hop.weight = s.slice(s.weight, 0);
  hop.out = out;
  run(hop);
  return out;
}

// A layer's last hop goes on to the next layer's V, so X is never stored.
template <class T, class Run>
void schedule_stack(const ForwardCall& call, Run& run) {
  const Layers<T> s(call.stack);
  const int64_t order = s.order;
  const auto partial = [&](int64_t k) { return s.buffer(s.work, (k + 1) % 2); };
  const auto projection = [&](int64_t layer) {
    if (s.projected) return s.buffer(s.projected, layer);
    if (order == 0) return static_cast<T*>(call.out);  // nothing reads another row
    return s.buffer(s.work, forward_work_buffers(order, false) + layer % 2);
  };

  const T* v = static_cast<const T*>(s.feat);
  if (s.weight.data) v = project_input(s, projection(0), run);
  for (int64_t layer = 0; layer < s.layers; ++layer) {
    const Clenshaw<T, decltype(partial)> clenshaw{s, layer, v, partial};
    for (int64_t k = order - 1; k > 0; --k) run(clenshaw.hop(k));
    const bool last = layer + 1 == s.layers;
    ForwardHop<T> hop = clenshaw.hop(0);
    hop.bias = s.slice(s.bias, layer);
    hop.pre = s.buffer(s.pre, layer);
    hop.f = s.nonlinearity(layer);
    hop.weight = last ? nullptr : s.slice(s.weight, layer + 1);
    v = hop.out = last ? static_cast<T*>(call.out) : projection(layer + 1);
    run(hop);
  }
}

// With G_0 = dZ and G_k = p_k(A^T) G_0:  dtheta_k = <V, G_k>,  S = sum_k theta_k G_k,
// dW = X^T S,  and the previous layer's dZ = (S W^T) * f'(Z).
// Only every second hop adds to S and reads V, for its own G_k and the one before it.
// G_k is also the gradient of Clenshaw's b_k, so dA = sum_k lead(k) G_k b_{k+1}^T along the edges.
template <class T, class Run>
void schedule_stack(const BackwardCall& call, Run& run) {
  using R = Real<T>;
  const Layers<T> s(call.stack);
  const Recurrence recurrence{s.basis};
  const int64_t order = s.order;
  const T* feat = static_cast<const T*>(s.feat);
  // Successive G_k alternate between two buffers, so each overwrites the one that it lags.
  int64_t turn = 0;
  const auto next_buffer = [&] { return s.buffer(s.work, turn++ % 2); };
  const auto partial = [&](int64_t k) {
    return s.buffer(s.work, backward_work_buffers(order, false) + k - 1);
  };

  const T* g = static_cast<const T*>(call.out_grad);
  if (!s.nonlinearity(s.layers - 1).is_identity()) {
    const PullBack<T> hop(s, s.matrix.rows, g, next_buffer());
    g = hop.out;
    run(hop);
  }
  for (int64_t layer = s.layers - 1; layer >= 0; --layer) {
    const T* const first = g;
    const T* const v = s.weight.data ? s.buffer(s.projected, layer) : feat;
    const T* lagged = nullptr;
    // The b_k are formed again, so that what forward saves does not grow with the order.
    const Clenshaw<T, decltype(partial)> clenshaw{s, layer, v, partial};
    for (int64_t k = order - 1; call.value_grad && k > 0; --k) {
      ForwardHop<T> hop = clenshaw.hop(k);
      hop.sum.matrix = call.forward_matrix;
      run(hop);
    }
    for (int64_t k = order > 0 ? 1 : 0; k <= order; ++k) {
      if (call.value_grad) {
        const Term<T> b = clenshaw.b(k, recurrence.lead(k - 1));
        const bool accumulates = k > 1 || layer + 1 < s.layers;
        run(EdgeHop<T>{call.forward_matrix, s.width, g, b.data, b.scale, accumulates,
                       s.grad(call.value_grad, 0)});
      }
      auto hop = s.template blank<BackwardHop<T>>();
      if (k == 0) {
        hop.sum.added[0].data = g;
      } else {
        hop.sum.gathered = {g, {R(recurrence.lead(k - 1))}};
        hop.sum.added[0] = {lagged, {R(recurrence.lag())}};
      }
      lagged = g;
      if ((order - k) % 2) {
        g = hop.out = next_buffer();
        run(hop);
        continue;
      }
      hop.coeff = s.theta(layer, k);
      if (k <= 2) {
        hop.carried[0] = Term<T>{first, k > 0 ? s.theta(layer, 0) : Scale<R>{0}};
        hop.bias_grad = s.grad(call.bias_grad, layer * s.width);
      } else {
        hop.carried[0].data = s.buffer(s.work, 2);
      }
      if (k >= 2) hop.carried[1] = {g, s.theta(layer, k - 1)};
      if (R* const coeffs_grad = s.grad(call.coeffs_grad, layer * (order + 1))) {
        hop.projected = v;
        hop.coeff_grad = coeffs_grad + k;
        if (k == 1 || k == 2) hop.carried_grad[0] = coeffs_grad;
        if (k >= 2) hop.carried_grad[1] = coeffs_grad + k - 1;
      }
      if (k < order) {
        g = hop.basis = next_buffer();
        hop.out = s.buffer(s.work, 2);
      } else {
        hop.weight = s.slice(s.weight, layer);
        hop.weight_grad = s.grad(call.weight_grad, layer * s.in_width * s.width);
        hop.out_width = s.in_width;
        hop.input = layer > 0 ? s.buffer(s.pre, layer - 1) : feat;
        if (layer > 0) hop.f = s.nonlinearity(layer - 1);
        g = hop.out = layer > 0 ? next_buffer() : static_cast<T*>(call.feat_grad);
      }
      run(hop);
    }
  }
}

}  // namespace bifurdgl
