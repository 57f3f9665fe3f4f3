// What follows each of the encoder's convolutions, in one kernel and in place: GroupNorm (or BatchNorm, which at
// inference is a fixed scale and shift), the residual and ReLU. Tensors are channels-last fp16.
//
// A block takes one group of 16 channels, over a slice of one image's pixels. A small image is one slice, and the
// block finds the statistics itself. A large one is cut up to use the whole GPU, and a first launch sums each slice.
#include "math.cuh"

struct NormLaunch {
  uint4* values;          // [image][pixel][2 * groups], 8 channels each
  const uint4* residual;  // may be null
  const float4* weight;
  const float4* bias;
  float2* moments;  // [image][group][slice], where there are several slices
  int images, pixels, groups, slices;
  int standardise, relu;
};

constexpr int NORM_THREADS = 512, NORM_WARPS = NORM_THREADS / 32;

struct Eight {
  float values[8];

  DEVICE Eight(uint4 halves) {
    uint32_t pairs[] = {halves.x, halves.y, halves.z, halves.w};
    for (int i = 0; i < 4; i++) {
      float2 pair = unpack_halves(pairs[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }

  DEVICE Eight(const float4* from)
      : values{from[0].x, from[0].y, from[0].z, from[0].w, from[1].x, from[1].y, from[1].z, from[1].w} {}

  DEVICE uint4 halves() const {
    return {pack_halves(values[0], values[1]), pack_halves(values[2], values[3]), pack_halves(values[4], values[5]),
            pack_halves(values[6], values[7])};
  }
};

// Two neighbouring threads share a pixel's 16 channels, and keep the same 8 throughout.
template <class Visit>
DEVICE void for_each_pixel(const NormLaunch& launch, Visit visit) {
  int stride = launch.slices * NORM_THREADS / 2;
#pragma unroll 4
  for (int pixel = (blockIdx.x * NORM_THREADS + threadIdx.x) / 2; pixel < launch.pixels; pixel += stride)
    visit(2 * ((size_t(blockIdx.z) * launch.pixels + pixel) * launch.groups + blockIdx.y) + threadIdx.x % 2);
}

DEVICE float2 block_sum(float2 own) {
  float2* totals = reinterpret_cast<float2*>(shared_memory());
  int lane = threadIdx.x % 32;
  own = {warp_sum(own.x), warp_sum(own.y)};
  if (lane == 0) totals[threadIdx.x / 32] = own;
  __syncthreads();
  own = lane < NORM_WARPS ? totals[lane] : float2{0, 0};
  return {warp_sum(own.x), warp_sum(own.y)};
}

DEVICE float2 slice_moments(const NormLaunch& launch) {
  float2 own = {0, 0};
  for_each_pixel(launch, [&](size_t at) {
    Eight eight(launch.values[at]);
    for (float x : eight.values) own.x += x, own.y += x * x;
  });
  return block_sum(own);
}

DEVICE float2* group_moments(const NormLaunch& launch) {
  return launch.moments + (blockIdx.z * launch.groups + blockIdx.y) * launch.slices;
}

__global__ void moments_kernel(const __grid_constant__ NormLaunch launch) {
  float2 moments = slice_moments(launch);
  if (threadIdx.x == 0) group_moments(launch)[blockIdx.x] = moments;
}

__global__ void norm_kernel(const __grid_constant__ NormLaunch launch) {
  int octet = 2 * blockIdx.y + threadIdx.x % 2;
  Eight weight(launch.weight + 2 * octet), bias(launch.bias + 2 * octet);
  Standardiser standardise = {1, 0};
  if (launch.standardise) {
    float2 moments = launch.slices == 1
                         ? slice_moments(launch)
                         : block_sum(threadIdx.x < launch.slices ? group_moments(launch)[threadIdx.x] : float2{0, 0});
    standardise = standardiser(moments.x, moments.y, 1.0f / (16.0f * launch.pixels));
  }
  for_each_pixel(launch, [&](size_t at) {
    Eight eight(launch.values[at]), residual(launch.residual ? launch.residual[at] : uint4{0, 0, 0, 0});
    for (int i = 0; i < 8; i++) {
      float x = standardise(eight.values[i]) * weight.values[i] + bias.values[i] + residual.values[i];
      eight.values[i] = launch.relu && x < 0 ? 0 : x;
    }
    launch.values[at] = eight.halves();
  });
}

DPA_EXPORT int dpa_norm(const NormLaunch* arguments, void* stream) {
  if (arguments->slices > NORM_THREADS) return cudaErrorInvalidValue;
  dim3 blocks(arguments->slices, arguments->groups, arguments->images);
  int shared_bytes = NORM_WARPS * sizeof(float2);
  if (arguments->standardise && arguments->slices > 1)
    if (int error = launch(moments_kernel, blocks, NORM_THREADS, shared_bytes, stream, *arguments)) return error;
  return launch(norm_kernel, blocks, NORM_THREADS, shared_bytes, stream, *arguments);
}
