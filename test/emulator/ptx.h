// Stands in for csrc/cuda/ptx.cuh, so that the CUDA kernels compile as C++ and their logic is tested with no GPU.
//
// Every CUDA thread is a fiber on one OS thread. A fiber runs until it meets a barrier, a shuffle or a vote, and
// blocks advance at different random speeds, so a missing wait shows up as a wrong result. Copies to shared
// memory land only when they are waited for. It says nothing of speed, or of the GPU's memory ordering.
#define DPA_PTX
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <random>
#include <utility>
#include <vector>

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
using std::max, std::min;

struct uint2 {
  uint32_t x, y;
};
struct uint4 {
  uint32_t x, y, z, w;
};
struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
constexpr size_t STACK_BYTES = 64 << 10;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};
struct Operands {
  uint2 top, bottom, b;
};
struct Warp {
  Barrier barrier;
  Operands posted[2][32];
};
struct Copy {
  void* to;
  const void* from;
  uint32_t bytes;
};
struct Fiber {
  void* place[5];  // for GCC's own setjmp, which is several times quicker than libc's
  Barrier* awaited = nullptr;
  unsigned generation = 0, arrived_in = 0;
  bool started = false, done = false;
};
struct Block {
  dim3 index;
  std::vector<char> shared;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::map<uint64_t*, Copy> copies;
  Barrier barrier, named_barrier;
  char* stacks;
};

inline Block* block;
inline Fiber* fiber;
inline void* scheduler[5];
inline std::function<void()> body;

[[noreturn, gnu::noinline]] inline void jump(void** place) { __builtin_longjmp(place, 1); }

[[gnu::noinline]] inline void yield() {
  if (!__builtin_setjmp(fiber->place)) jump(scheduler);
}

inline bool count_in(Barrier& barrier, unsigned count) {
  if (++barrier.arrived == count) barrier = {0, barrier.generation + 1};
  return barrier.arrived == 0;
}

inline void meet(Barrier& barrier, unsigned count) {
  if (count_in(barrier, count)) return;
  fiber->awaited = &barrier, fiber->generation = barrier.generation;
  yield();
}

// Each lane posts its operands and gets all 32. Two boards alternate, since a lane may be one exchange ahead.
// Work that is the same for all is done once, on the board, by the last lane to come.
inline const Operands* exchange(Operands own, void (*combine)(Operands*) = nullptr) {
  Warp& warp = block->warps[threadIdx.x / 32];
  Operands* board = warp.posted[warp.barrier.generation % 2];
  board[threadIdx.x % 32] = own;
  if (combine && warp.barrier.arrived == 31) combine(board);
  meet(warp.barrier, 32);
  return board;
}

template <class Value>
Value shuffle(Value value, unsigned lane) {
  Operands own = {};
  memcpy(&own, &value, sizeof value);
  memcpy(&value, exchange(own) + lane, sizeof value);
  return value;
}

inline void run_fiber() { body(), fiber->done = true, jump(scheduler); }

[[gnu::noinline]] inline void resume(Block& owner, unsigned thread) {
  block = &owner, fiber = &owner.fibers[thread], blockIdx = owner.index, threadIdx = thread;
  if (fiber->done || (fiber->awaited && fiber->awaited->generation == fiber->generation)) return;
  fiber->awaited = nullptr;
  if (__builtin_setjmp(scheduler)) return;
  if (fiber->started) jump(fiber->place);
  fiber->started = true;
  static ucontext_t context;
  if (!context.uc_stack.ss_sp) getcontext(&context);
  context.uc_stack = {owner.stacks + thread * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

inline void run_together(std::vector<dim3> indices, int threads, int shared_bytes) {
  static char* stacks =
      (char*)mmap(0, STACK_BYTES << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  static std::minstd_rand random;
  std::vector<Block> blocks(indices.size());
  for (size_t i = 0; i < blocks.size(); i++)  // shared memory starts as NaN
    blocks[i] = {indices[i],
                 std::vector<char>(shared_bytes, -1),
                 std::vector<Fiber>(threads),
                 std::vector<Warp>(threads / 32),
                 {},
                 {},
                 {},
                 stacks + i * threads * STACK_BYTES};
  auto is_done = [](Block& one) {
    return std::all_of(one.fibers.begin(), one.fibers.end(), [](Fiber& f) { return f.done; });
  };
  while (!std::all_of(blocks.begin(), blocks.end(), is_done)) {
    Block& chosen = blocks[random() % blocks.size()];
    for (int turns = 1 + random() % 64; turns--;) {
      int warp = random() % (threads / 32);
      for (int lane = 0; lane < 32; lane++) resume(chosen, 32 * warp + lane);
    }
  }
  for (Block& finished : blocks)
    if (!finished.copies.empty()) abort();  // a block must not end with a copy in flight
}
}  // namespace emulator

inline void __syncthreads() { emulator::meet(emulator::block->barrier, emulator::block->fibers.size()); }
template <class Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  return emulator::shuffle(value, lane);
}
template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int mask) {
  return emulator::shuffle(value, threadIdx.x % 32 ^ mask);
}
inline bool __any_sync(unsigned, bool vote) {
  auto gather = [](emulator::Operands* lanes) {
    for (int lane = 1; lane < 32; lane++) lanes->top.x |= lanes[lane].top.x;
  };
  return emulator::exchange({{vote}}, gather)->top.x;
}
inline void __syncwarp() { emulator::exchange({}); }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) result |= uint8_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return result;
}
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

