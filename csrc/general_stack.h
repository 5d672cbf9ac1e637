// The hops of a Stack of general layers.
//
// Forward saves each Z and a few X. Backward forms every other X from the one before it, with the
// activation that it evaluates anyway, and V from X.
#pragma once

#include "general_hop.h"
#include "stack.h"

namespace bifurdgl {

// Given `keep`, X is saved after every so many layers. Saving every second costs backward nothing.
// Every fourth costs it two passes over the rows and two buffers, which a deep stack repays.
inline int64_t state_spacing(int64_t layers) { return layers < 16 ? 2 : 4; }
inline int64_t saved_states(int64_t layers) { return (layers - 1) / state_spacing(layers); }
inline int64_t replayed_states(int64_t layers) { return state_spacing(layers) - 2; }

// How many (rows, width) buffers Stack::work holds. With `keep`, backward's are followed by the
// replayed states.
inline int general_forward_work_buffers(int64_t order, bool holds_pre) {
  return forward_work_buffers(order, false) + 2 + holds_pre;
}
inline int64_t general_backward_work_buffers(int64_t order, bool with_value_grad) {
  return 3 + (order > 1 ? order - 1 : 0) + (with_value_grad ? 3 : 0);
}

template <class T>
struct GeneralLayers : Layers<T> {
  using Layers<T>::Layers;

