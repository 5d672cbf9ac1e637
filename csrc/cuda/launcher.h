// The CUDA backend for one type of features. Each has a source file, so that they build in
// parallel.
#pragma once

#include "../hop.h"
#include "backend.h"

namespace bifurdgl::cuda {

template <class T>
const Backend& typed_backend();

template <class T>
int typed_fused_width(const Limits& limits);

}  // namespace bifurdgl::cuda
