// Everything that is particular to the GPU, one small wrapper each. The tests swap this file for
// test/emulator/ptx.h, which runs the same kernels on a CPU.
#ifndef DPA_PTX
#define DPA_PTX
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define DEVICE __device__ __forceinline__

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

DEVICE uint32_t pack_halves(float low, float high) {
  __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<uint32_t*>(&pair);
}

DEVICE float2 unpack_halves(uint32_t pair) { return __half22float2(*reinterpret_cast<__half2*>(&pair)); }

// The larger of each two. Unlike fmaxf, it passes a NaN on.
DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE uint32_t subtract_halves(uint32_t pair, uint32_t other) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

// One special-function instruction each; exp2f, 1 / x and rsqrtf add range checks that we do not need.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The tensor core: sums (16 x 8, fp32) += a (16 x 16, fp16) * b (16 x 8, fp16), spread over a warp.
// Lane 4g + q holds four values of a's row g in `top` and of row g + 8 in `bottom`, the matching four of b's
// column g, and columns 2q and 2q + 1 of the sums' rows g and g + 8.
DEVICE void mma(float4& sums, uint2 top, uint2 bottom, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(b.x), "r"(b.y));
}

// Transposes 8 x 8 values of fp16, of which lane 4g + q holds columns 2q and 2q + 1 of row g.
DEVICE uint32_t transpose_halves(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Loads and stores that meet in L2, past the L1 caches, which other multiprocessors do not keep up to date.
// Each 64-bit word arrives whole or not at all.
DEVICE void load_relaxed(uint2 (&words)[1], const uint2* from) {
  asm volatile("{.reg .b64 w; ld.relaxed.gpu.global.b64 w, [%2]; mov.b64 {%0,%1}, w;}"
               : "=r"(words[0].x), "=r"(words[0].y)
               : "l"(from));
}

DEVICE void load_relaxed(uint2 (&words)[2], const uint2* from) {
  asm volatile("{.reg .b64 v, w; ld.relaxed.gpu.global.v2.b64 {v,w}, [%4]; mov.b64 {%0,%1}, v; mov.b64 {%2,%3}, w;}"
               : "=r"(words[0].x), "=r"(words[0].y), "=r"(words[1].x), "=r"(words[1].y)
               : "l"(from));
}

DEVICE void store_relaxed(uint2* to, uint2 word) {
  asm volatile("{.reg .b64 w; mov.b64 w, {%1,%2}; st.relaxed.gpu.global.b64 [%0], w;}" ::"l"(to), "r"(word.x),
               "r"(word.y));
}

// Volatile, so that the compiler issues it where it is written, ahead of a wait, and not where it is first used.
DEVICE float4 load_read_only(const float4* from) {
  float4 v;
  asm volatile("ld.global.nc.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(from));
  return v;
}

// Weights are read once a step, so they need no place in L1.
DEVICE uint4 load_streaming(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Asks for one 128-byte line to be brought from DRAM to L2, and does not wait for it.
DEVICE void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// One clock for all multiprocessors.
DEVICE uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

DEVICE void atomic_max(uint64_t* value, uint64_t least) {
  asm volatile("red.global.max.u64 [%0], %1;" ::"l"(value), "l"(least));
}

// The two halves of a barrier among `threads` threads: some announce themselves and go on, the others wait.
DEVICE void named_barrier_arrive(int threads) { asm volatile("bar.arrive 1, %0;" ::"r"(threads) : "memory"); }
DEVICE void named_barrier_sync(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// A barrier in shared memory, which completes a phase each time `count` threads have arrived.
DEVICE void mbarrier_init(uint64_t* barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}

DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier)) : "memory");
}

// Marks a copy's bytes as the first to leave L2, so that the stream of weights does not push out what is read again.
DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

#if __CUDA_ARCH__ < 900
// ---- before sm_90 ----

// A lone warp cannot start copies as fast as they land, so two are needed to keep the memory busy.
constexpr int COPY_ARRIVALS = 32, COPYING_WARPS = 2;

// A warp starts a copy to shared memory, of a multiple of 4 KB. It takes no register while it is on its way, and
// counts as COPY_ARRIVALS at the barrier once it has landed.
DEVICE void start_copy(char* to, const char* from, int bytes, uint64_t* barrier) {
  uint32_t address = shared_address(to) + threadIdx.x % 32 * 16;
  from += threadIdx.x % 32 * 16;
#pragma unroll 1
  for (const uint32_t end = address + bytes; address != end; address += 4096, from += 4096)
#pragma unroll
    for (int at = 0; at < 4096; at += 512)
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address + at), "l"(from + at),
                   "l"(evict_first())
                   : "memory");
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void fence_before_copies() {}
#define MBARRIER_WAIT "mbarrier.test_wait"

// A block of 12 warps has 168 registers a thread, of which addresses and counters leave this many.
constexpr int OPERAND_REGISTERS = 112;
constexpr bool ATTENTION_HAS_ROOM = false;  // in its registers, for the transformer's next weights
DEVICE void claim_registers() {}
DEVICE void release_registers() {}

#else
// ---- from sm_90 on, the Tensor Memory Accelerator (TMA) does a whole copy from one instruction ----

constexpr int COPY_ARRIVALS = 1, COPYING_WARPS = 1;

// On sm_120 a copy to a cluster's memory is a call into the driver, and with a call in the kernel the compiler
// moves no registers between warps. Before CUDA 12.8, which sm_120 needs anyway, there is only that form.
#if CUDART_VERSION >= 12080
#define BULK_COPY "cp.async.bulk.shared::cta.global"
#else
#define BULK_COPY "cp.async.bulk.shared::cluster.global"
#endif

DEVICE void start_copy(char* to, const char* from, int bytes, uint64_t* barrier) {
  asm volatile(
      "{.reg .pred one; elect.sync _|one, 0xffffffff;"
      "@one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
      "setp.ne.and.u32 one, %2, 0, one;"
      "@one " BULK_COPY ".mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;}"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(evict_first())
      : "memory");
}

// The TMA is not ordered behind ordinary writes to shared memory without this.
DEVICE void fence_before_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#define MBARRIER_WAIT "mbarrier.try_wait"  // which may sleep until the phase is over

// Four warps of 12 hand some of their registers to the other eight.
constexpr int OPERAND_REGISTERS = 176;
constexpr bool ATTENTION_HAS_ROOM = true;
DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }
DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 56;"); }
#endif

DEVICE bool mbarrier_has_passed(uint64_t* barrier, uint32_t phase) {
  uint32_t passed;
  asm volatile("{.reg .pred p;" MBARRIER_WAIT ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(passed)
               : "r"(shared_address(barrier)), "r"(phase)
               : "memory");
  return passed;
}

// ---- the host's side ----

// A cooperative launch fails unless all blocks can be resident at once; blocks that wait for each other need that.
template <class Arguments>
int launch(void (*kernel)(Arguments), dim3 blocks, int threads, int shared_bytes, void* stream,
           const Arguments& arguments, bool cooperative = false) {
  if (shared_bytes > 48 << 10)
    if (int error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
      return error;
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  auto start = cooperative ? cudaLaunchCooperativeKernel<void> : cudaLaunchKernel<void>;
  return start(reinterpret_cast<void*>(kernel), blocks, threads, pointers, shared_bytes, cudaStream_t(stream));
}
#endif
