// The `cuda-graph` engine's kernel: one launch a stage, one block a job. It needs nothing newer than sm_80.
#include "convolution.cuh"

struct StageLaunch {
  Chunk chunk;
  Stage stage;
  const char* upcoming;  // weights of the next stage
  int upcoming_lines;
  int stage_index, step;
};

// Straight from global memory to registers: a block keeps up to 96 KB in flight with no shared memory.
struct DirectWeights {
  static constexpr bool INPUT_MAY_BE_LATE = false;  // the launch before this one has ended
  const uint4* from;

  DEVICE void next(Take& take, int slabs) {
#pragma unroll
    for (int slab = 0; slab < MAX_SLABS; slab++)
      if (slab < slabs) take[slab] = load_streaming(from + 32 * slab);
    from += WARPS * 32 * slabs;
  }
};

template <int ROWS, int OCTETS>
__global__ void __launch_bounds__(THREADS, 1) stage_kernel(const __grid_constant__ StageLaunch launch) {
  const Stage& stage = launch.stage;
  Job job = {launch.stage_index, int(blockIdx.x), int(blockIdx.y)};
  size_t first_slab = (size_t(job.tile) * stage.takes * WARPS + threadIdx.x / 32) * stage.slabs;
  DirectWeights weights = {stage.weights + 32 * first_slab + threadIdx.x % 32};

  // DRAM would idle through this stage's arithmetic and the next launch, so it fetches the next weights to L2.
  int threads = gridDim.x * gridDim.y * THREADS;
  for (int line = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x; line < launch.upcoming_lines; line += threads)
    prefetch_line(launch.upcoming + 128 * size_t(line));

  Convolution<ROWS, OCTETS, DirectWeights>(launch.chunk, stage, job, launch.step, weights).run(shared_memory());
}

DPA_EXPORT int dpa_stage(const StageLaunch* arguments, void* stream) {
  const Stage& stage = arguments->stage;
#define LAUNCH(ROWS, OCTETS)                                                                   \
  if (stage.window_rows == ROWS && stage.tile_octets == OCTETS)                                \
    return launch(stage_kernel<ROWS, OCTETS>, dim3(stage.tiles, stage.windows), THREADS,       \
                  sizeof(Products<ROWS, OCTETS>), stream, *arguments);
  FOR_EACH_JOB_SIZE(LAUNCH)
  return cudaErrorInvalidValue;
}
