// The loop in which a block works through its tiles. Its barriers are all here.
#pragma once

#include "gather.cuh"

namespace bifurdgl::cuda {

// While a tile is gathered, the next one's entries are copied and other warps may still multiply
// the previous one. `Steps` supplies what differs between hops:
//
//   begin        reads parameters
//   start        does whatever else needs nothing from the previous launch
//   prefetch     asks for a later tile's own rows
//   load_early   loads a tile's own rows ahead of the gather, if there are registers,
//   load_late    or behind it
//   finish_rows  goes from the gathered rows to the output, or to the operands
//   multiply     from the operands to the result, in shared memory
//   store        from there to the output
//   end          stores what the block has summed over all of its tiles
//
// `begin` and `start` overlap the previous launch. Unless that one `hurries`, every launch before
// it is complete by then, and in any case so is all that came before the call.
template <class T, int Width, bool packed, class Steps>
BIFURDGL_DEVICE void run_tiles(const Gather<T, Width, packed>& gather, Steps& steps) {
  if (gather.plan.hurries) admit_next_launch();
  gather.request_record(0);
  gather.request_record(1);
  gather.begin();
  steps.begin();
  finish_copies();
  __syncthreads();  // the first records are here
  gather.request_entries(0);
  steps.start();
  finish_copies();
  __syncthreads();  // the first entries are here
  gather.mark_rows(0);
  __syncthreads();  // the first rows are marked

  int turn = 0;
#pragma unroll 1
  for (;; ++turn) {
    const bool has_next = turn + 1 < gather.turns;
    if (has_next) {
      gather.request_record(turn + 2);
      gather.request_entries(turn + 1);
      steps.prefetch(turn + 1);
    }
    const auto share = gather.own_share(turn);
    auto places = gather.places(turn);
    typename Steps::Loaded loaded{};
    if (turn == 0) {
      await_previous_launch();
      admit_next_launch();
    }
    steps.load_early(places, loaded);
    gather.walk(turn, share);
    // The widest kernels have no registers to hold these through the gather.
    if constexpr (Width > 64) places = gather.places(opaque(turn));
    steps.load_late(turn, places, loaded);
    finish_copies();
    __syncthreads();  // every part of every row is summed, and the previous product is complete
    if (has_next) gather.mark_rows(turn + 1);
    if constexpr (Width > 0) {
      if (turn > 0) steps.store(turn - 1);
    }
    steps.finish_rows(turn, places, loaded);
    if (Width <= 0 && !has_next) break;
    __syncthreads();  // the operands are complete, and the next rows are marked
    if (Steps::fetches_ahead && has_next) gather.fetch_ahead(turn + 1);
    if constexpr (Width > 0) steps.multiply(turn);
    if (!has_next) break;
  }
  if constexpr (Width > 0) {
    __syncthreads();  // the last product is complete
    steps.store(turn);
  }
  steps.end();
}

// The steps that a hop may leave out.
struct NoSteps {
  static constexpr bool fetches_ahead = true;
  struct Loaded {};

  BIFURDGL_DEVICE void begin() const {}
  BIFURDGL_DEVICE void start() const {}
  BIFURDGL_DEVICE void prefetch(int) const {}
  BIFURDGL_DEVICE void end() const {}
  template <class At, class Rows>
  BIFURDGL_DEVICE void load_early(const At&, Rows&) const {}
  template <class At, class Rows>
  BIFURDGL_DEVICE void load_late(int, const At&, Rows&) const {}
};

}  // namespace bifurdgl::cuda
