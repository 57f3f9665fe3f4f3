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

// A warp's first piece is worked out at the job's start, while the input is on its way. Most jobs have no second.
class Epilogue {
  Piece piece;
  int taps[MAX_TAPS];
  float bias;

 public:
  DEVICE Epilogue(const Stage& stage, Job job, int index = warp_index()) : piece(stage, job, index) {
    bias = stage.bias[piece.channel()];
#pragma unroll
    for (int tap = 0; tap < MAX_TAPS; tap++) taps[tap] = piece.locate(stage, job, tap, tap);
  }

  DEVICE void run(const float* products, const Chunk& chunk, const Stage& stage, Job job, int step) {
    const int pieces = stage.tile_octets * quads(stage.window_outputs);
    for (int index = warp_index(); index < pieces;) {
      finish_piece(products, chunk, stage, step);
      if ((index += WARPS) < pieces) *this = Epilogue(stage, job, index);
    }
    if (!stage.shortcut_bias) return;
    // The shortcut is dealt out from the last warp down, to those that the output leaves idle.
    for (int index = WARPS - 1 - warp_index(); index < pieces; index += WARPS) {
      Piece side(stage, job, index);
      float value = stage.shortcut_bias[side.channel()];
      value += sum_over_warps(products, side.locate(stage, job, stage.taps, stage.shortcut_tap));
      publish(stage.shortcut + word_index(side.octet, side.row, stage.output_rows), side.exists, value, tag_of(step));
    }
  }

 private:
  DEVICE void finish_piece(const float* products, const Chunk& chunk, const Stage& stage, int step) const {
    float value = bias;
#pragma unroll
    for (int index : taps) value += sum_over_warps(products, index);
    if (!piece.exists) value = 0;
    if (stage.is_last && piece.exists && piece.channel() < chunk.sampler.channels)
      value = advance_sample(chunk.sampler, step, piece.row, piece.channel(), value);

    // The last stage writes the next step's input.
    const int word = word_index(piece.octet, piece.row, stage.output_rows);
    publish(stage.output + word, piece.exists, value, tag_of(step + stage.is_last));
    uint2 moments = {__float_as_uint(warp_sum(value)), __float_as_uint(warp_sum(value * value))};
    if (stage.moments && piece.exists && lane_index() == 0) store_fresh(stage.moments + word / 8, tagged(moments, tag_of(step)));
  }
};
