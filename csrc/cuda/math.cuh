// Small arithmetic that several kernels share.
#pragma once
#include "../dpa.h"
#include "ptx.cuh"

constexpr float LOG2_E = 1.44269504f;

// x * tanh(softplus(x)) with one exponential. Where that overflows, the reciprocal is 0 and the result is x.
DEVICE float mish(float x) {
  float e = fast_exp2(x * LOG2_E);
  return x * fmaf(-2, fast_reciprocal(fmaf(e, e + 2, 2)), 1);
}

DEVICE float silu(float x) { return x * fast_reciprocal(1 + fast_exp2(-x * LOG2_E)); }

// Every lane gets the total of its LANES neighbours. The order is fixed, so the bits are too.
template <int LANES = 32>
DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// The values of the lane whose index differs from this one's in the bit `distance`.
DEVICE float4 from_lane_across(float4 values, int distance) {
  auto other = [&](float value) { return __shfl_xor_sync(0xffffffff, value, distance); };
  return {other(values.x), other(values.y), other(values.z), other(values.w)};
}

// Maps a group's values to zero mean and unit variance.
struct Standardiser {
  float scale, shift;

  DEVICE float operator()(float x) const { return fmaf(x, scale, shift); }
};

DEVICE Standardiser standardiser(float sum, float squares, float inverse_count, float epsilon = NORM_EPSILON) {
  float mean = sum * inverse_count;
  float scale = fast_rsqrt(fmaxf(fmaf(-mean, mean, squares * inverse_count), 0) + epsilon);
  return {scale, -mean * scale};
}
