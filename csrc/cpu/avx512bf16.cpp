#ifdef __x86_64__
#define BIFURDGL_BACKEND avx512bf16
#define BIFURDGL_PAIRS_FOR avx512
#define BIFURDGL_VECTOR_BYTES 64
#define BIFURDGL_TARGET "avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"
#include "kernels.h"
#endif
