// Runs CUDA kernels on the host, one block at a time, with a fibre for each thread.
//
// A thread runs until it waits for other threads, and a warp until it waits at a barrier.
// A missing barrier therefore gives a wrong result in one of the orders, rather than once in a
// while. What hardware would leave undefined stops the process.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"
#include "tensor_core.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Aligned no better than the kernels ask for.
alignas(16) char shared_memory[228 * 1024];

namespace {

// The shared memory of an H100, of an sm_86 or sm_89 card, and of a T4.
constexpr int shared_limits[] = {227 * 1024, 99 * 1024, 64 * 1024};
constexpr int cache_bytes = 64 * 1024;  // so that small tests reach what is done for large graphs
constexpr int warp_size = 32, max_threads = 1024, stack_bytes = 64 * 1024, fence_bytes = 1024;
constexpr char poison = -1;  // NaN in every float type, and -1 as an index

enum class State { running, at_barrier, at_shuffle, at_product, done };

// An asynchronous copy, which arrives as late as it may.
struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Meeting {
  State state;
  Site site;
  unsigned mask;
};

struct Fibre : Meeting {
  void* context[5];
  char* stack;
  int partner;
  std::uint64_t sent, received;
  Format format;
  Fragments* fragments;
  std::vector<Copy> copies;
  bool has_awaited;
};

std::mutex one_launch_at_a_time;
thread_local int current_device = 0;
std::map<std::pair<int, const void*>, int> shared_allowed;
Fibre fibres[max_threads];
void* scheduler[5];
const std::function<void()>* kernel_body;
int order = 0;  // 0 ascending, 1 descending, and otherwise the seed of random orders
std::mt19937 random_order;
int64_t launches = 0, early_launches = 0, products = 0;
// Whether this launch, and the one before, admits the next before it waits.
bool hurries = false, previous_hurried = false;
// A kernel that never waits is not written for overlap, and the next may read its results at once.
bool is_early = false, may_be_overlapped = true;

[[noreturn]] void fault(const char* what, Site site = {"", 0}) {
  std::fprintf(stderr, "emulator: %s (block %u, %s:%d)\n", what, blockIdx.x, site.file, site.line);
  std::abort();
}

// swapcontext makes a system call each time, so it only starts a fibre.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline, gnu::no_sanitize_address]] void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state, Site site) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.state = state;
  fibre.site = site;
  transfer(fibre.context, scheduler);
}

void fibre_main() {
  for (;;) {
    fibres[threadIdx.x].has_awaited = false;
    (*kernel_body)();
    if (!fibres[threadIdx.x].has_awaited) {
      if (is_early) fault("a thread did not wait for the previous launch");
      may_be_overlapped = false;
    }
    if (!fibres[threadIdx.x].copies.empty()) fault("a thread ended with copies under way");
    wait(State::done, {"", 0});
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fibre& fibre) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack = new char[stack_bytes], 0, stack_bytes};
  context.uc_link = nullptr;
  makecontext(&context, fibre_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
  threadIdx.x = thread;
  Fibre& fibre = fibres[thread];
  fibre.stack ? transfer(scheduler, fibre.context) : start(fibre);
}

std::vector<int> arranged(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == 1) std::reverse(indices.begin(), indices.end());
  if (order > 1) std::shuffle(indices.begin(), indices.end(), random_order);
  return indices;
}

bool together(const Meeting& a, const Meeting& b) {
  return a.state == b.state && a.site.line == b.site.line &&
         (a.site.file == b.site.file || !std::strcmp(a.site.file, b.site.file));
}

// Completes the shuffle that the warp waits at, if any.
bool exchange(Fibre* warp) {
  const Fibre* first = std::find_if(warp, warp + warp_size,
                                    [](const Fibre& f) { return f.state == State::at_shuffle; });
  if (first == warp + warp_size) return false;
  const Meeting leader = *first;
  if (!(leader.mask >> (first - warp) & 1)) fault("a shuffle's mask omits its caller", leader.site);
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!(leader.mask >> lane & 1)) continue;
    Fibre& fibre = warp[lane];
    if (!together(fibre, leader) || fibre.mask != leader.mask) {
      fault("a thread in a shuffle's mask did not reach it", leader.site);
    }
    if (fibre.partner >= warp_size || !(leader.mask >> fibre.partner & 1)) {
      fault("a shuffle reads a thread outside its mask", leader.site);
    }
    fibre.received = warp[fibre.partner].sent;
    fibre.state = State::running;
  }
  return true;
}

// Completes the product that the warp waits at, if any.
bool multiply(Fibre* warp) {
  const Fibre* first = std::find_if(warp, warp + warp_size,
                                    [](const Fibre& f) { return f.state == State::at_product; });
  if (first == warp + warp_size) return false;
  Fragments* lanes[warp_size];
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!together(warp[lane], *first) || warp[lane].format != first->format) {
      fault("a product was not reached by its whole warp", first->site);
    }
    lanes[lane] = warp[lane].fragments;
  }
  multiply_in_warp(first->format, lanes);
  for (int lane = 0; lane < warp_size; ++lane) warp[lane].state = State::running;
  ++products;
  return true;
}

