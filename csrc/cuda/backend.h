// The CUDA backend, as the bindings see it.
#pragma once

#include <utility>

#include "../calls.h"

namespace bifurdgl::cuda {

struct Limits {
  int shared_bytes;  // of one block
  int cache_bytes;   // of L2
  int tile_entries;
};
Limits limits(int device);

// The CUDA versions that the build needs and that the driver supports, as 1000 major + 10 minor.
// The second is 0 without a driver.
std::pair<int, int> versions();

// A stack with weights runs only when both of its widths are at most this.
int fused_width(Dtype dtype, int device);

const Backend& backend();

}  // namespace bifurdgl::cuda
