// Which hop reads and writes which buffer: once, for both devices.
//
// `run` takes each kind of hop in hop.h, and a hop may read all that earlier ones wrote.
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
// A Bank's are as wide as the wider of its input and its output.
inline int bank_work_buffers(int64_t order, int64_t first, bool backward) {
  if (backward) return order < 2 ? 3 : 4;
  return first == 0 ? 1 : order < 2 ? 0 : 3;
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
  Scale<R> theta(int64_t layer, int64_t k, int times = 1) const {
    if (!coeffs.data) return {R(k == order ? times : 0)};
    return {R(times), slice(coeffs, layer) + k};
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

template <class T, class Run>
void schedule(const HopCall& call, Run&& run) {
  using R = Real<T>;
  ForwardHop<T> hop;
  hop.sum.matrix = call.matrix;
  hop.sum.width = hop.out_width = call.width;
  hop.sum.gathered = {static_cast<const T*>(call.source), {R(call.scale)}};
  hop.sum.added[0] = {static_cast<const T*>(call.first), {R(call.first_scale)}};
  hop.sum.added[1] = {static_cast<const T*>(call.second), {R(call.second_scale)}};
  hop.out = static_cast<T*>(call.out);
  run(hop);
}

template <class T, class Run>
void schedule(const EdgeDotCall& call, Run&& run) {
  EdgeHop<T> hop;
  hop.matrix = call.matrix;
  hop.width = call.width;
  hop.left = static_cast<const T*>(call.left);
  hop.right = static_cast<const T*>(call.right);
  hop.out = static_cast<Real<T>*>(call.out);
  run(hop);
}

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

// Runs `before`, and then `hop`, whose sum is that one's result. A backend may take both at once.
template <class T, class Run>
void in_turn(Run& run, const PullBack<T>& before, const BackwardHop<T>& hop) {
  if constexpr (std::is_invocable_v<Run&, const BackwardHop<T>&, const PullBack<T>*>) {
    run(hop, &before);
  } else {
    run(before);
    run(hop);
  }
}

// Runs `hop`, and then `next`, which has no weight and gathers nothing. A backend may take both, to
// finish each tile while it is in cache.
template <class T, class Run>
void in_turn(Run& run, const ForwardHop<T>& hop, const ForwardHop<T>& next) {
  if constexpr (std::is_invocable_v<Run&, const ForwardHop<T>&, const ForwardHop<T>*>) {
    run(hop, &next);
  } else {
    run(hop);
    run(next);
  }
}

// Typed access to a Stack that is a Bank, with `rows` destinations.
template <class T>
struct BankLayer : Layers<T> {
  int64_t rows;

  BankLayer(const Stack& stack, int64_t rows) : Layers<T>(stack), rows(rows) {}

  T* spare(int64_t index) const {
    const int64_t widest = this->in_width > this->width ? this->in_width : this->width;
    return static_cast<T*>(this->work) + index * rows * widest;
  }
  // A term without a weight is needed only for the next two.
  T* term(int64_t k) const {
    if (k < this->bank.first) return spare(1 + k % 2);
    return static_cast<T*>(this->bank.terms) + (k - this->bank.first) * rows * this->in_width;
  }
  int64_t weight_offset(int64_t k) const {
    return (k - this->bank.first) * this->in_width * this->width;
  }
  static Term<T> times(const T* data, double factor) {
    return factor == 0 ? Term<T>{} : Term<T>{data, {Real<T>(factor)}};
  }
  // A hop over the destinations that starts from `data`.
  template <class Hop>
  Hop by_row(int64_t columns, const T* data) const {
    Hop hop;
    hop.sum.matrix.rows = hop.sum.matrix.cols = rows;
    hop.sum.width = hop.out_width = columns;
    hop.sum.added[0].data = data;
    return hop;
  }
  ForwardHop<T> gathering(const T* source, int lead) const {
    ForwardHop<T> hop;
    hop.sum.matrix = this->matrix;
    hop.sum.width = hop.out_width = this->in_width;
    hop.sum.gathered = {source, {Real<T>(lead * this->bank.scale)}};
    return hop;
  }
};

// Each term is multiplied by the hop that forms it, and the products are added up as they come.
template <class T, class Run>
void schedule_bank(const ForwardCall& call, Run& run) {
  const BankLayer<T> s(call.stack, call.stack.matrix.rows);
  const Recurrence recurrence{s.basis};
  const T* const feat = static_cast<const T*>(s.feat);
  const T* const own = s.bank.own ? static_cast<const T*>(s.bank.own) : feat;
  T *const out = static_cast<T*>(call.out), *const total = static_cast<T*>(s.work);
  const auto earlier = [&](int64_t k) { return k == 0 ? own : s.term(k); };
  for (int64_t k = s.bank.first > 0; k <= s.order; ++k) {
    auto hop = s.template by_row<ForwardHop<T>>(s.in_width, own);
    if (k > 0) {
      const int lead = recurrence.lead(k - 1);
      hop = s.gathering(k == 1 ? feat : s.term(k - 1), lead);
      hop.sum.added[0] = s.times(earlier(k - 1), lead * s.bank.shift);
      if (k > 1) hop.sum.added[1] = s.times(earlier(k - 2), recurrence.lag());
    }
    if (k < s.bank.first) {
      hop.out = s.term(k);
      run(hop);
      continue;
    }
    const bool first = k == s.bank.first, last = k == s.order;
    hop.pre = s.term(k);
    hop.weight = s.slice(s.weight, 0) + s.weight_offset(k);
    hop.out_width = s.width;
    hop.out = first && !last ? total : out;
    auto next = s.template by_row<ForwardHop<T>>(s.width, out);
    if (!first) next.sum.added[1].data = total;
    next.out = last ? out : total;
    if (last) {
      next.bias = s.slice(s.bias, 0);
      next.pre = static_cast<T*>(s.pre);
      next.f = s.nonlinearity(0);
    }
    first && !next.bias && next.f.is_identity() ? run(hop) : in_turn(run, hop, next);
  }
}

// With G = dZ:  dW_k = T_k^T G, and dX = B_0 by Clenshaw's recurrence on M^T,
// B_k = G W_k^T + lead(k) M^T B_{k+1} + lag B_{k+2}.
template <class T, class Run>
void schedule_bank(const BackwardCall& call, Run& run) {
  using R = Real<T>;
  const BankLayer<T> s(call.stack, call.stack.matrix.cols);
  const Recurrence recurrence{s.basis};
  T* const feat_grad = static_cast<T*>(call.feat_grad);
  T* const own_grad = s.bank.own ? static_cast<T*>(call.own_grad) : feat_grad;
  const auto partial = [&](int64_t k) { return s.spare(1 + k % 3); };

  PullBack<T> pull_back(s, s.rows, static_cast<const T*>(call.out_grad), s.spare(0));
  pull_back.is_read_again = s.bank.first < s.order;
  const bool linear = pull_back.f.is_identity();
  const T* const g = linear ? pull_back.sum.added[0].data : pull_back.out;
  for (int64_t k = s.order; k >= 0; --k) {
    const bool wanted = own_grad || (k > 0 && feat_grad);
    Term<T> aligned[3];
    int count = 0;
    if (k >= s.bank.first) {
      auto hop = s.template by_row<BackwardHop<T>>(s.width, g);
      hop.weight = s.slice(s.weight, 0) + s.weight_offset(k);
      hop.out_width = s.in_width;
      hop.input = s.term(k);
      if (wanted) aligned[count++].data = hop.out = partial(k);
      if (call.weight_grad)
        hop.weight_grad = static_cast<R*>(call.weight_grad) + s.weight_offset(k);
      if (call.bias_grad && k == s.order) {
        hop.carried[0] = {g, {0}};
        hop.bias_grad = static_cast<R*>(call.bias_grad);
      }
      if (hop.out || hop.weight_grad || hop.bias_grad) {
        linear || k < s.order ? run(hop) : in_turn(run, pull_back, hop);
      }
    }
    if (k == s.order || !(own_grad || feat_grad)) continue;

    // Where the destinations are not the sources, their rows take a hop of their own.
    const bool apart = s.bank.own || s.matrix.rows != s.rows;
    const int lead = recurrence.lead(k);
    if (s.bank.shift != 0 || (s.bank.own && !count)) {
      aligned[count++] = {partial(k + 1), {R(lead * s.bank.shift)}};
    }
    if (k + 2 <= s.order && recurrence.lag()) {
      aligned[count++] = s.times(partial(k + 2), recurrence.lag());
    }
    const auto add = [&](Term<T> first, Term<T> second, T* out) {
      auto hop = s.template by_row<ForwardHop<T>>(s.in_width, nullptr);
      hop.sum.added[0] = first, hop.sum.added[1] = second, hop.out = out;
      run(hop);
    };
    if (count == (apart ? 2 : 3)) {
      add(aligned[0], aligned[count - 1], partial(k));
      aligned[--count] = {};
    }
    auto hop = s.gathering(partial(k + 1), lead);
    if (!apart) hop.sum.added[0] = aligned[0], hop.sum.added[1] = aligned[1];
    hop.out = k > 0 ? partial(k) : feat_grad;
    if (hop.out) run(hop);
    if (apart && own_grad && count)
      add(aligned[0], {s.bank.own ? nullptr : own_grad, {}}, own_grad);
  }
}

// A layer's last hop goes on to the next layer's V, so X is never stored.
template <class T, class Run>
void schedule(const ForwardCall& call, Run&& run) {
  if (call.stack.bank.terms) return schedule_bank<T>(call, run);
  const Layers<T> s(call.stack);
  const int64_t order = s.order;
  const auto partial = [&](int64_t k) { return s.buffer(s.work, (k + 1) % 2); };
  const auto projection = [&](int64_t layer) {
    if (s.projected) return s.buffer(s.projected, layer);
    if (order == 0) return static_cast<T*>(call.out);  // nothing reads another row
    return s.buffer(s.work, forward_work_buffers(order, false) + layer % 2);
  };

  const T* v = static_cast<const T*>(s.feat);
  if (s.weight.data) {
    auto hop = s.template blank<ForwardHop<T>>();
    hop.sum.width = s.in_width;
    hop.sum.added[0].data = v;
    hop.weight = s.slice(s.weight, 0);
    v = hop.out = projection(0);
    run(hop);
  }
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
void schedule(const BackwardCall& call, Run&& run) {
  if (call.stack.bank.terms) return schedule_bank<T>(call, run);
  using R = Real<T>;
  const Layers<T> s(call.stack);
  const Recurrence recurrence{s.basis};
  const int64_t order = s.order;
  const T* feat = static_cast<const T*>(s.feat);
  const auto grad = [](void* base, int64_t offset) {
    return base ? static_cast<R*>(base) + offset : nullptr;
  };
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
                       grad(call.value_grad, 0)});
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
        hop.bias_grad = grad(call.bias_grad, layer * s.width);
      } else {
        hop.carried[0].data = s.buffer(s.work, 2);
      }
      if (k >= 2) hop.carried[1] = {g, s.theta(layer, k - 1)};
      if (R* const coeffs_grad = grad(call.coeffs_grad, layer * (order + 1))) {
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
        hop.weight_grad = grad(call.weight_grad, layer * s.in_width * s.width);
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
