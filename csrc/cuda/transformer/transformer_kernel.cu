// One launch runs every stage of every denoising step of a transformer. docs/kernels.md tells how.
//
// As in the UNet's kernel, each multiprocessor holds one block, blocks meet only through the tags of exchange.cuh, and
// producer warps keep a ring full of weights. Eight consumers split a job's input channels between them.
#include "../unet/ring.cuh"
#include "epilogue.cuh"
#include "prologue.cuh"

constexpr int TRANSFORMER_THREADS = THREADS + 2 * 32;  // the host cannot know how many COPYING_WARPS there are

// Shared memory starts with this. The stages follow it, and the ring has the rest.
struct alignas(128) Header {
  RingBarriers barriers;
  Scratch scratch;
};

DEVICE Scratch& block_scratch() { return reinterpret_cast<Header*>(shared_memory())->scratch; }
DEVICE Linear* shared_linears() { return reinterpret_cast<Linear*>(shared_memory() + sizeof(Header)); }

template <class Work>
DEVICE void for_own_jobs(const TransformerLaunch& launch, const Linear& stage, int step, Work work) {
  const int first = int(blockIdx.x) - stage.first_block;
#pragma unroll 1
  for (int index = first < 0 ? first + launch.blocks : first; index < stage.jobs; index += launch.blocks)
    work(stage, Job{step, index / launch.m_tiles * stage.job_tiles, index % launch.m_tiles});
}

template <class Work>
DEVICE void for_all_own_jobs(const TransformerLaunch& launch, Work work) {
#pragma unroll 1
  for (int step = 0; step < launch.chunk.sampler.step_count; step++)
#pragma unroll 1
    for (int index = 0; index < launch.chunk.stage_count; index++)
      for_own_jobs(launch, shared_linears()[index], step, work);
}

DEVICE int passes_of(const Linear& stage) { return (stage.panels + WARPS - 1) / WARPS; }
DEVICE int end_tile(const Linear& stage, Job job) { return min(job.n_tile + stage.job_tiles, stage.n_tiles); }

// A packet has a panel for each warp that has one of the input.
DEVICE void take_weights(Ring& ring, int packet_bytes, bool has_panel, Panel& weights) {
  const Slot slot = ring.take(packet_bytes);
  Ring::await_full(slot.number);
  uint32_t loaded = 0;
  if (has_panel)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 v = reinterpret_cast<const uint4*>(slot.memory)[(4 * warp_index() + i) * 32 + lane_index()];
      weights.words[i][0] = {v.x, v.y}, weights.words[i][1] = {v.z, v.w}, loaded |= v.x;
    }
  ring.release(slot, loaded);
}

// The input is read once, and stays in registers for all the job's tiles. What else the first tile needs is loaded
// while the input is on its way, if the prologue HAS_ROOM for it.
template <int PASSES, class Epilogue, bool HAS_ROOM = true, class Prologue>
DEVICE void run_job(const TransformerLaunch& launch, const Linear& stage, Job job, Ring& ring, Prologue prologue) {
  const int end = end_tile(stage, job), warp = own_panel(0), panels = stage.panels, packet_bytes = stage.packet_bytes;
  Epilogue epilogue = {};
  Panel weights, input[PASSES];
  if (!HAS_ROOM) prologue(input);
  epilogue.load(launch, stage, job, job.n_tile, end);
  take_weights(ring, packet_bytes, warp < panels, weights);
  if (HAS_ROOM) prologue(input);
  mark(launch.chunk, stage, job, INPUT_READY);

#pragma unroll 1
  for (int tile = job.n_tile, place = 0; tile < end;) {
    Tile sums;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      if (pass && pass * WARPS >= panels) break;
      const bool has_panel = warp + pass * WARPS < panels;
      if (pass || tile > job.n_tile) take_weights(ring, packet_bytes, has_panel, weights);
      if (has_panel) sums.add_product(input[pass], weights);
    }
    // The weights' rows are so ordered that a lane's four sums of a row are four channels in a row.
    float4* products = block_scratch().products[place++][warp] + lane_index();
    products[0] = sums.top(), products[32] = sums.bottom();
    if (++tile < end && place < ROUND_TILES) continue;

    named_barrier_sync(THREADS);
    mark(launch.chunk, stage, job, MULTIPLIED);
    epilogue.run(launch, stage, job, block_scratch());
    if (tile < end) epilogue.load(launch, stage, job, tile, end);
    named_barrier_sync(THREADS);
    place = 0;
  }
  mark(launch.chunk, stage, job, PUBLISHED);
}

// A warp holds PASSES panels of the tokens, or HIDDEN_PASSES of the MLP's hidden layer.
template <int PASSES, int HIDDEN_PASSES>
__global__ void __launch_bounds__(TRANSFORMER_THREADS, 1)
    transformer_kernel(const __grid_constant__ TransformerLaunch launch) {
  const int last = launch.chunk.stage_count - 1, stage_bytes = (last + 1) * sizeof(Linear);
  for (int i = threadIdx.x; i < stage_bytes / int(sizeof(int)); i += TRANSFORMER_THREADS)
    reinterpret_cast<int*>(shared_linears())[i] = reinterpret_cast<const int*>(launch.stages)[i];
  if (threadIdx.x == 0) Ring::barriers().init();
  __syncthreads();
  Ring ring = {int(sizeof(Header)) + (stage_bytes + 127) / 128 * 128, launch.shared_bytes};

  if (const int warp = uniform_warp_index(); warp >= WARPS) {
    if (warp - WARPS >= COPYING_WARPS) return;
    Producer producer(ring, warp - WARPS);
    return for_all_own_jobs(launch, [&](const Linear& stage, Job job) {
      const int bytes = stage.packet_bytes, passes = passes_of(stage), end = end_tile(stage, job) * passes;
#pragma unroll 1
      for (int packet = job.n_tile * passes; packet < end; packet++)
        producer.fill(bytes, stage.weights + packet * bytes, bytes, launch.packets_in_flight);
    });
  }

  for_own_jobs(launch, shared_linears()[last], 0,
               [&](const Linear& stage, Job job) { SamplerEpilogue::begin(launch, stage, job); });
  for_all_own_jobs(launch, [&](const Linear& stage, Job job) {
    auto plain = [&](auto& input) { read_input(launch, stage, job, input); };
    auto normed = [&](auto& input) { read_normed(launch, stage, job, block_scratch(), input); };
    auto attended = [&](auto& input) { read_attended(launch, stage, job, input); };
    auto either = [&](auto& input) { stage.norm.values ? normed(input) : plain(input); };
    if (stage.index == last)
      run_job<PASSES, SamplerEpilogue>(launch, stage, job, ring, either);
    else if (stage.norm.values)
      run_job<PASSES, LayerEpilogue>(launch, stage, job, ring, normed);
    else if (stage.keys)
      run_job<PASSES, LayerEpilogue, ATTENTION_HAS_ROOM>(launch, stage, job, ring, attended);
    else
      run_job<HIDDEN_PASSES, LayerEpilogue>(launch, stage, job, ring, plain);
  });
}

DPA_EXPORT int dpa_transformer(const TransformerLaunch* arguments, void* stream) {
  return launch(arguments->is_wide ? transformer_kernel<2, 6> : transformer_kernel<1, 4>, dim3(arguments->blocks),
                TRANSFORMER_THREADS, arguments->shared_bytes, stream, *arguments, true);
}
