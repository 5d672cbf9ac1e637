// The hops of a Stack that is a Bank.
#pragma once

#include "stack.h"

namespace bifurdgl {

// How many buffers Stack::work holds. They are as wide as the wider of its input and its output.
inline int bank_work_buffers(int64_t order, int64_t first, bool backward) {
  if (backward) return order < 2 ? 3 : 4;
  return first == 0 ? 1 : order < 2 ? 0 : 3;
}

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

}  // namespace bifurdgl
