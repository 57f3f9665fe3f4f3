// Convolutions and linear layers. Activations are rows of channels, and a layer is a list of links per tap:
//
//     sums[link.output] += weights[tap] @ input[link.input]
//
// Python lists the links, so the kernel knows nothing of strides, padding or transposition, and never multiplies
// by padding: at a length of 4 with 5 taps, that would be 30 % of the work.
#pragma once

#include <cmath>

#include "multiply.h"
#include "pool.h"

constexpr int BAND = 64;  // output rows that are computed together: their sums stay in the L1 cache

// dpa_ros/engine/cpu/convolution.py mirrors these structs, and packs what they point at.

// values = relu(sums * scale + shift + residual), while the sums are still in the cache. That covers a bias,
// BatchNorm, and the scale of int8 weights.
struct Epilogue {
  float* values;               // (rows, channels)
  const float *scale, *shift;  // (channels)
  const float* residual;       // like values, or null
  int channels, relu;
};

// An int8 layer has Int8Weight and Int8Input in place of Half and float. Where those are pairs, `inputs` counts pairs.
struct Convolution {
  const void* weights;     // (panels, taps, inputs, PANEL), the last panel filled up with zeros
  const Link* links;       // ordered by band, then by tap
  const int* link_starts;  // (bands * taps + 1)
  const void* input;
  const float* input_scale;  // of an int8 layer: what round_input returned. Null for fp16
  Epilogue output;
  int inputs, taps, rows;
};

// Makes an int8 layer's input, with rows `stride` apart, and returns its scale: x = input * scale.
float round_input(const float* x, int rows, int channels, Int8Input* input, int stride);

// Writes one row of one panel. A NaN stays one.
inline void write_output(const Epilogue& output, size_t row, int panel, const Sums& row_sums) {
  static constexpr float NO_RESIDUAL[PANEL] = {};
  const int first = panel * PANEL;
  const size_t start = row * output.channels + first;
  const float *sums = reinterpret_cast<const float*>(row_sums), *scale = output.scale + first;
  const float *shift = output.shift + first, *residual = output.residual ? output.residual + start : NO_RESIDUAL;
  float* values = output.values + start;
  const float floor = output.relu ? 0 : -INFINITY;
  const auto write = [&](int channels) {
#pragma omp simd
    for (int c = 0; c < channels; ++c) {
      const float value = sums[c] * scale[c] + shift[c] + residual[c];
      values[c] = value < floor ? floor : value;
    }
  };
  // A constant count leaves a whole panel with no loop.
  first + PANEL <= output.channels ? write(PANEL) : write(output.channels - first);
}

// Runs layers that do not depend on each other. One thread makes each sum, in a fixed order, so the bits of the
// result do not depend on the number of threads.
void convolve(Pool& pool, const Convolution* layers, int count);
