// A stage's epilogue: adds up the warps' products into the convolution's output, and publishes it.
//
// The tensor cores multiplied every input row by every tap, with no shifting. Which of those products an output
// row needs is settled here, and that is all that tells a plain, a strided and a transposed convolution apart.
#pragma once
#include "exchange.cuh"
#include "math.cuh"
#include "sampler.cuh"

// Products lie in shared memory as [octet][slab][row][warp][8]. Eight floats of padding put neighbouring rows in
// different banks.
constexpr int PRODUCT_PITCH = WARPS * 8 + 8;

DPA_INLINE int product_index(int octet, int slab, int row, int window_rows) {
  return ((octet * MAX_SLABS + slab) * window_rows + row) * PRODUCT_PITCH;
}

// What a warp finishes at a time: 4 rows of one octet, one value a lane.
struct Piece {
  int octet, row;
  bool exists;

  DEVICE Piece(const Stage& stage, Job job, int index) {
    int quad = index >> (stage.tile_octets - 1);
    octet = job.tile * stage.tile_octets + (index & (stage.tile_octets - 1));
    row = job.window * stage.window_outputs + 4 * quad + lane_index() / 8;
    exists = 4 * quad < stage.window_outputs && row < stage.output_rows && octet < stage.output_octets;
  }

  DEVICE int channel() const { return 8 * octet + lane_index() % 8; }

  // Where this lane's products with a tap start, or -1 if the tap meets no input row.
  DEVICE int locate(const Stage& stage, Job job, int slab, int tap) const {
    int position = row * stage.stride + tap - stage.padding;
    int input_row = (position >> stage.spread_shift) - job.window * stage.window_step - stage.window_origin;
    bool meets = tap < stage.taps && !(position & stage.spread_shift) && unsigned(input_row) < unsigned(stage.window_rows);
    int index = product_index(octet & (stage.tile_octets - 1), slab, input_row, stage.window_rows) + lane_index() % 8;
    return meets ? index : -1;
  }
};

// The warps' products in a fixed order, so that the bits never change.
DEVICE float sum_over_warps(const float* products, int index) {
  const float* p = products + max(index, 0);
  float sum = ((p[0] + p[8]) + (p[16] + p[24])) + ((p[32] + p[40]) + (p[48] + p[56]));
  return index < 0 ? 0 : sum;
}

// One of FINISHERS warps' share of a job. All that its first piece needs is worked out and loaded before the
// products are there, because every instruction after that delays the next stage. Most jobs have no second piece.
template <int FINISHERS>
class Epilogue {
  const Chunk& chunk;
  const Stage& stage;
  Job job;
  int step, index, pieces;  // the output's pieces come first, then the shortcut's

  int row, channel, taps[MAX_TAPS];
  bool exists;
  float bias;
  uint32_t tag;
  uint2 *word_to, *moments_to;
  SampleStep sample;

 public:
  DEVICE Epilogue(const Chunk& chunk, const Stage& stage, Job job, int step, int finisher)
      : chunk(chunk), stage(stage), job(job), step(step), index(finisher),
        pieces(stage.tile_octets * quads(stage.window_outputs) * (stage.shortcut_bias ? 2 : 1)) {
    aim();
  }

  DEVICE void load_sample() {
    sample = {};
    if (stage.is_last && index < pieces && exists && channel < chunk.sampler.channels) sample.load(chunk.sampler, step, row, channel);
  }

  DEVICE void run(const float* products) {
    while (index < pieces) {
      float value = bias;
#pragma unroll
      for (int at : taps) value += sum_over_warps(products, at);
      if (!exists) value = 0;
      if (sample.is_loaded()) value = sample.apply(chunk.sampler, value);

      uint2 word = gather_word(value, tag);
      uint2 moments = {__float_as_uint(warp_sum(value)), __float_as_uint(warp_sum(value * value))};
      if (word_to) store_fresh(word_to, word);
      if (moments_to) store_fresh(moments_to, tagged(moments, tag));
      if ((index += FINISHERS) < pieces) aim(), load_sample();
    }
  }

 private:
  DEVICE void aim() {
    const bool of_shortcut = stage.shortcut_bias && 2 * index >= pieces;
    const Piece piece(stage, job, of_shortcut ? index - pieces / 2 : index);
    row = piece.row, channel = piece.channel(), exists = piece.exists;
    bias = (of_shortcut ? stage.shortcut_bias : stage.bias)[channel];
    taps[0] = of_shortcut ? piece.locate(stage, job, stage.taps, stage.shortcut_tap) : piece.locate(stage, job, 0, 0);
#pragma unroll
    for (int tap = 1; tap < MAX_TAPS; tap++) taps[tap] = of_shortcut ? -1 : piece.locate(stage, job, tap, tap);

    tag = tag_of(step + stage.is_last);  // the last stage writes the next step's input
    word_to = word_address(of_shortcut ? stage.shortcut : stage.output, piece.octet, row, stage.output_rows, exists);
    const bool has_moments = stage.moments && !of_shortcut && exists && lane_index() == 0;
    moments_to = has_moments ? stage.moments + piece.octet * quads(stage.output_rows) + (row >> 2) : nullptr;
  }
};
