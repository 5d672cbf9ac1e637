#include "entries.cuh"

namespace bifurdgl::cuda {
template const Backend& typed_backend<BFloat16>();
template int typed_fused_width<BFloat16>(const Limits&);
}  // namespace bifurdgl::cuda
