// The instructions that C++ cannot spell. Each has a plainer form for GPUs that lack it, and the
// emulator has its own.
#pragma once

#include <cuda_runtime.h>

#include "../hop.h"

#define BIFURDGL_DEVICE __device__ __forceinline__

namespace bifurdgl::cuda {

// How a load or a store uses the caches.
enum class Use {
  normal,
  once,     // the first to leave them
  current,  // from L2, which unlike L1 is never out of date
};

}  // namespace bifurdgl::cuda

#ifdef __CUDACC__
namespace bifurdgl::cuda {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
inline constexpr bool has_tensor_cores = true;
#else
inline constexpr bool has_tensor_cores = false;
#endif

// sum (16 x 8) += left (16 x k) * right (k x 8), by a whole warp, where 8 words hold k numbers of
// type T. Lane 4g + t holds words t and t + 4 of left's rows g and g + 8 and of right's column g,
// and columns 2t and 2t + 1 of those rows of the sum. A float counts as TF32, by its top 19 bits.
template <class T>
BIFURDGL_DEVICE void multiply_add(float (&sum)[4], const uint32_t* top, const uint32_t* bottom,
                                  const uint32_t* right) {
#define BIFURDGL_MMA(shape, type)                                            \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<T, Float16>) {
    BIFURDGL_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    BIFURDGL_MMA("m16n8k16", "bf16");
  } else {
    BIFURDGL_MMA("m16n8k8", "tf32");
  }
#undef BIFURDGL_MMA
}

// Starts a copy from global to shared memory. It has arrived after this thread's `finish_copies`.
template <class Item>
BIFURDGL_DEVICE void start_copy(Item* to, const Item* from) {
#if __CUDA_ARCH__ >= 800
  const auto address = uint32_t(__cvta_generic_to_shared(to));
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from),
               "n"(sizeof(Item))
               : "memory");
#else
  *to = *from;
#endif
}

BIFURDGL_DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// From sm_90 on, a launch may start while the one before it still runs, once all of that one's
// threads have called admit_next_launch. Every thread must call await_previous_launch before it
// touches what an unfinished launch may use.
BIFURDGL_DEVICE void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

BIFURDGL_DEVICE void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Row `index` of a matrix in global memory, in one instruction.
template <class T>
BIFURDGL_DEVICE const T* row_address(const T* matrix, uint32_t index, uint32_t row_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(matrix) : "r"(index), "r"(row_bytes));
  __builtin_assume(__isGlobal(matrix));
  return matrix;
}

// 16 bytes of global memory.
template <Use use>
BIFURDGL_DEVICE void load_words(uint32_t (&word)[4], const void* from) {
  const auto* const source = static_cast<const uint4*>(from);
  const uint4 words = use == Use::once      ? __ldcs(source)
                      : use == Use::current ? __ldcg(source)
                                            : *source;
  word[0] = words.x, word[1] = words.y, word[2] = words.z, word[3] = words.w;
}

template <Use use>
BIFURDGL_DEVICE void store_words(void* to, const uint32_t (&word)[4]) {
  const uint4 words{word[0], word[1], word[2], word[3]};
  use == Use::once ? __stcs(static_cast<uint4*>(to), words)
                   : void(*static_cast<uint4*>(to) = words);
}

// The same number, held in a register. The compiler would otherwise work it out again in every
// branch, from special registers that are slow to read. The whole warp must call this.
BIFURDGL_DEVICE int held(int number) { return __shfl_xor_sync(0xffffffffu, number, 0); }

BIFURDGL_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  const auto address = uint32_t(__cvta_generic_to_shared(memory));
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(0xffffffffu, address, 0)));
}

BIFURDGL_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace bifurdgl::cuda
#else
#include <emulated_instructions.h>
#endif
