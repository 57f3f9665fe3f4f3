// One block's job: prologue, convolution on the tensor cores, epilogue. Both engines run this code, and differ
// only in their `Weights`: where the next take comes from, and whether the input may still be on its way.
//
// At batch 1 a convolution has few rows and very many input channels, so the warps split the channels between
// them. Each weight is then used by exactly one lane, and a warp talks to no other until the epilogue.
#pragma once
#include "epilogue.cuh"
#include "prologue.cuh"

using Take = uint4[MAX_SLABS];  // one lane's share

DEVICE void mark(const Chunk& chunk, Job job, int step, Mark which) {
  if (chunk.timeline && threadIdx.x == 0 && job.tile == 0 && job.window == 0)
    chunk.timeline[(step * chunk.stage_count + job.stage) * MARKS + which] = nanoseconds();
}

template <int ROWS, int OCTETS, class Weights>
class Convolution {
  static constexpr int BATCH = ROWS == 4 ? 4 : ROWS == 32 ? 1 : 2;  // rounds in flight, as many as the registers hold
  static constexpr int ROW_TILES = ROWS == 32 ? 2 : 1;

  const Chunk& chunk;
  const Stage& stage;
  Job job;
  int step;
  Weights& weights;
  float4 sums[OCTETS][MAX_SLABS][ROW_TILES] = {};

 public:
  DEVICE Convolution(const Chunk& chunk, const Stage& stage, Job job, int step, Weights& weights)
      : chunk(chunk), stage(stage), job(job), step(step), weights(weights) {}

  DEVICE void run(char* scratch) {
    mark(chunk, job, step, STARTED);
    Epilogue<ROWS, OCTETS> epilogue(stage, job);
    // A skip connection is the last source and was written long ago, so it is done while the first is awaited.
    for (int index = stage.source_count - 1; index >= 0; index--)
      for (int sweep = 0; sweep < stage.sweeps; sweep++)
        for (int pass = 0; pass < stage.sources[index].passes; pass++) add_segment(stage.sources[index], sweep, pass);

    auto& products = *reinterpret_cast<Products<ROWS, OCTETS>*>(scratch);
    store_products(products);
    __syncthreads();
    mark(chunk, job, step, MULTIPLIED);
    epilogue.run(products, chunk, stage, job, step);
    mark(chunk, job, step, PUBLISHED);
  }

 private:
  DEVICE void add_segment(const Source& source, int sweep, int pass) {
    const Segment segment(source, pass * WARPS + threadIdx.x / 32);
    const int first_row = job.window * stage.window_step + stage.window_origin + sweep * stage.taps;
    const int rows = stage.input_rows, slabs = stage.slabs;
    const float* film = chunk.film + size_t(step) * chunk.film_size;
    const uint32_t tag = tag_of(step);
    Standardiser standardise = {};

    for (int first = 0; first < source.rounds; first += BATCH) {
      const int count = source.rounds - first;
      const bool needs_moments = first == 0 && source.moments;
      Round<ROWS> rounds[BATCH];
      GroupMoments<ROWS >= 16 ? 4 : 1> moments;
#pragma unroll
      for (int i = 0; i < BATCH; i++) rounds[i].request(source, segment, first + i, first_row, rows, film, tag);
      moments.request(source, segment, rows, needs_moments, tag);

      // Weights do not depend on the input, so they move to registers while it is on its way.
      Take takes[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (i < count) weights.next(takes[i], slabs);

      if (Weights::INPUT_MAY_BE_LATE) await(source, rounds, moments);
      if (first == 0) mark(chunk, job, step, INPUT_READY);
      if (needs_moments) standardise = moments.total(chunk, source, tag);

#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (i >= count) break;
        if (source.moments) rounds[i].activate(standardise, rows);
        else rounds[i].drop_tags();
        multiply(sums[0], rounds[i], takes[i], slabs);
        if (OCTETS == 2) weights.next(takes[i], slabs);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (OCTETS == 2 && i < count) multiply(sums[OCTETS - 1], rounds[i], takes[i], slabs);
      if (stage.shortcut && !stage.shortcut_bias) publish_input(rounds);
    }
  }

  template <class Moments>
  DEVICE void await(const Source& source, Round<ROWS> (&rounds)[BATCH], Moments& moments) const {
    const uint32_t tag = tag_of(step);
    for (Patience patience;;) {
      bool stale = moments.is_stale(tag);
#pragma unroll
      for (int i = 0; i < BATCH; i++) stale |= rounds[i].is_stale(tag);
      if (!stale || !patience.lasts(chunk)) break;
#pragma unroll
      for (int i = 0; i < BATCH; i++) rounds[i].request_again(source, tag);
      moments.request_again(tag);
    }
    __syncwarp();
  }

  static DEVICE void multiply(float4 (&sums)[MAX_SLABS][ROW_TILES], const Round<ROWS>& round, const Take& take, int slabs) {
#pragma unroll
    for (int word = 0; word < 2; word++)
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; tile++) {
        uint2 top = round.operand(2 * tile, word), bottom = round.operand(2 * tile + 1, word);
#pragma unroll
        for (int slab = 0; slab < MAX_SLABS; slab++) {
          uint2 weight = word ? uint2{take[slab].z, take[slab].w} : uint2{take[slab].x, take[slab].y};
          if (slab < slabs) multiply_accumulate(sums[slab][tile], top, bottom, weight);
        }
      }
  }

  // Where the shortcut is the input itself, the lanes that hold this job's part of it store it.
  DEVICE void publish_input(const Round<ROWS> (&rounds)[BATCH]) const {
#pragma unroll
    for (int i = 0; i < BATCH; i++)
#pragma unroll
      for (int band = 0; band < Round<ROWS>::BANDS; band++) {
        const Round<ROWS>& round = rounds[i];
        unsigned window_row = round.row + 8 * band - job.window * stage.window_outputs;
        if (!round.has(band, stage.input_rows) || round.octet / OCTETS != job.tile || window_row >= stage.window_outputs)
          continue;
#pragma unroll
        for (int word = 0; word < Round<ROWS>::WORDS; word++)
          store_fresh(stage.shortcut + round.index + 16 * band + word, tagged(round.values[band].words[word], tag_of(step)));
      }
  }

  DEVICE void store_products(Products<ROWS, OCTETS>& products) const {
    const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, channel = 2 * (threadIdx.x % 4);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
      for (int slab = 0; slab < MAX_SLABS; slab++)
#pragma unroll
        for (int band = 0; band < Round<ROWS>::BANDS; band++) {
          float4 sum = sums[octet][slab][band / 2];
          if (slab < stage.slabs && row < ROWS)
            *reinterpret_cast<float2*>(&products.values[warp][octet][slab][row + 8 * band][channel]) =
                band % 2 ? float2{sum.z, sum.w} : float2{sum.x, sum.y};
        }
  }
};

// Registers can only be indexed by constants, so each size of job is compiled apart.
// engine/cuda/tiling.py chooses among the same sizes.
#define FOR_EACH_JOB_SIZE(DO) DO(4, 1) DO(4, 2) DO(8, 1) DO(8, 2) DO(16, 1) DO(16, 2) DO(32, 1)
