// The `cuda-graph` engine's kernels: one launch a stage, one block a job.
#include "convolution.cuh"

struct StageLaunch {
  Chunk chunk;
  Stage stage;
  const char* upcoming;  // a later launch's weights
  int upcoming_bytes, step;

  DEVICE Job job() const { return {step, int(blockIdx.x), int(blockIdx.y)}; }

  // DRAM would idle from the end of one mainloop to the start of the next, so it fetches those to L2.
  DEVICE void prefetch() const {
    const int thread = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
    for (int at = 128 * thread; at < upcoming_bytes; at += 128 * gridDim.x * gridDim.y * THREADS)
      prefetch_line(upcoming + at);
  }
};

// Weights go straight to registers, up to four packets ahead.
template <bool INT8>
struct Direct {
  template <int FRAGMENTS, int TILES>
  struct Weights {
    static constexpr bool INPUT_MAY_BE_LATE = false;  // the launch before this one has ended
    static constexpr int PACKETS = INT8 ? (TILES + 1) / 2 : TILES, DEPTH = PACKETS < 4 ? PACKETS : 4;
    static constexpr int early_tiles(int) { return 0; }
    WeightLayout<FRAGMENTS> layout;
    const char* from;
    int stride, left;
    WeightTile<FRAGMENTS> ahead[DEPTH];

    DEVICE Weights(const Stage& stage, Job job) : layout(stage), from(stage.weights + job.n_tile * stage.packet_bytes) {
      stride = stage.n_tiles * stage.packet_bytes, left = stage.packets;
#pragma unroll
      for (auto& packet : ahead) request(packet);
    }

    template <class Use>
    DEVICE void take(int index, Use use) {
      if (INT8) {
        ahead[index / 2 % DEPTH].template unpack<TILES>(index, use);
        if (left) request(ahead[index / 2 % DEPTH]);
      } else {
#pragma unroll
        for (int i = index; i < index + 2 && i < TILES; i++) {
          use(i, ahead[i % DEPTH]);
          if (left) request(ahead[i % DEPTH]);
        }
      }
    }

    DEVICE void request(WeightTile<FRAGMENTS>& packet) {
      packet = layout.template read<INT8>(from, [](const uint4* fragment) { return load_streaming(fragment); });
      from += stride, left--;
    }
  };
};

template <class Shape, bool IS_LAST>
__global__ void __launch_bounds__(THREADS, 1) stage_kernel(const __grid_constant__ StageLaunch launch) {
  const Stage& stage = launch.stage;
  const Job job = launch.job();
  float* products = reinterpret_cast<float*>(shared_memory());
  Shape convolution = {launch.chunk, stage, job, {stage, job}};
  Epilogue<WARPS, IS_LAST> epilogue(launch.chunk.sampler, stage, products, job, warp_index());
  convolution.mainloop([] {});
  convolution.store_products(products);
  mark(launch.chunk, stage, job, MULTIPLIED);
  launch.prefetch();
  __syncthreads();
  epilogue.run();
  mark(launch.chunk, stage, job, PUBLISHED);
}

__global__ void __launch_bounds__(THREADS) prologue_kernel(const __grid_constant__ StageLaunch launch) {
  run_shared_prologue(launch.chunk, launch.stage, launch.job());
  launch.prefetch();
}

template <int SHAPE, int... SIZES>
auto kernel_for(const Stage& stage) {
  using InFp16 = Convolution<Direct<false>::Weights, SIZES...>;
  if constexpr (SHAPE == LAST_TILE_SHAPE)
    if (stage.is_last) return stage_kernel<InFp16, true>;
  return stage.is_int8 ? stage_kernel<Convolution<Direct<true>::Weights, SIZES...>, false>
                       : stage_kernel<InFp16, false>;
}

DPA_EXPORT int dpa_stage(const StageLaunch* arguments, void* stream) {
  const Stage& stage = arguments->stage;
  auto kernel = prologue_kernel;
#define CHOOSE(SHAPE, ...) \
  if (stage.tile_shape == SHAPE) kernel = kernel_for<SHAPE, __VA_ARGS__>(stage);
  FOR_EACH_TILE_SHAPE(CHOOSE)
  return launch(kernel, dim3(stage.n_tiles, stage.m_tiles), THREADS, stage.product_bytes, stream, *arguments);
}
