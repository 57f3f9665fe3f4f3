// The `cuda-persistent` engine's kernel: one launch runs every stage of every denoising step.
//
// Each multiprocessor holds one block, and a stage's jobs are dealt round to the blocks. Blocks meet only through the
// tags of exchange.cuh. A job is too short to hide its own latencies, so a block's warps specialise and overlap:
//
//   1 or 2 producers  keep the ring full of weights, across the stages' boundaries
//   8 consumers       move a job's weights to registers, wait for its input, and multiply; or run a shared prologue
//   2 epilogue warps  add up the products and publish them, while the consumers get ready for the next job
#include "convolution.cuh"
#include "ring.cuh"

constexpr int EPILOGUE_WARPS = 2, EPILOGUE_THREADS = 32 * EPILOGUE_WARPS;
constexpr int BLOCK_THREADS = THREADS + 4 * 32;  // registers are handed over between fours of warps

struct PersistentLaunch {
  Chunk chunk;
  const Stage* stages;
  int stage_count, blocks, ring_begin, shared_bytes;
};

// What comes before the ring in shared memory. The stages follow it.
struct alignas(16) Barriers {
  RingBarriers ring;
  uint64_t job_done;  // its products have been written and read
};

DEVICE uint64_t* job_done() { return &reinterpret_cast<Barriers*>(shared_memory())->job_done; }
DEVICE Stage* shared_stages() { return reinterpret_cast<Stage*>(shared_memory() + sizeof(Barriers)); }

// A block's jobs, in order. Each role walks through them by itself.
struct Jobs {
  const PersistentLaunch& launch;
  int step = 0, number = -1, index = 0, count = 0;

  DEVICE bool next() {
    for (index += launch.blocks; index >= count;) {
      if (++number == launch.stage_count) {
        if (++step == launch.chunk.sampler.step_count) return false;
        number = 0;
      }
      count = stage().n_tiles * stage().m_tiles, index = blockIdx.x - stage().first_block;
      if (index < 0) index += launch.blocks;
    }
    return true;
  }

  DEVICE const Stage& stage() const { return shared_stages()[number]; }

  DEVICE Job job() const {
    const int m_tiles = stage().m_tiles, n_tile = m_tiles == 1 ? index : unsigned(index) / m_tiles;
    return {step, n_tile, index - n_tile * m_tiles, index < launch.blocks};
  }
};

DEVICE void run_producer(const PersistentLaunch& launch, Producer producer) {
  for (Jobs jobs = {launch}; jobs.next();) {
    const Stage& stage = jobs.stage();
    if (stage.tile_shape == SHARED_PROLOGUE) continue;
    const int bytes = stage.packet_bytes, stride = stage.n_tiles * bytes, in_flight = stage.packets_in_flight;
    const char* from = stage.weights + jobs.job().n_tile * bytes;
#pragma unroll 1
    for (int left = stage.packets; left; left--, from += stride) producer.fill(bytes, from, bytes, in_flight);
    producer.fill(stage.product_bytes, from, 0, MAX_SLOTS);
  }
}

// A consumer's end of the ring.
template <int FRAGMENTS, int TILES>
struct RingWeights {
  static constexpr bool INPUT_MAY_BE_LATE = true;
  Ring& ring;
  WeightLayout<FRAGMENTS> layout;
  int bytes;
  bool is_int8;

  DEVICE RingWeights(Ring& ring, const Stage& stage)
      : ring(ring), layout(stage), bytes(stage.packet_bytes), is_int8(stage.is_int8) {}

  // Weights do not depend on the input, so as many tiles as there is room for move to registers while it is on its way.
  static constexpr int early_tiles(int registers_in_use) {
    const int room = (OPERAND_REGISTERS - registers_in_use) / (4 * FRAGMENTS);
    return room >= TILES ? TILES : room > 0 ? room / 2 * 2 : 0;
  }

  template <class Use>
  DEVICE void take(int index, Use use) {
    if (is_int8) return read<true>().template unpack<TILES>(index, use);
    use(index, read<false>());
    if (TILES > 1) use(index + 1, read<false>());
  }

  template <bool INT8>
  DEVICE WeightTile<FRAGMENTS> read() {
    const Slot slot = ring.take(bytes);
    Ring::await_full(slot.number);
    const auto tile = layout.template read<INT8>(slot.memory, [](const uint4* from) { return *from; });
    uint32_t loaded = 0;
#pragma unroll
    for (const uint4& fragment : tile.fragments) loaded |= fragment.x;
    ring.release(slot, loaded);
    return tile;
  }
};

