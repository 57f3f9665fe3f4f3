// The `cuda-persistent` engine's kernel: one launch runs every stage of every denoising step.
//
// Each multiprocessor holds one block, which walks its own list of jobs. Blocks meet only through the tags of
// exchange.cuh. Meanwhile the copy engine keeps each warp's ring of weights full, across the stages' boundaries.
#include "convolution.cuh"

// Where a take lies: its first slab, counted from the start of all weights, times 8, plus its slabs a warp.
using TakeAddress = uint32_t;

struct Program {
  int first_job, jobs, first_take, takes;
};

struct PersistentLaunch {
  Chunk chunk;
  const Stage* stages;
  const Program* programs;  // one a block
  const Job* jobs;
  const TakeAddress* takes;
  const char* weights;
  int blocks, slots, prefetch_takes;
  // Offsets into shared memory, which starts with the rings.
  int products_at, barriers_at, stages_at, jobs_at, takes_at, shared_bytes;
};

#ifdef HAS_COPY_ENGINE

// A warp's own ring of takes in shared memory. Whoever empties a slot orders its refill, so a warp waits for
// nothing but the copy itself.
class WeightRing {
  static constexpr int SLOT_BYTES = MAX_SLABS * SLAB_BYTES;

  const PersistentLaunch& launch;
  int takes;  // this block's, in one step
  int slot = 0, phase = 0, to_order = 0;

 public:
  static constexpr bool INPUT_MAY_BE_LATE = true;

  DEVICE WeightRing(const PersistentLaunch& launch, int takes) : launch(launch), takes(takes) {
    for (int i = 0; i < launch.slots; i++) {
      if (lane_index() == 0) init_barrier(barrier());
      order();
    }
    phase = 0;
    __syncwarp();
  }

  DEVICE void next(Take& take, int) {
    await();
    const uint4* from = reinterpret_cast<const uint4*>(memory()) + lane_index();
#pragma unroll
    for (int slab = 0; slab < MAX_SLABS; slab++) take[slab] = from[32 * slab];
    __syncwarp();
    order();
  }

  // L2 is a second ring beyond this one. Each warp tops it up by one of the takes that the last job used.
  DEVICE void prefetch(int used) const {
    int index = WARPS - 1 - warp_index();
    if (lane_index() || index >= min(used, launch.prefetch_takes)) return;
    TakeAddress take = addresses()[(to_order + launch.prefetch_takes - 1 - index) % takes];
    prefetch_bytes(launch.weights + size_t(take / 8) * SLAB_BYTES, take % 8 * WARPS * SLAB_BYTES);
  }

  // The ring is always full, and a block must not end while copies to its memory are in flight.
  DEVICE void drain() {
    for (int i = 0; i < launch.slots; i++) await(), advance();
  }

 private:
  DEVICE char* memory() const { return shared_memory() + (slot * WARPS + warp_index()) * SLOT_BYTES; }
  DEVICE uint64_t* barrier() const { return reinterpret_cast<uint64_t*>(shared_memory() + launch.barriers_at) + slot * WARPS + warp_index(); }
  DEVICE const TakeAddress* addresses() const { return reinterpret_cast<const TakeAddress*>(shared_memory() + launch.takes_at); }

  DEVICE void await() const {
    for (Patience patience; patience.waits_for(!has_landed(barrier(), phase), launch.chunk);) {
    }
  }

  DEVICE void order() {
    TakeAddress take = addresses()[to_order];
    size_t first_slab = take / 8 + warp_index() * (take % 8);
    if (lane_index() == 0) start_copy(memory(), launch.weights + first_slab * SLAB_BYTES, take % 8 * SLAB_BYTES, barrier());
    if (++to_order == takes) to_order = 0;
    advance();
  }

  DEVICE void advance() {
    if (++slot == launch.slots) slot = 0, phase ^= 1;
  }
};

template <class Item>
DEVICE const Item* copy_to_shared(int offset, const Item* from, int count) {
  int* to = reinterpret_cast<int*>(shared_memory() + offset);
  for (int i = threadIdx.x; i < count * int(sizeof(Item) / sizeof(int)); i += THREADS)
    to[i] = reinterpret_cast<const int*>(from)[i];
  return reinterpret_cast<const Item*>(to);
}

__global__ void __launch_bounds__(THREADS, 1) persistent_kernel(const __grid_constant__ PersistentLaunch launch) {
  const Chunk& chunk = launch.chunk;
  const Program program = launch.programs[blockIdx.x];
  if (!program.jobs) return;
  // The tables are read at every job, and a trip to L2 for each would cost as much as the job.
  const Stage* stages = copy_to_shared(launch.stages_at, launch.stages, chunk.stage_count);
  const Job* jobs = copy_to_shared(launch.jobs_at, launch.jobs + program.first_job, program.jobs);
  copy_to_shared(launch.takes_at, launch.takes + program.first_take, program.takes);
  __syncthreads();

  WeightRing weights(launch, program.takes);
  float* products = reinterpret_cast<float*>(shared_memory() + launch.products_at);
  for (int step = 0; step < chunk.sampler.step_count; step++)
    for (int index = 0; index < program.jobs; index++) {
      const Job job = jobs[index];
      const Stage& stage = stages[job.stage];
      Timeline timeline(chunk, job, step);
      Epilogue epilogue(stage, job);
      switch (stage.job_size) {
#define RUN(SIZE, ROWS, ROUNDS, OCTETS) \
  case SIZE: Convolution<ROWS, ROUNDS, OCTETS, WeightRing>{chunk, stage, job, step, weights, timeline}.run(products); break;
        FOR_EACH_JOB_SIZE(RUN)
      }
      __syncthreads();
      timeline.mark(MULTIPLIED);
      epilogue.run(products, chunk, stage, job, step);
      timeline.mark(PUBLISHED);
      weights.prefetch(stage.takes);
      __syncthreads();  // the next job overwrites the products
    }
  weights.drain();
}

#else
__global__ void persistent_kernel(const __grid_constant__ PersistentLaunch launch) { __trap(); }
#endif

DPA_EXPORT int dpa_persistent(const PersistentLaunch* arguments, void* stream) {
  return launch(persistent_kernel, dim3(arguments->blocks), THREADS, arguments->shared_bytes, stream, *arguments, true);
}
