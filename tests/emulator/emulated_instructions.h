// csrc/cuda/instructions.cuh for a host compiler. That file says what each instruction does.
#pragma once

#include <cuda_runtime.h>

namespace bifurdgl::cuda {

inline constexpr bool has_tensor_cores = true;

template <class T>
void multiply_add(float (&sum)[4], const uint32_t* top, const uint32_t* bottom,
                  const uint32_t* right, const char* file = __builtin_FILE(),
                  int line = __builtin_LINE()) {
  using emulator::Format;
  constexpr Format half = std::is_same_v<T, Float16> ? Format::float16 : Format::bfloat16;
  emulator::Fragments own{{top[0], top[1]}, {bottom[0], bottom[1]}, {right[0], right[1]}, {}};
  std::memcpy(own.sum, sum, sizeof sum);
  emulator::multiply_add(sizeof(T) == 2 ? half : Format::tf32, own, {file, line});
  std::memcpy(sum, own.sum, sizeof sum);
}

template <class Item>
void start_copy(Item* to, const Item* from) {
  *to = *from;  // which the sanitizers check
  emulator::start_copy(to, from, sizeof(Item));
}
using emulator::admit_next_launch;
using emulator::await_previous_launch;
using emulator::finish_copies;

template <class T>
const T* row_address(const T* matrix, uint32_t index, uint32_t row_bytes) {
  return matrix + std::uint64_t(index) * row_bytes / sizeof(T);
}

// The alignment sanitizer checks each access through this type.
struct alignas(16) Words {
  uint32_t word[4];
};

template <Use use>
void load_words(uint32_t (&word)[4], const void* from) {
  if (use == Use::current) emulator::read_earlier_results();
  const Words words = *static_cast<const Words*>(from);
  std::memcpy(word, words.word, sizeof word);
}
template <Use>
void store_words(void* to, const uint32_t (&word)[4]) {
  *static_cast<Words*>(to) = {{word[0], word[1], word[2], word[3]}};
}
inline int held(int number) { return number; }
inline char* shared_memory() { return emulator::shared_memory; }
inline void prefetch(const void*) {}

}  // namespace bifurdgl::cuda
