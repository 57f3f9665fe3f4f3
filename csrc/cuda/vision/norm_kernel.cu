// GroupNorm, the residual and ReLU, in place. BatchNorm needs no kernel: it is folded into the convolution before it.
//
// A block takes a slice of one group. It gets the group's statistics from the partial sums that the convolution left.
#include "quartet.cuh"

struct NormLaunch {
  uint2* values;          // [image][pixel][quartet]
  const uint2* residual;  // may be null
  const float4* weight;
  const float4* bias;
  float2* moments;  // [image][group][partial]
  int images, groups, pixels, partials, relu;
  int summed_pixels;  // behind the moments, which for the stem is before the pool
};

constexpr int NORM_THREADS = 256, NORM_WARPS = NORM_THREADS / 32;
constexpr int PASS_PIXELS = NORM_THREADS / 4;  // four neighbouring threads share a pixel
constexpr int MAX_SLICES = 64;                 // each adds up all the partial sums again

DEVICE float2 block_sum(float2 own) {
  float2* totals = reinterpret_cast<float2*>(shared_memory());
  const int lane = threadIdx.x % 32;
  own = {warp_sum(own.x), warp_sum(own.y)};
  if (lane == 0) totals[threadIdx.x / 32] = own;
  __syncthreads();
  own = totals[lane % NORM_WARPS];
  return {warp_sum<NORM_WARPS>(own.x), warp_sum<NORM_WARPS>(own.y)};
}

DEVICE float2* group_partials(const NormLaunch& launch) {
  return launch.moments + (blockIdx.z * launch.groups + blockIdx.y) * launch.partials;
}

// Calls `visit` with the place of each of this thread's quartets.
template <class Visit>
DEVICE void for_slice(const NormLaunch& launch, Visit visit) {
  for (int pixel = blockIdx.x * PASS_PIXELS + threadIdx.x / 4; pixel < launch.pixels; pixel += gridDim.x * PASS_PIXELS)
    visit(((size_t(blockIdx.z) * launch.pixels + pixel) * launch.groups + blockIdx.y) * 4 + threadIdx.x % 4);
}

// cuDNN's convolutions leave no partial sums, so this kernel follows them.
__global__ void moments_kernel(const __grid_constant__ NormLaunch launch) {
  float2 own = {0, 0};
  for_slice(launch, [&](size_t at) { add_moments(own, unpack_quartet(launch.values[at])); });
  own = block_sum(own);
  if (threadIdx.x == 0) group_partials(launch)[blockIdx.x] = own;
}

DEVICE Standardiser group_standardiser(const NormLaunch& launch) {
  const float2* partials = group_partials(launch);
  float2 own = {0, 0};
  for (int i = threadIdx.x; i < launch.partials; i += NORM_THREADS) own.x += partials[i].x, own.y += partials[i].y;
  own = block_sum(own);
  return standardiser(own.x, own.y, 1.0f / (16.0f * launch.summed_pixels));
}

__global__ void norm_kernel(const __grid_constant__ NormLaunch launch) {
  const int quartet = 4 * blockIdx.y + threadIdx.x % 4;
  const float4 weight = load_read_only(launch.weight + quartet), bias = load_read_only(launch.bias + quartet);
  const Standardiser standardise = group_standardiser(launch);
  for_slice(launch, [&](size_t at) {
    float4 x = unpack_quartet(launch.values[at]);
    x = {standardise(x.x) * weight.x, standardise(x.y) * weight.y, standardise(x.z) * weight.z,
         standardise(x.w) * weight.w};
    const float4 residual = unpack_quartet(launch.residual ? launch.residual[at] : uint2{});
    launch.values[at] = pack_quartet(x + bias + residual, launch.relu);
  });
}

// A ViT's LayerNorm, from its fp32 residual stream to the fp16 that the next product takes. A block takes one token.
struct LayerNormLaunch {
  const float* values;
  const float2* affine;  // each channel's weight and bias
  uint16_t* output;
  int tokens, width;
  float epsilon;
};

__global__ void layer_norm_kernel(const __grid_constant__ LayerNormLaunch launch) {
  const float* token = launch.values + size_t(blockIdx.x) * launch.width;
  const float origin = token[0];  // sums about one of the values lose nothing to a large mean
  float2 own = {0, 0};
#pragma unroll 4
  for (int i = threadIdx.x; i < launch.width; i += NORM_THREADS)
    own.x += token[i] - origin, own.y += (token[i] - origin) * (token[i] - origin);
  own = block_sum(own);
  const float mean = own.x / launch.width;
  const float scale = fast_rsqrt(fmaxf(own.y / launch.width - mean * mean, 0) + launch.epsilon);
#pragma unroll 4
  for (int i = threadIdx.x; i < launch.width; i += NORM_THREADS) {
    const float2 affine = launch.affine[i];
    const float x = (token[i] - origin - mean) * scale * affine.x + affine.y;
    launch.output[size_t(blockIdx.x) * launch.width + i] = pack_halves(x, 0);
  }
}

DPA_EXPORT int dpa_layer_norm(const LayerNormLaunch* arguments, void* stream) {
  return launch(layer_norm_kernel, arguments->tokens, NORM_THREADS, NORM_WARPS * sizeof(float2), stream, *arguments);
}

DPA_EXPORT int dpa_moments(const NormLaunch* arguments, void* stream) {
  dim3 blocks(arguments->partials, arguments->groups, arguments->images);
  return launch(moments_kernel, blocks, NORM_THREADS, NORM_WARPS * sizeof(float2), stream, *arguments);
}

DPA_EXPORT int dpa_norm(const NormLaunch* arguments, void* stream) {
  dim3 blocks(min((arguments->pixels + PASS_PIXELS - 1) / PASS_PIXELS, MAX_SLICES), arguments->groups,
              arguments->images);
  return launch(norm_kernel, blocks, NORM_THREADS, NORM_WARPS * sizeof(float2), stream, *arguments);
}
