// The CPU backends, as the bindings see them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "../calls.h"

namespace bifurdgl::cpu {

extern const Backend baseline, avx2, avx512, avx512bf16;

// The backends that this processor can run, by name, the fastest last.
inline std::vector<std::pair<std::string, const Backend*>> supported_backends() {
  std::vector<std::pair<std::string, const Backend*>> backends{{"baseline", &baseline}};
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    backends.emplace_back("avx2", &avx2);
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    backends.emplace_back("avx512", &avx512);
    // On Intel's processors the instruction for pairs is slower than the two that it replaces.
    if (__builtin_cpu_supports("avx512bf16")) {
      backends.emplace(backends.end() - !__builtin_cpu_is("amd"), "avx512bf16", &avx512bf16);
    }
  }
#endif
  return backends;
}

}  // namespace bifurdgl::cpu
