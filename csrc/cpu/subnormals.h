// Subnormal numbers, which a fading signal passes through, cost some processors 100 cycles each.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace bifurdgl::cpu {

// Says whether this thread takes them for zero, for as long as it lives.
class Subnormals {
 public:
  explicit Subnormals(bool as_zero) : before(read()) {
    write(as_zero ? before | flags : before & ~flags);
  }
  ~Subnormals() { write(before); }
  Subnormals(const Subnormals&) = delete;
  Subnormals& operator=(const Subnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t flags = 0x8040;  // one for results, and one for operands
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t flags = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr std::uint64_t flags = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t) {}
#endif

  const std::uint64_t before;
};

}  // namespace bifurdgl::cpu
