// A quartet is 4 neighbouring channels of one pixel: fp16 in memory, and fp32 in arithmetic.
#pragma once
#include "../math.cuh"

DEVICE uint2 pack_quartet(float4 x, bool relu = false) {
  const uint2 packed = {pack_halves(x.x, x.y), pack_halves(x.z, x.w)};
  return relu ? uint2{larger_halves(packed.x, 0), larger_halves(packed.y, 0)} : packed;
}

DEVICE float4 unpack_quartet(uint2 x) {
  const float2 low = unpack_halves(x.x), high = unpack_halves(x.y);
  return {low.x, low.y, high.x, high.y};
}

DEVICE void add_moments(float2& moments, float4 x) {
  moments.x += x.x + x.y + x.z + x.w, moments.y += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
}

// sums[half of a group] += 16 pixels' next 32 values, times that half's weights. Lane 4g + q has octet q of the two
// pixels whose sums it holds, and of each half's channel g. An mma takes half an octet from each lane.
DEVICE void multiply_round(float4 (&sums)[2], const uint4 (&pixels)[2], const uint4 (&weights)[2]) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    auto part = [&](uint4 octet) { return i / 2 ? uint2{octet.z, octet.w} : uint2{octet.x, octet.y}; };
    mma(sums[i % 2], part(pixels[0]), part(pixels[1]), part(weights[i % 2]));
  }
}
