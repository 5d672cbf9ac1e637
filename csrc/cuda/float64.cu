#include "entries.cuh"

namespace bifurdgl::cuda {
template const Backend& typed_backend<double>();
template int typed_fused_width<double>(const Limits&);
}  // namespace bifurdgl::cuda
