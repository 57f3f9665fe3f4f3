// Starts a chunk: the first sample is the starting noise, with the known values in their places.
#include "exchange.cuh"
#include "sampler.cuh"

struct BeginLaunch {
  Sampler sampler;
  uint2* input;  // the first stage's
};

__global__ void begin_kernel(const __grid_constant__ BeginLaunch launch) {
  const Sampler& sampler = launch.sampler;
  const int octet = blockIdx.x, lane = lane_index();  // a warp writes a patch
  const int channel = 8 * octet + 4 * half_in_patch() + lane / 8;
  const int row = 4 * (blockIdx.y * WARPS + warp_index()) + row_in_patch();
  float x = 0;
  if (row < sampler.horizon && channel < sampler.channels) {
    SampleValue value;
    value.load(sampler, 0, row, channel);
    x = value.store(sampler, sampler.noise[value.at], 0);
  }
  uint2 word = gather_word(x, tag_of(0));
  if (row < 4 * patches(sampler.horizon) && lane < 8)
    store_relaxed(launch.input + word_index(octet, half_in_patch(), row, sampler.horizon), word);
}

DPA_EXPORT int dpa_begin(const BeginLaunch* arguments, void* stream) {
  const Sampler& sampler = arguments->sampler;
  dim3 blocks((sampler.channels + 7) / 8, (8 * sampler.horizon + THREADS - 1) / THREADS);
  return launch(begin_kernel, blocks, THREADS, 0, stream, *arguments);
}
