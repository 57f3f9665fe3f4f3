// A stage's epilogue: adds up the warps' products into the convolution's output, and publishes it.
//
// The tensor cores multiplied every input row by every tap, with no shifting. Which of those products an output
// row needs is settled here, and that is all that tells a plain, a strided and a transposed convolution apart.
#pragma once
#include "exchange.cuh"
#include "math.cuh"
#include "sampler.cuh"

template <int ROWS, int OCTETS>
struct Products {
  float values[WARPS][OCTETS][MAX_SLABS][ROWS][8];
};

// A warp finishes 4 rows by 8 channels at a time, one value a lane.
template <int ROWS, int OCTETS>
struct Epilogue {
  float bias = 0, shortcut_bias = 0;

  // The shortcut is dealt out from the last warp down, to those that the output leaves idle.
  static DEVICE int first_piece(bool of_shortcut) { return of_shortcut ? WARPS - 1 - threadIdx.x / 32 : threadIdx.x / 32; }

  // Loads the biases at the job's start, so that they are here by its end.
  DEVICE Epilogue(const Stage& stage, Job job) {
    auto channel = [&](bool of_shortcut) { return 8 * (job.tile * OCTETS + first_piece(of_shortcut) % OCTETS) + threadIdx.x % 8; };
    bias = stage.bias[channel(false)];
    if (stage.shortcut_bias) shortcut_bias = stage.shortcut_bias[channel(true)];
  }

  // One slab's product for an output row, summed over the warps in a fixed order.
  static DEVICE float gather(const Products<ROWS, OCTETS>& products, const Stage& stage, Job job, int octet, int row,
                             int slab, int tap) {
    int position = row * stage.stride + tap - stage.padding;
    int input_row = (position >> stage.spread_shift) - job.window * stage.window_step - stage.window_origin;
    bool counts = tap < stage.taps && !(position & stage.spread_shift) && unsigned(input_row) < unsigned(ROWS);
    float parts[WARPS];
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
      parts[warp] = counts ? products.values[warp][octet][slab][input_row][threadIdx.x % 8] : 0;
    return ((parts[0] + parts[1]) + (parts[2] + parts[3])) + ((parts[4] + parts[5]) + (parts[6] + parts[7]));
  }

  DEVICE void run(const Products<ROWS, OCTETS>& products, const Chunk& chunk, const Stage& stage, Job job, int step) const {
    int lane = threadIdx.x % 32, rows = stage.output_rows, pieces = OCTETS * quads(stage.window_outputs);
    int first_row = job.window * stage.window_outputs + lane / 8;
    uint32_t tag = tag_of(step);

    for (int piece = first_piece(false); piece < pieces; piece += WARPS) {
      int octet = job.tile * OCTETS + piece % OCTETS, row = first_row + 4 * (piece / OCTETS);
      bool exists = row < rows && octet < stage.output_octets;
      float value = bias;
#pragma unroll
      for (int tap = 0; tap < MAX_TAPS; tap++) value += gather(products, stage, job, piece % OCTETS, row, tap, tap);
      if (!exists) value = 0;
      int channel = 8 * octet + lane % 8;
      if (stage.is_last && exists && channel < chunk.sampler.channels)
        value = advance_sample(chunk.sampler, step, row, channel, value);
      publish(stage.output + word_index(octet, row, rows), exists, value, tag_of(step + stage.is_last));
      if (stage.moments) {
        uint2 moments = {__float_as_uint(warp_sum(value)), __float_as_uint(warp_sum(value * value))};
        if (lane == 0 && exists) store_fresh(stage.moments + octet * quads(rows) + row / 4, tagged(moments, tag));
      }
    }
    if (!stage.shortcut_bias) return;
    for (int piece = first_piece(true); piece < pieces; piece += WARPS) {
      int octet = job.tile * OCTETS + piece % OCTETS, row = first_row + 4 * (piece / OCTETS);
      float value = shortcut_bias + gather(products, stage, job, piece % OCTETS, row, stage.taps, stage.shortcut_tap);
      publish(stage.shortcut + word_index(octet, row, rows), row < rows && octet < stage.output_octets, value, tag);
    }
  }
};
