// The `cuda-persistent` engine's kernel: one launch runs every stage of every denoising step.
//
// Each multiprocessor holds one block, which walks its own list of jobs. Blocks meet only through the tags of
// exchange.cuh. Meanwhile the copy engine keeps a ring of weights full, across the stages' boundaries.
#include "convolution.cuh"

// Where one take of all the warps lies among the weights.
struct TakeSpan {
  uint32_t slabs : 3, first : 29;  // slabs a warp, and the first slab

  DPA_INLINE size_t offset() const { return size_t(first) * SLAB_BYTES; }
  DPA_INLINE uint32_t bytes() const { return slabs * WARPS * SLAB_BYTES; }
};

struct Program {
  int first_job, jobs, first_take, takes;
};

struct PersistentLaunch {
  Chunk chunk;
  const Stage* stages;
  const Program* programs;  // one a block
  const Job* jobs;
  const TakeSpan* takes;
  const char* weights;
  int blocks, slots, prefetch_takes, lookahead;
  // Offsets into shared memory, which starts with the ring.
  int products_at, barriers_at, stages_at, jobs_at, takes_at, shared_bytes;
};

#ifdef HAS_COPY_ENGINE

// A ring of takes in shared memory, always full or filling: a slot's refill is ordered as soon as it has been read.
class WeightRing {
  static constexpr int SLOT_BYTES = WARPS * MAX_SLABS * SLAB_BYTES;

  const PersistentLaunch& launch;
  int takes;  // this block's, in one step
  int slot = 0, phase = 0, to_order;

 public:
  static constexpr bool INPUT_MAY_BE_LATE = true;

  DEVICE WeightRing(const PersistentLaunch& launch, int takes) : launch(launch), takes(takes), to_order(launch.slots % takes) {
    if (threadIdx.x == 0)
      for (int i = 0; i < launch.slots; i++) init_barrier(barrier(i)), order(i, i);
    __syncthreads();
  }

  template <int COUNT, int SLABS>
  DEVICE void next(uint4 (&batch)[COUNT][SLABS], int slabs) {
    await<COUNT>();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const uint4* from = reinterpret_cast<const uint4*>(memory(slot_after(i))) + 32 * slabs * warp_index() + lane_index();
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) batch[i][slab] = from[32 * slab];
    }
    __syncthreads();
    // Ordering a copy is a long chain of instructions, so each goes to a different warp.
    int own = WARPS - 1 - warp_index();
    if (lane_index() == 0 && own < COUNT) order(slot_after(own), to_order + own);
    if (lane_index() == 0 && warp_index() < COUNT && launch.prefetch_takes) prefetch(to_order + warp_index() + launch.prefetch_takes);
    advance(COUNT);
  }

  // A block must not end while copies to its memory are in flight.
  DEVICE void drain() {
    for (int i = 0; i < launch.slots; i++) await<1>(), advance(1);
  }

 private:
  DEVICE char* memory(int index) const { return shared_memory() + index * SLOT_BYTES; }
  DEVICE uint64_t* barrier(int index) const { return reinterpret_cast<uint64_t*>(shared_memory() + launch.barriers_at) + index; }
  DEVICE int slot_after(int count) const { return slot + count < launch.slots ? slot + count : slot + count - launch.slots; }

  // The table runs on into the next step as far as the ring and the prefetch look.
  DEVICE TakeSpan span(int take) const { return reinterpret_cast<const TakeSpan*>(shared_memory() + launch.takes_at)[take]; }

  DEVICE void order(int index, int take) const { start_copy(memory(index), launch.weights + span(take).offset(), span(take).bytes(), barrier(index)); }

  // L2 is a second ring beyond this one, which fills while the small stages leave DRAM idle.
  DEVICE void prefetch(int take) const { prefetch_bytes(launch.weights + span(take).offset(), span(take).bytes()); }

  template <int COUNT>
  DEVICE void await() const {
    auto landed = [&] {
      bool all = true;
#pragma unroll
      for (int i = 0; i < COUNT; i++) all &= has_landed(barrier(slot_after(i)), phase ^ (slot + i >= launch.slots));
      return all;
    };
    for (Patience patience; patience.waits_for(!landed(), launch.chunk);) {
    }
  }

  DEVICE void advance(int count) {
    phase ^= slot + count >= launch.slots;
    slot = slot_after(count);
    to_order += count;
    if (to_order >= takes) to_order -= takes;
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
  copy_to_shared(launch.takes_at, launch.takes + program.first_take, program.takes + launch.lookahead);
  __syncthreads();

  WeightRing weights(launch, program.takes);
  float* products = reinterpret_cast<float*>(shared_memory() + launch.products_at);
  for (int step = 0; step < chunk.sampler.step_count; step++)
    for (int index = 0; index < program.jobs; index++) {
      const Job job = jobs[index];
      const Stage& stage = stages[job.stage];
      // The ring's barrier keeps this job from overwriting products that the last one's epilogue still reads.
      Timeline timeline(chunk, job, step);
      Epilogue epilogue(stage, job);
      switch (stage.job_size) {
#define RUN(SIZE, ROWS, ROUNDS, OCTETS, SLABS) \
  case SIZE: Convolution<ROWS, ROUNDS, OCTETS, SLABS, WeightRing>{chunk, stage, job, step, weights, timeline}.run(products); break;
        FOR_EACH_JOB_SIZE(RUN)
      }
      __syncthreads();
      timeline.mark(MULTIPLIED);
      epilogue.run(products, chunk, stage, job, step);
      timeline.mark(PUBLISHED);
    }
  weights.drain();
}

#else
__global__ void persistent_kernel(const __grid_constant__ PersistentLaunch launch) { __trap(); }
#endif

DPA_EXPORT int dpa_persistent(const PersistentLaunch* arguments, void* stream) {
  return launch(persistent_kernel, dim3(arguments->blocks), THREADS, arguments->shared_bytes, stream, *arguments, true);
}
