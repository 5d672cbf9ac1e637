// The CPU backend, compiled once per instruction set by a file that defines BIFURDGL_VECTOR_BYTES
// and BIFURDGL_BACKEND, and BIFURDGL_TARGET unless it is the baseline. One that multiplies pairs of
// bfloat16 also defines BIFURDGL_PAIRS_FOR, as the backend that takes all other calls.
//
// Whatever the linker may merge between those files is included before the target changes, and
// all that follows has internal linkage, so no wide instruction can leak into the baseline.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "../schedule.h"
#include "backend.h"
#include "interruption.h"
#include "subnormals.h"
#include "team.h"

#ifdef BIFURDGL_TARGET
#include <immintrin.h>
#define BIFURDGL_PRAGMA_TEXT(text) _Pragma(#text)
#define BIFURDGL_PRAGMA(text) BIFURDGL_PRAGMA_TEXT(text)
#ifdef __clang__
BIFURDGL_PRAGMA(clang attribute push(__attribute__((target(BIFURDGL_TARGET))), apply_to = function))
#else
BIFURDGL_PRAGMA(GCC target(BIFURDGL_TARGET))
#endif
#endif

#include "general_worker.h"

namespace bifurdgl::cpu {
namespace {

struct Shape {
  const Csr& matrix;
  Dtype dtype;
  int64_t in_width, width;
  bool has_weight;
  const Stack* general = nullptr;

  // Waking a thread and meeting it at a barrier costs about as much as this many vector loads.
  int threads(int workers) const {
    constexpr int64_t worthwhile = 16384;
    const int64_t row_cost = 6 + (has_weight ? in_width / 3 : 0);
    const double work = double(matrix.entries + matrix.rows * row_cost) * divide_up(width, 16);
    return int(std::clamp<double>(work / worthwhile, 1, workers));
  }
  template <class T>
  ScratchLayout<Real<T>> layout() const {
    return {std::max(matrix.rows, matrix.cols), in_width, width, has_weight};
  }
  template <class T>
  GeneralLayout<Real<T>> general_layout() const {
    return general ? GeneralLayout<Real<T>>{layout<T>(), width, general->order}
                   : GeneralLayout<Real<T>>{};
  }
};

template <class Call>
Shape shape_of(const Call& call) {
  if constexpr (std::is_same_v<Call, ForwardCall> || std::is_same_v<Call, BackwardCall>) {
    const Stack& stack = call.stack;
    return {stack.matrix,
            stack.dtype,
            stack.in_width,
            stack.width,
            stack.weight.data != nullptr,
            stack.is_general ? &stack : nullptr};
  } else {
    return {call.matrix, call.dtype, call.width, call.width, false};
  }
}

template <class Body>
auto with_storage(Dtype dtype, Body body) {
  if constexpr (multiplies_pairs) {
    return body(BFloat16{});
  } else {
    return with_dtype(dtype, body);
  }
}

template <class Call>
int64_t scratch_bytes(const Call& call, int workers) {
  const Shape shape = shape_of(call);
  return shape.threads(workers) * with_storage(shape.dtype, [&](auto storage) -> int64_t {
           using T = decltype(storage);
           return (shape.layout<T>().size() + shape.general_layout<T>().size()) * sizeof(Real<T>);
         });
}

// One parallel region for the whole call: every thread walks the schedule.
template <class Call>
void run(const Call& call, const Launch& launch) {
  const Shape shape = shape_of(call);
  Interruption interruption(launch.interrupted);
  with_storage(shape.dtype, [&](auto storage) {
    using T = decltype(storage);
    in_parallel(shape.threads(launch.workers), [&](Team team) {
      // Only products let a signal fade, so a call without any keeps even the smallest numbers.
      const Subnormals subnormals(shape.has_weight || shape.matrix.entries > 0);
      schedule<T>(call, GeneralWorker<T>(team, interruption, shape.layout<T>(),
                                         shape.general_layout<T>(), launch.scratch));
    });
  });
}

template <class Call>
constexpr Entry<Call> own_entry{scratch_bytes<Call>, run<Call>};

#ifdef BIFURDGL_PAIRS_FOR
template <class Call, Entry<Call> Backend::* member>
const Entry<Call>& chosen(const Call& call) {
  const Shape shape = shape_of(call);
  const bool has_pairs = shape.dtype == Dtype::bfloat16 && shape.has_weight;
  return has_pairs ? own_entry<Call> : BIFURDGL_PAIRS_FOR.*member;
}
template <class Call, Entry<Call> Backend::* member>
constexpr Entry<Call> entry{
    [](const Call& call, int workers) {
      return chosen<Call, member>(call).scratch_bytes(call, workers);
    },
    [](const Call& call, const Launch& launch) { chosen<Call, member>(call).run(call, launch); }};
#else
template <class Call, Entry<Call> Backend::*>
constexpr Entry<Call> entry = own_entry<Call>;
#endif

}  // namespace

const Backend BIFURDGL_BACKEND{
    entry<HopCall, &Backend::hop>, entry<EdgeDotCall, &Backend::edge_dot>,
    entry<ForwardCall, &Backend::forward>, entry<BackwardCall, &Backend::backward>};

}  // namespace bifurdgl::cpu

#if defined(BIFURDGL_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
