#include "entries.cuh"

namespace bifurdgl::cuda {
template const Backend& typed_backend<float>();
template int typed_fused_width<float>(const Limits&);
}  // namespace bifurdgl::cuda