void run_block(int threads) {
  do {
    for (int thread = 0; thread < threads; ++thread) fibres[thread].state = State::running;
    const std::vector<int> lanes = arranged(warp_size);
    for (int warp : arranged(threads / warp_size)) {
      do {
        for (int lane : lanes) {
          const int thread = warp * warp_size + lane;
          if (fibres[thread].state == State::running) resume(thread);
        }
      } while (multiply(fibres + warp * warp_size) || exchange(fibres + warp * warp_size));
    }
    for (int thread = 1; thread < threads; ++thread) {
      if (together(fibres[thread], fibres[0])) continue;
      fault("a barrier was not reached by all threads",
            fibres[fibres[0].state == State::done ? thread : 0].site);
    }
  } while (fibres[0].state != State::done);
}

}  // namespace

void barrier(Site site) { wait(State::at_barrier, site); }

void shuffle_xor(unsigned mask, void* value, size_t bytes, int distance, Site site) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.mask = mask;
  fibre.partner = threadIdx.x % warp_size ^ distance;
  std::memcpy(&fibre.sent, value, bytes);
  wait(State::at_shuffle, site);
  std::memcpy(value, &fibre.received, bytes);
}

void multiply_add(Format format, Fragments& fragments, Site site) {
  fibres[threadIdx.x].format = format;
  fibres[threadIdx.x].fragments = &fragments;
  wait(State::at_product, site);
}

void start_copy(void* to, const void* from, size_t bytes) {
  std::memset(to, poison, bytes);
  fibres[threadIdx.x].copies.push_back({to, from, bytes});
}

void finish_copies() {
  for (const Copy& copy : fibres[threadIdx.x].copies) std::memcpy(copy.to, copy.from, copy.bytes);
  fibres[threadIdx.x].copies.clear();
}

void admit_next_launch() { hurries |= !fibres[threadIdx.x].has_awaited; }

// Before it waits, a thread may count on older launches only if the previous one waited for them.
void read_earlier_results() {
  if (previous_hurried && !fibres[threadIdx.x].has_awaited) fault("a launch may be unfinished");
}

void await_previous_launch() { fibres[threadIdx.x].has_awaited = true; }

bool is_planted(const char* fault) {
  static const char* const planted = std::getenv("PLANTED_FAULT");
  return planted && !std::strcmp(planted, fault);
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  if (bytes > shared_limits[current_device]) return cudaErrorInvalidValue;
  const std::lock_guard lock(one_launch_at_a_time);
  shared_allowed[{current_device, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  const std::lock_guard lock(one_launch_at_a_time);
  const dim3 grid = config.gridDim, block = config.blockDim;
  // Only one-dimensional launches of whole warps are emulated.
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > max_threads ||
      block.x % warp_size || grid.y * grid.z * block.y * block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  // Device d has one stream, numbered d + 1.
  if (reinterpret_cast<std::intptr_t>(config.stream) != current_device + 1) {
    return cudaErrorInvalidResourceHandle;
  }
  const size_t shared = config.dynamicSmemBytes;
  const int allowed = shared_allowed.try_emplace({current_device, kernel}, 48 * 1024).first->second;
  if (shared > size_t(allowed)) return cudaErrorInvalidValue;

  is_early = config.numAttrs;
  if (is_early && !may_be_overlapped) fault("a launch overlaps a kernel that must end first");
  may_be_overlapped = true;
  ++launches;
  early_launches += config.numAttrs;
  previous_hurried = hurries && config.numAttrs;
  hurries = false;
  gridDim = grid;
  blockDim = block;
  kernel_body = &thread;
  char* const fence = shared_memory + shared;
  for (int index : arranged(grid.x)) {
    blockIdx.x = index;
    std::memset(shared_memory, poison, shared + fence_bytes);
    ASAN_POISON_MEMORY_REGION(fence, sizeof shared_memory - shared);
    run_block(block.x);
    ASAN_UNPOISON_MEMORY_REGION(fence, sizeof shared_memory - shared);
    if (std::count(fence, fence + fence_bytes, poison) != fence_bytes) {
      fault("a block wrote past its shared memory");
    }
  }
  return cudaSuccess;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* names[] = {"no error",       "invalid argument",
                                   "invalid device", "invalid configuration",
                                   "invalid stream", "no kernel image"};
  return names[error];
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (size_t(device) >= std::size(emulator::shared_limits)) return cudaErrorInvalidDevice;
  *value =
      attribute == cudaDevAttrL2CacheSize ? emulator::cache_bytes : emulator::shared_limits[device];
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= std::size(emulator::shared_limits)) return cudaErrorInvalidDevice;
  emulator::current_device = device;
  return cudaSuccess;
}

// For tests/emulator/__init__.py.
#pragma GCC visibility push(default)
extern "C" {
void emulator_set_order(int order) { emulator::random_order.seed(emulator::order = order); }
int64_t emulator_launches() { return emulator::launches; }
int64_t emulator_early_launches() { return emulator::early_launches; }
int64_t emulator_products() { return emulator::products; }
int emulator_current_device() { return emulator::current_device; }
}
#pragma GCC visibility pop
