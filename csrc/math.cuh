// Small arithmetic that several kernels share.
#pragma once
#include "dpa.h"
#include "ptx.cuh"

// x * tanh(softplus(x)) with one exponential. Where that overflows, the reciprocal is 0 and the result is x.
DEVICE float mish(float x) {
  float e = fast_exp2(x * 1.44269504f);
  return x * fmaf(-2, fast_reciprocal(fmaf(e, e + 2, 2)), 1);
}

// Every lane gets the total. The order is fixed, so the bits are too.
DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}

// Maps a group's values to zero mean and unit variance.
struct Standardiser {
  float scale, shift;

  DEVICE float operator()(float x) const { return fmaf(x, scale, shift); }
};

DEVICE Standardiser standardiser(float sum, float squares, float inverse_count) {
  float mean = sum * inverse_count;
  float scale = rsqrtf(fmaxf(fmaf(-mean, mean, squares * inverse_count), 0) + NORM_EPSILON);
  return {scale, -mean * scale};
}
