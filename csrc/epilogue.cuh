// A stage's epilogue: adds up the warps' products into the convolution's output, and publishes it.
//
// The tensor cores multiplied every input row by every tap, with no shifting. A table from engine/cuda/pieces.py
// says which of those products each output needs, and that table is all that tells a plain, a strided and a
// transposed convolution apart.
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

// The warps' products in a fixed order, so that the bits never change.
DEVICE float sum_over_warps(const float* products, int index) {
  const float* p = products + max(index, 0);
  float sum = ((p[0] + p[8]) + (p[16] + p[24])) + ((p[32] + p[40]) + (p[48] + p[56]));
  return index < 0 ? 0 : sum;
}

// One of FINISHERS warps' share of a job. All that it can work out and load before the products are there, it
// does, because every instruction after that delays the next stage.
template <int FINISHERS>
class Epilogue {
  const Sampler& sampler;
  const Stage& stage;
  Job job;
  int step, index, pieces;
  Piece upcoming;
  float biases;  // the lanes hold the tile's four octets of them

  // Of the piece at hand.
  int taps[MAX_TAPS];
  float bias;
  bool exists;
  uint32_t tag;
  uint2 *word_to, *moments_to;
  SampleStep sample;

 public:
  DEVICE Epilogue(const Sampler& sampler, const Stage& stage, Job job, int step, int finisher)
      : sampler(sampler), stage(stage), job(job), step(step), index(finisher), pieces(stage.piece_count) {
    upcoming = load_piece(index);
    biases = stage.biases[32 * job.tile + lane_index()];
  }

  DEVICE void aim() {
    const Piece piece = upcoming;
    upcoming = load_piece(index + FINISHERS);
    const int rows = stage.output_rows, first_row = job.window * stage.window_outputs, row = first_row + piece.row;
    const int word = word_index(job.tile * stage.tile_octets, first_row, rows) + piece.word;
#pragma unroll
    for (int tap = 0; tap < MAX_TAPS; tap++) taps[tap] = piece.taps[tap];
    bias = __shfl_sync(ALL_LANES, biases, piece.bias_lane);
    exists = row < rows;
    tag = tag_of(step + stage.is_last);  // the last stage writes the next step's input
    word_to = exists && lane_index() % 4 == 0 ? stage.output + word : nullptr;
    moments_to = exists && lane_index() == 0 && index < stage.moment_pieces ? stage.moments + (word >> 3) : nullptr;

    const int channel = 8 * job.tile * stage.tile_octets + piece.bias_lane;
    sample.skip();
    if (stage.is_last && index < pieces && exists && channel < sampler.channels)
      sample.load(sampler, step, row, channel);
  }

  // Call `aim` first.
  DEVICE void run(const float* products) {
    while (index < pieces) {
      float value = bias;
#pragma unroll
      for (int at : taps) value += sum_over_warps(products, at);
      if (!exists) value = 0;
      if (sample.is_loaded()) value = sample.apply(sampler, value);

      uint2 word = gather_word(value, tag);
      uint2 moments = {__float_as_uint(warp_sum(value)), __float_as_uint(warp_sum(value * value))};
      if (word_to) store_fresh(word_to, word);
      if (moments_to) store_fresh(moments_to, tagged(moments, tag));
      if ((index += FINISHERS) < pieces) aim();
    }
  }

 private:
  DEVICE Piece load_piece(int which) const { return stage.pieces[32 * min(which, pieces - 1) + lane_index()]; }
};
