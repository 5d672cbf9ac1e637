// Lets Ctrl-C end a long call.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "subnormals.h"

namespace bifurdgl::cpu {

// It records the step at which it came, so that threads a step apart agree on where to stop.
class Interruption {
 public:
  explicit Interruption(bool (*interrupted)()) : interrupted(interrupted) {}

  // For the calling thread only, once it has finished `step`.
  void poll(std::int64_t step) {
    if (!interrupted || Clock::now() < due) return;
    const Subnormals for_signal_handlers(false);
    if (interrupted()) stopped_at.store(step, std::memory_order_relaxed);
    due = Clock::now() + interval;
  }

  bool came_by(std::int64_t step) const {
    return stopped_at.load(std::memory_order_relaxed) <= step;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Asking takes the interpreter's lock, which another thread may hold for 5 ms.
  static constexpr std::chrono::milliseconds interval{100};

  bool (*const interrupted)();
  Clock::time_point due = Clock::now() + interval;
  std::atomic<std::int64_t> stopped_at{INT64_MAX};
};

}  // namespace bifurdgl::cpu