inline char* shared_memory() { return emulator::block->shared.data(); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_rsqrt(float x) { return 1 / sqrtf(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

struct Halves {
  _Float16 low, high;
};
inline uint32_t pack_halves(float low, float high) {
  return __builtin_bit_cast(uint32_t, Halves{_Float16(low), _Float16(high)});
}
inline float2 unpack_halves(uint32_t pair) {
  Halves halves = __builtin_bit_cast(Halves, pair);
  return {float(halves.low), float(halves.high)};
}
inline uint32_t larger_halves(uint32_t a, uint32_t b) {
  auto larger = [](float x, float y) { return x > y || x != x ? x : y; };
  return pack_halves(larger(unpack_halves(a).x, unpack_halves(b).x), larger(unpack_halves(a).y, unpack_halves(b).y));
}
inline uint32_t subtract_halves(uint32_t pair, uint32_t other) {
  float2 a = unpack_halves(pair), b = unpack_halves(other);
  return pack_halves(a.x - b.x, a.y - b.y);
}

// Leaves each lane's four products in the place of its operands.
inline void multiply_fragments(emulator::Operands* lanes) {
  using Row = float __attribute__((vector_size(32)));
  float a[16][16];
  Row b[16], products[16] = {};
  for (int lane = 0; lane < 32; lane++) {
    const auto halves = __builtin_bit_cast(std::array<_Float16, 12>, lanes[lane]);
    for (int i = 0, g = lane / 4, k = lane % 4 * 4; i < 4; i++, k++)
      a[g][k] = halves[i], a[g + 8][k] = halves[4 + i], b[k][g] = halves[8 + i];
  }
  for (int k = 0; k < 16; k++)
    for (int row = 0; row < 16; row++) products[row] += a[row][k] * b[k];
  for (int lane = 0; lane < 32; lane++) {
    const int g = lane / 4, column = lane % 4 * 2;
    const float4 own = {products[g][column], products[g][column + 1], products[g + 8][column],
                        products[g + 8][column + 1]};
    memcpy(lanes + lane, &own, sizeof own);
  }
}
inline void mma(float4& sums, uint2 top, uint2 bottom, uint2 b) {
  float4 own;
  memcpy(&own, emulator::exchange({top, bottom, b}, multiply_fragments) + threadIdx.x % 32, sizeof own);
  sums = {sums.x + own.x, sums.y + own.y, sums.z + own.z, sums.w + own.w};
}

inline uint32_t transpose_halves(uint32_t pair) {
  const emulator::Operands* lanes = emulator::exchange({{pair}});
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  auto in_column_g = [&](int row) { return lanes[4 * row + g / 2].top.x >> g % 2 * 16 & 0xffff; };
  return in_column_g(2 * q) | in_column_g(2 * q + 1) << 16;
}

template <int COUNT>
void load_relaxed(uint2 (&words)[COUNT], const uint2* from) {
  std::copy_n(from, COUNT, words);
}
inline void store_relaxed(uint2* to, uint2 word) { *to = word; }
inline float4 load_read_only(const float4* from) { return *from; }
inline uint4 load_streaming(const uint4* from) { return *from; }
inline void prefetch_line(const void*) {}
inline void atomic_max(uint64_t* value, uint64_t least) { *value = max(*value, least); }
inline uint64_t nanoseconds() {
  static uint64_t ticks;
  return ++ticks;
}

struct PhaseBarrier {
  uint16_t count, arrived;
  uint32_t phase;
};
inline void mbarrier_init(uint64_t* barrier, int count) { *(PhaseBarrier*)barrier = {uint16_t(count), 0, 0}; }
inline void mbarrier_arrive(uint64_t* barrier) {
  PhaseBarrier& state = *(PhaseBarrier*)barrier;
  if (++state.arrived == state.count) state.arrived = 0, state.phase ^= 1;
}
constexpr int COPY_ARRIVALS = 1, COPYING_WARPS = 2;
inline void fence_before_copies() {}
inline void start_copy(char* to, const char* from, uint32_t bytes, uint64_t* barrier) {
  if (threadIdx.x % 32) return;
  memset(to, -1, bytes);
  emulator::block->copies[barrier] = {to, from, bytes};
}
inline bool mbarrier_has_passed(uint64_t* barrier, uint32_t phase) {
  if (((PhaseBarrier*)barrier)->phase != phase) return true;
  if (auto copy = emulator::block->copies.extract(barrier))
    memcpy(copy.mapped().to, copy.mapped().from, copy.mapped().bytes), mbarrier_arrive(barrier);
  return false;
}
inline void named_barrier_arrive(unsigned threads) {
  emulator::Barrier& barrier = emulator::block->named_barrier;
  if (std::exchange(emulator::fiber->arrived_in, barrier.generation + 1) == barrier.generation + 1) abort();  // twice
  emulator::count_in(barrier, threads);
}
inline void __trap() { abort(); }
inline void named_barrier_sync(unsigned threads) { emulator::meet(emulator::block->named_barrier, threads); }
constexpr int OPERAND_REGISTERS = 144;
constexpr bool ATTENTION_HAS_ROOM = false;
inline void claim_registers() {}
inline void release_registers() {}

template <class Arguments>
int launch(void (*kernel)(Arguments), dim3 blocks, int threads, int shared_bytes, void*, const Arguments& arguments,
           bool cooperative = false) {
  gridDim = blocks;
  emulator::body = [&] { kernel(arguments); };
  std::vector<dim3> indices;
  for (unsigned i = 0; i < blocks.x * blocks.y * blocks.z; i++)
    indices.emplace_back(i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y);
  if (cooperative)
    emulator::run_together(indices, threads, shared_bytes);
  else
    for (dim3 index : indices) emulator::run_together({index}, threads, shared_bytes);
  return 0;
}
