// Which hop reads and writes which buffer: once, for both devices.
//
// `run` takes each kind of hop in hop.h and general_hop.h, and a hop may read all that earlier ones
// wrote.
#pragma once

#include "bank.h"
#include "general_stack.h"
#include "stack.h"

namespace bifurdgl {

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

// A ForwardCall or a BackwardCall.
template <class T, class Call, class Run>
void schedule(const Call& call, Run&& run) {
  if (call.stack.bank.terms) return schedule_bank<T>(call, run);
  if (call.stack.is_general) return schedule_general<T>(call, run);
  schedule_stack<T>(call, run);
}

}  // namespace bifurdgl
