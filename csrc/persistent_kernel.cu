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
  int takes, unordered;  // takes a step, and takes of the chunk not yet ordered
  int slot = 0, phase = 0, to_order = 0, to_prefetch;

 public:
  static constexpr bool INPUT_MAY_BE_LATE = true;

  DEVICE WeightRing(const PersistentLaunch& launch, int takes)
      : launch(launch), takes(takes), unordered(takes * launch.chunk.sampler.step_count),
        to_prefetch(launch.prefetch_takes % takes) {
    for (int i = 0; i < launch.slots; i++) {
      if (threadIdx.x % 32 == 0) init_barrier(barrier(i));
      order(i);
    }
    __syncwarp();
  }

  DEVICE void next(Take& take, int slabs) {
    for (Patience patience; !has_landed(barrier(slot), phase) && patience.lasts(launch.chunk);) {
    }
    const uint4* from = reinterpret_cast<const uint4*>(memory(slot)) + threadIdx.x % 32;
#pragma unroll
    for (int slab = 0; slab < MAX_SLABS; slab++)
      if (slab < slabs) take[slab] = from[32 * slab];
    __syncwarp();
    order(slot);
    if (++slot == launch.slots) slot = 0, phase ^= 1;
  }

 private:
  DEVICE char* memory(int index) const { return shared_memory() + (index * WARPS + threadIdx.x / 32) * SLOT_BYTES; }

  DEVICE uint64_t* barrier(int index) const {
    return reinterpret_cast<uint64_t*>(shared_memory() + launch.barriers_at) + index * WARPS + threadIdx.x / 32;
  }

  DEVICE void order(int index) {
    const auto* addresses = reinterpret_cast<const TakeAddress*>(shared_memory() + launch.takes_at);
    if (threadIdx.x % 32 == 0 && unordered > 0) {
      TakeAddress take = addresses[to_order];
      size_t first_slab = take / 8 + threadIdx.x / 32 * (take % 8);
      start_copy(memory(index), launch.weights + first_slab * SLAB_BYTES, take % 8 * SLAB_BYTES, barrier(index));
      // L2 is a second, longer ring. The warps take turns to prefetch for the whole block.
      if (launch.prefetch_takes && unordered % WARPS == threadIdx.x / 32) {
        TakeAddress later = addresses[to_prefetch];
        prefetch_bytes(launch.weights + size_t(later / 8) * SLAB_BYTES, later % 8 * WARPS * SLAB_BYTES);
      }
    }
    unordered--;
    if (++to_order == takes) to_order = 0;
    if (++to_prefetch == takes) to_prefetch = 0;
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
  char* products = shared_memory() + launch.products_at;
  for (int step = 0; step < chunk.sampler.step_count; step++)
    for (int index = 0; index < program.jobs; index++) {
      const Job job = jobs[index];
      const Stage& stage = stages[job.stage];
#define RUN(ROWS, OCTETS)                                       \
  if (stage.window_rows == ROWS && stage.tile_octets == OCTETS) \
    Convolution<ROWS, OCTETS, WeightRing>(chunk, stage, job, step, weights).run(products); \
  else
      FOR_EACH_JOB_SIZE(RUN) return;
      __syncthreads();  // the next job overwrites the products
    }
}

#else
__global__ void persistent_kernel(const __grid_constant__ PersistentLaunch launch) { __trap(); }
#endif

DPA_EXPORT int dpa_persistent(const PersistentLaunch* arguments, void* stream) {
  return launch(persistent_kernel, dim3(arguments->blocks), THREADS, arguments->shared_bytes, stream, *arguments, true);
}