template <class Shape>
DEVICE void run_convolution(const Chunk& chunk, const Stage& stage, Job job, Ring& ring, uint32_t phase) {
  const int product_bytes = stage.product_bytes;
  Shape convolution = {chunk, stage, job, {ring, stage}};
  // A stage's input cannot come before this block has published its own part, and polling too soon slows that down.
  convolution.mainloop([&] {
    if (job.is_first) await_phase(job_done(), phase);
  });
  const Slot slot = ring.take(product_bytes);
  Ring::await_full(slot.number);
  if (!job.is_first) await_phase(job_done(), phase);  // the named barrier serves one job at a time
  convolution.store_products(reinterpret_cast<float*>(slot.memory));
}

DEVICE void run_consumer(const PersistentLaunch& launch, Ring ring) {
  uint32_t phase = 1;
  for (Jobs jobs = {launch}; jobs.next();) {
    const Stage& stage = jobs.stage();
    const Job job = jobs.job();
    switch (stage.tile_shape) {
#define RUN(SHAPE, ...)                                                                            \
  case SHAPE:                                                                                      \
    run_convolution<Convolution<RingWeights, __VA_ARGS__>>(launch.chunk, stage, job, ring, phase); \
    break;
      FOR_EACH_TILE_SHAPE(RUN)
      default:
        run_shared_prologue(launch.chunk, stage, job);
        continue;
    }
    named_barrier_arrive(THREADS + EPILOGUE_THREADS);
    mbarrier_arrive(job_done());
    mark(launch.chunk, stage, job, MULTIPLIED);
    phase ^= 1;
  }
}

template <bool IS_LAST>
DEVICE void run_epilogue(const Sampler& sampler, const Stage& stage, Job job, Slot slot, int warp) {
  Epilogue<EPILOGUE_WARPS, IS_LAST> epilogue(sampler, stage, reinterpret_cast<const float*>(slot.memory), job, warp);
  named_barrier_sync(THREADS + EPILOGUE_THREADS);
  epilogue.run();
}

DEVICE void run_epilogue_warp(const PersistentLaunch& launch, Ring ring, int warp) {
  uint32_t phase = 0;
  for (Jobs jobs = {launch}; jobs.next();) {
    const Stage& stage = jobs.stage();
    const Job job = jobs.job();
    if (stage.tile_shape == SHARED_PROLOGUE) continue;
#pragma unroll 1
    for (int left = stage.packets, bytes = stage.packet_bytes; left; left--) ring.take(bytes);
    const Slot slot = ring.take(stage.product_bytes);
    if (stage.is_last)
      run_epilogue<true>(launch.chunk.sampler, stage, job, slot, warp);
    else
      run_epilogue<false>(launch.chunk.sampler, stage, job, slot, warp);
    mbarrier_arrive(job_done());
    mark(launch.chunk, stage, job, PUBLISHED);
    // The named barrier has ordered the consumers' writes already, but racecheck follows only mbarriers.
    await_phase(job_done(), phase), phase ^= 1;
    fence_before_copies();
    // The barrier counts as many arrivals as there are consumers.
#pragma unroll
    for (int i = 0; i < WARPS / EPILOGUE_WARPS; i++) ring.release(slot);
  }
}

__global__ void __launch_bounds__(BLOCK_THREADS, 1) persistent_kernel(const __grid_constant__ PersistentLaunch launch) {
  // The stages are read at every job, and a trip to L2 for each would cost as much as the job.
  for (int i = threadIdx.x; i < launch.stage_count * int(sizeof(Stage) / sizeof(int)); i += BLOCK_THREADS)
    reinterpret_cast<int*>(shared_stages())[i] = reinterpret_cast<const int*>(launch.stages)[i];
  if (threadIdx.x == 0) mbarrier_init(job_done(), THREADS + EPILOGUE_THREADS), Ring::barriers().init();
  __syncthreads();

  const Ring ring = {launch.ring_begin, launch.shared_bytes};
  const int warp = uniform_warp_index();
  if (warp < WARPS) {
    claim_registers();
    run_consumer(launch, ring);
  } else {
    release_registers();
    if (warp < WARPS + EPILOGUE_WARPS)
      run_epilogue_warp(launch, ring, warp - WARPS);
    else if (warp - WARPS - EPILOGUE_WARPS < COPYING_WARPS)
      run_producer(launch, {ring, warp - WARPS - EPILOGUE_WARPS});
  }
}

DPA_EXPORT int dpa_persistent(const PersistentLaunch* arguments, void* stream) {
  return launch(persistent_kernel, dim3(arguments->blocks), BLOCK_THREADS, arguments->shared_bytes, stream, *arguments,
                true);
}
