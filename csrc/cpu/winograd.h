// 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3) (Lavin and Gray, 2015), with a quarter of the products.
//
// A 4x4 patch of the output depends on 6x6 pixels d of the input. With three small constant matrices,
//
//     patch = At (sum over input channels of (G g Gt) * (Bt d B)) A
//
// where g is a 3x3 filter and * is elementwise. So each of the 6x6 points is a matrix product of its own, patches by
// channels: 36 multiplications where the direct way takes 16 * 9. Python computes G g Gt.
#pragma once

#include "convolution.h"

constexpr int PATCH = 4;
constexpr int WINDOW = PATCH + 2;
constexpr int POINTS = WINDOW * WINDOW;

// dpa_ros/engine/cpu/convolution.py mirrors this.
struct Winograd {
  const float* weights;  // (panels, POINTS, inputs, PANEL). Not fp16: the way back would magnify its rounding tenfold
  const float* input;    // (images, height, width, inputs), with inputs a multiple of LANES
  Epilogue output;
  int inputs, images, height, width;
};

// The floats of scratch memory that each thread needs for a layer.
size_t winograd_scratch_size(int inputs);

// `scratch` starts on a cache line. As with the direct way, the bits do not depend on the number of threads.
void convolve(Pool& pool, const Winograd& layer, float* scratch);
