#include "entries.cuh"

namespace bifurdgl::cuda {
template const Backend& typed_backend<Float16>();
template int typed_fused_width<Float16>(const Limits&);
}  // namespace bifurdgl::cuda
