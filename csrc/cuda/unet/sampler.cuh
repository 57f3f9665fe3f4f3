// The scheduler's step for one value of the sample, with inpainting, committed actions and the guide.
// It mirrors `denoise` in model/diffusion_policy.py. Loading is apart from storing, so that it can be done early.
#pragma once
#include "stage.h"

// One value of the sample on its way into a step.
struct SampleValue {
  int at = -1, action_at = -1;
  bool is_known = false;
  float known = 0, action_scale = 0, action_offset = 0;

  // `step` may be the step count: then the value is a result.
  DEVICE void load(const Sampler& sampler, int step, int row, int channel) {
    at = row * sampler.channels + channel;
    if (channel >= sampler.action_dim) {
      is_known = row < sampler.inpainted_rows;
      if (is_known) known = sampler.features[at - (row + 1) * sampler.action_dim];
      return;
    }
    action_at = row * sampler.action_dim + channel;
    action_scale = sampler.action_scale[channel], action_offset = sampler.action_offset[channel];
    is_known = unsigned(row - sampler.first_action) < unsigned(*sampler.committed_count);
    if (!is_known) return;
    known = sampler.committed[action_at - sampler.first_action * sampler.action_dim];
    if (step < sampler.step_count)
      known = sampler.steps[step].known_signal * known + sampler.steps[step].known_noise * sampler.noise[at];
  }

  // Stores x, or the known value in its place, and returns what it stored.
  DEVICE float store(const Sampler& sampler, float x, float clean) const {
    if (is_known) x = known;
    sampler.sample[at] = x;
    sampler.clean[at] = clean;
    if (action_at >= 0) sampler.actions[action_at] = x * action_scale + action_offset;
    return x;
  }
};

// One value's step, with everything but the denoiser's output.
struct SampleStep {
  SampleValue next;
  StepCoefficients coefficients = {};
  float x = 0, previous_clean = 0, noise = 0, guide = 0, guide_weight = 0;

  DEVICE void load(const Sampler& sampler, int step, int row, int channel) {
    const int at = row * sampler.channels + channel;
    coefficients = sampler.steps[step];
    x = sampler.sample[at], previous_clean = sampler.clean[at];
    if (step + 1 < sampler.noise_count)
      noise = sampler.noise[size_t(step + 1) * sampler.horizon * sampler.channels + at];
    if (channel < sampler.action_dim) {
      guide = sampler.guide[row * sampler.action_dim + channel];
      guide_weight = sampler.guide_weights[step * sampler.horizon + row];
    }
    next.load(sampler, step + 1, row, channel);
  }

  DEVICE bool is_loaded() const { return next.at >= 0; }

  // Takes the denoiser's output, and returns the next step's input. `deferred` is RK4's sum, at the end of its step.
  DEVICE float apply(const Sampler& sampler, float y, float deferred = 0) const {
    float clean = clean_estimate(coefficients, x, y);
    float value = next_sample(coefficients, x, y, clean, previous_clean, noise) + deferred;
    if (guide_weight != 0) value += guide_weight * (guide - clean);
    return next.store(sampler, value, clean);
  }
};
