// From the warps' products to a stage's published output. `load` asks for all else that `run` needs, ahead of the wait
// for the input.
#pragma once
#include "../unet/sampler.cuh"
#include "linear.h"

// The tanh form, as x times a sigmoid.
DEVICE float gelu(float x) {
  return x * fast_reciprocal(1 + fast_exp2(x * fmaf(x * x, 0.044715f, 1) * (-2 * 0.79788456f * LOG2_E)));
}

// Adds up the warps' products in a fixed order, so that the bits are the same each time.
template <class Value>
DEVICE Value add_products(Value sum, const Value* products, int panels) {
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++)
    if (warp < panels) sum = sum + products[warp * TILE * TILE * sizeof(float) / sizeof(Value)];
  return sum;
}

// A thread has one word, of up to ROUND_TILES tiles.
struct LayerEpilogue {
  uint2* to;
  int at;
  float4 bias, factors, residual;  // the factors are the gate or the rotation

  DEVICE void load(const TransformerLaunch& launch, const Linear& stage, Job job, int first_tile, int end_tile) {
    const int tile = first_tile + threadIdx.x / 64, row = threadIdx.x / 4 % TILE, word = 4 * tile + threadIdx.x % 4;
    to = nullptr, factors = {1, 1, 1, 1};
    if (tile >= end_tile) return;
    to = launch.tensor(stage.output, job.step) + word_of(job.m_tile, row, 4 * word, TILE * stage.n_tiles);
    at = (TILE * job.m_tile + row) * 4 * stage.n_tiles + word;
    bias = load_read_only(stage.bias + word);
    if (stage.rotation) factors = load_read_only(stage.rotation + at);
    if (stage.gate.values) factors = load_read_only(stage.gate.at(job.step) + word);
    if (stage.stream) residual = stage.residual.at(job.step)[at];
  }

  DEVICE void run(const TransformerLaunch& launch, const Linear& stage, Job job, const Scratch& scratch) const {
    if (!to) return;
    float4 y = add_products(bias, scratch.products[threadIdx.x / 64][0] + threadIdx.x % 64, stage.panels);
    const float4 f = factors;
    if (stage.stream)
      stage.stream[at] = y = residual + f * y;
    else if (stage.has_gelu)
      y = {gelu(y.x), gelu(y.y), gelu(y.z), gelu(y.w)};
    else if (stage.rotation)
      y = {y.x * f.x - y.y * f.y, y.y * f.x + y.x * f.y, y.z * f.z - y.w * f.w, y.w * f.z + y.z * f.w};
    store_relaxed(to, pack_word(y, launch.tag(job.step)));
  }
};

// The last stage's, which gives the next step its sample. A job is one tile, and a thread has one value of it.
struct SamplerEpilogue {
  SampleStep step;
  float bias, deferred_sum;

  static DEVICE int row(const TransformerLaunch& launch, Job job) {
    return TILE * job.m_tile + threadIdx.x / TILE - launch.first_row;
  }
  static DEVICE int channel(Job job) { return TILE * job.n_tile + threadIdx.x % TILE; }
  static DEVICE bool has_value(const TransformerLaunch& launch, Job job) {
    const Sampler& sampler = launch.chunk.sampler;
    return unsigned(row(launch, job)) < unsigned(sampler.horizon) && channel(job) < sampler.channels;
  }

  static DEVICE void publish(const TransformerLaunch& launch, const Linear& stage, Job job, int step, float x) {
    auto across = [&](int distance) { return __shfl_xor_sync(ALL_LANES, x, distance); };
    const uint2 word = pack_word({x, across(1), across(2), across(3)}, launch.tag(step));
    const int at = word_of(job.m_tile, threadIdx.x / TILE, channel(job), TILE * stage.n_tiles);
    if (threadIdx.x % 4 == 0) store_relaxed(launch.tensor(stage.output, step) + at, word);
  }

  // The first sample is the starting noise, with the known values in their places.
  static DEVICE void begin(const TransformerLaunch& launch, const Linear& stage, Job job) {
    const Sampler& sampler = launch.chunk.sampler;
    float x = 0;
    if (has_value(launch, job)) {
      SampleValue value;
      value.load(sampler, 0, row(launch, job), channel(job));
      x = value.store(sampler, sampler.noise[value.at], 0);
    }
    publish(launch, stage, job, 0, x);
  }

  DEVICE void load(const TransformerLaunch& launch, const Linear& stage, Job job, int, int) {
    if (!has_value(launch, job)) return;
    step.load(launch.chunk.sampler, job.step, row(launch, job), channel(job));
    bias = reinterpret_cast<const float*>(stage.bias)[channel(job)];
    deferred_sum = job.step % launch.deferred_count ? launch.deferred_sums[step.next.at] : 0;
  }

  DEVICE void run(const TransformerLaunch& launch, const Linear& stage, Job job, const Scratch& scratch) const {
    float x = 0;
    if (step.is_loaded()) {
      const float y = add_products(bias, reinterpret_cast<const float*>(scratch.products) + threadIdx.x, stage.panels);
      const int call = job.step % launch.deferred_count;
      const float sum = launch.deferred_sums[step.next.at] = deferred_sum + launch.deferred[call] * y;
      x = step.apply(launch.chunk.sampler, y, call + 1 == launch.deferred_count ? sum : 0);
    }
    publish(launch, stage, job, job.step + 1, x);
  }
};