  bool has_batch_norm() const { return this->feature_norm == FeatureNorm::batch; }
  Real<T>* moments_of(int64_t layer) const {
    return has_batch_norm() ? this->grad(this->moments, layer * 2 * this->width) : nullptr;
  }
  // Where the input of a layer other than the first is saved, if it is.
  T* state(int64_t layer) const {
    const int64_t spacing = state_spacing(this->layers);
    const bool is_saved = this->keep != 0 && layer % spacing == 0 && layer < this->layers;
    return is_saved ? this->buffer(this->states, layer / spacing - 1) : nullptr;
  }
  const T* input(int64_t layer) const {
    return layer == 0 ? static_cast<const T*>(this->feat) : state(layer);
  }
  Update<T> update(int64_t layer, const T* previous) const {
    return {this->feature_norm,
            this->slice(this->norm_weight, layer),
            this->slice(this->norm_bias, layer),
            moments_of(layer),
            this->nonlinearity(layer),
            Real<T>(this->keep),
            Real<T>(this->step),
            this->keep != 0 ? previous : nullptr};
  }
  MixHop<T> copy_of(const T* z) const {
    MixHop<T> mix;
    mix.sum = this->template blank<ForwardHop<T>>().sum;
    mix.sum.added[0].data = z;
    return mix;
  }
  // The input of `layer`, which backward asks for from the last to the first. The first to be asked
  // for after a saved one is formed in `room`, along with those between.
  template <class Run>
  const T* replayed_input(int64_t layer, T* room, Run& run) const {
    if (this->keep == 0) return nullptr;
    const int64_t since = layer % state_spacing(this->layers), saved = layer - since;
    const auto after = [&](int64_t n) { return n ? this->buffer(room, n - 1) : input(saved); };
    const bool is_first = since == replayed_states(this->layers) || layer + 2 == this->layers;
    for (int64_t n = 0; is_first && n < since; ++n) {
      run(UpdateHop<T>{copy_of(this->buffer(this->pre, saved + n)), update(saved + n, after(n)),
                       this->buffer(room, n)});
    }
    return after(since);
  }
  // Runs one of Clenshaw's hops, whose factors may be by channel.
  template <class Run>
  void run_partial(const ForwardHop<T>& hop, Run& run) const {
    if (!this->channel_filter) return run(hop);
    MixHop<T> mix;
    mix.sum = hop.sum, mix.by_channel = true, mix.pre = hop.out;
    run(mix);
  }
};

template <class T, class Run>
void schedule_general(const ForwardCall& call, Run& run) {
  const GeneralLayers<T> s(call.stack);
  const int partials = forward_work_buffers(s.order, false);
  const auto partial = [&](int64_t k) { return s.buffer(s.work, (k + 1) % 2); };
  const auto projection = [&](int64_t layer) { return s.buffer(s.work, partials + layer % 2); };

  const T* x = s.input(0);
  const T* v = s.weight.data ? project_input(s, projection(0), run) : x;
  for (int64_t layer = 0; layer < s.layers; ++layer) {
    const Clenshaw<T, decltype(partial)> clenshaw{s, layer, v, partial};
    for (int64_t k = s.order - 1; k > 0; --k) s.run_partial(clenshaw.hop(k), run);
    UpdateHop<T> hop;
    hop.mix.sum = clenshaw.hop(0).sum;
    hop.mix.by_channel = s.channel_filter;
    hop.mix.bias = s.slice(s.bias, layer);
    if (s.field.data) hop.mix.field = static_cast<const T*>(s.field.data) + layer * s.field.stride;
    hop.mix.pre = s.buffer(s.pre, layer);
    if (s.has_batch_norm()) {
      MixHop<T> whole = hop.mix;
      if (!whole.pre) whole.pre = s.buffer(s.work, partials + 2);
      whole.moments = s.moments_of(layer);
      run(whole);
      hop.mix = s.copy_of(whole.pre);
    }
    const bool last = layer + 1 == s.layers;
    hop.update = s.update(layer, x);
    if (last || s.all_layers || s.keep != 0) {
      x = hop.state = s.buffer(call.out, s.all_layers ? layer : 0);
    }
    hop.kept = s.state(layer + 1);
    if (!last) {
      hop.weight = s.slice(s.weight, layer + 1);
      v = hop.out = projection(layer + 1);
    }
    run(hop);
  }
}

// Each ReturnHop goes back through the filter of `layer`, and the update of the layer before it.
template <class T, class Run>
void schedule_general(const BackwardCall& call, Run& run) {
  using R = Real<T>;
  const GeneralLayers<T> s(call.stack);
  const Recurrence recurrence{s.basis};
  const int64_t order = s.order, width = s.width;
  const T* const out_grad = static_cast<const T*>(call.out_grad);
  const auto z_grad = [&](int64_t layer) { return s.buffer(s.work, layer % 2); };
  T *const state_grad = s.buffer(s.work, 2), *const middle = s.buffer(s.work, 3);
  const int64_t spare = general_backward_work_buffers(order, false);
  const auto partial = [&](int64_t k) { return s.buffer(s.work, spare + 1 + k % 2); };
  T* const replayed = s.buffer(s.work, general_backward_work_buffers(order, call.value_grad));

  const T* carried = nullptr;
  for (int64_t layer = s.layers; layer >= 0; --layer) {
    ReturnHop<T> hop;
    FilterGrads<T>& filter = hop.filter;
    filter.sum = s.template blank<ForwardHop<T>>().sum;
    filter.in_width = layer == 0 ? s.in_width : width;
    hop.filtered = layer < s.layers;
    if (hop.filtered) {
      filter.order = order, filter.first = z_grad(layer), filter.middle = middle;
      filter.sum.added[0].data = order == 0 ? filter.first : nullptr;
      for (int64_t k = 1; k <= order; ++k) {
        filter.sum.gathered = {filter.earlier(k - 1), {R(recurrence.lead(k - 1))}};
        if (k > 1 && recurrence.lag()) {
          filter.sum.added[0] = {filter.earlier(k - 2), {R(recurrence.lag())}};
        }
        if (k == order) break;
        auto term = s.template blank<ForwardHop<T>>();
        term.sum = filter.sum, term.out = s.buffer(middle, k - 1);
        run(term);
      }
      filter.by_channel = s.channel_filter;
      filter.coeffs = s.slice(s.coeffs, layer);
      const int64_t coeffs = (order + 1) * (s.channel_filter ? width : 1);
      filter.coeffs_grad = s.grad(call.coeffs_grad, layer * coeffs);
      filter.input = s.input(layer);
      filter.weight = s.slice(s.weight, layer);
      filter.weight_grad = s.grad(call.weight_grad, layer * s.in_width * width);
      if (call.value_grad) filter.projected = s.buffer(s.work, spare);
    }

    hop.carried = s.keep != 0 ? carried : nullptr;
    hop.update.keep = R(s.keep);
    BatchNormHop<T> batch;
    if (const int64_t before = layer - 1; before < 0) {
      hop.state_grad = static_cast<T*>(call.feat_grad);
    } else {
      if (s.all_layers || !hop.filtered) {
        hop.arriving = out_grad + (s.all_layers ? before : 0) * s.matrix.rows * width;
      }
      if (hop.filtered && s.keep != 0) hop.state_grad = state_grad;
      carried = hop.filtered ? state_grad : hop.arriving;
      hop.pre = s.buffer(s.pre, before);
      const bool forms_x = hop.filtered && !filter.input;
      hop.update = s.update(before, forms_x ? s.replayed_input(before, replayed, run) : nullptr);
      hop.norm_weight_grad = s.grad(call.norm_weight_grad, before * width);
      hop.norm_bias_grad = s.grad(call.norm_bias_grad, before * width);
      hop.grads = {z_grad(before), s.grad(call.bias_grad, before * width),
                   s.grad(call.field_grad, before * s.field.stride),
                   hop.filtered && s.field.stride == 0};
      if (s.has_batch_norm()) {
        batch = {s.matrix.rows,
                 width,
                 hop.pre,
                 hop.update.norm_weight,
                 hop.update.moments,
                 hop.norm_weight_grad,
                 hop.norm_bias_grad,
                 hop.grads};
        hop.grads = {batch.grads.out};
      }
    }
    run(hop);
    if (batch.pre) run(batch);

    // G_k is also the gradient of Clenshaw's b_k, so dA = sum_k lead(k) G_k b_{k+1}^T on the edges.
    const Clenshaw<T, decltype(partial)> clenshaw{s, layer, filter.projected, partial};
    for (int64_t k = order; filter.projected && k > 0; --k) {
      Term<T> b = clenshaw.b(k, recurrence.lead(k - 1));
      if (k < order || s.channel_filter) {
        ForwardHop<T> again = clenshaw.hop(k);
        again.sum.matrix = call.forward_matrix;
        s.run_partial(again, run);
        b = {again.out, {R(recurrence.lead(k - 1))}};
      }
      run(EdgeHop<T>{call.forward_matrix, width, filter.earlier(k - 1), b.data, b.scale,
                     k < order || layer + 1 < s.layers, s.grad(call.value_grad, 0)});
    }
  }
}

}  // namespace bifurdgl
