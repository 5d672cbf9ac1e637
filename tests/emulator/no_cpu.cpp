// The bindings name the CPU backends, which the emulator has no use for.
#include "cpu/backend.h"

namespace bifurdgl::cpu {
const Backend baseline{}, avx2{}, avx512{}, avx512bf16{};
}
