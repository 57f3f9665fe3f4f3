// The scheduler's step for one value of the sample, with inpainting and committed actions.
// It mirrors `denoise` in model/diffusion_policy.py.
#pragma once
#include "stage.h"

// One value of the sample on its way into a step. All loads are issued before any is used, so they overlap.
struct SampleValue {
  int at, action_at, committed_count;
  bool is_action, is_inpainted;
  float known, start, known_signal, known_noise, action_scale, action_offset;

  // `step` may be the step count: then the value is a result.
  DEVICE SampleValue(const Sampler& sampler, int step, int row, int channel) {
    at = row * sampler.channels + channel;
    action_at = (row - sampler.first_action) * sampler.action_dim + channel;
    is_action = channel < sampler.action_dim;
    is_inpainted = !is_action && row < sampler.inpainted_rows;
    committed_count = *sampler.committed_count;
    start = sampler.noise[at];
    known = 0, known_signal = 1, known_noise = 0, action_scale = 0, action_offset = 0;
    if (is_inpainted) known = sampler.features[at - (row + 1) * sampler.action_dim];
    if (is_action && row >= sampler.first_action) known = sampler.committed[action_at];
    if (is_action) action_scale = sampler.action_scale[channel], action_offset = sampler.action_offset[channel];
    if (step < sampler.step_count)
      known_signal = sampler.steps[step].known_signal, known_noise = sampler.steps[step].known_noise;
  }

  // Stores x, or the known value in its place, and returns what it stored.
  DEVICE float store(const Sampler& sampler, int row, float x, float clean) const {
    if (is_inpainted) x = known;
    if (is_action && unsigned(row - sampler.first_action) < unsigned(committed_count))
      x = known_signal * known + known_noise * start;
    sampler.sample[at] = x;
    sampler.clean[at] = clean;
    if (is_action) sampler.actions[action_at + sampler.first_action * sampler.action_dim] = x * action_scale + action_offset;
    return x;
  }
};

// Takes the UNet's output y of this step, and returns the next step's input.
DEVICE float advance_sample(const Sampler& sampler, int step, int row, int channel, float y) {
  SampleValue value(sampler, step + 1, row, channel);
  StepCoefficients coefficients = sampler.steps[step];
  float x = sampler.sample[value.at], previous = sampler.clean[value.at], noise = 0;
  if (step + 1 < sampler.noise_count)
    noise = sampler.noise[size_t(step + 1) * sampler.horizon * sampler.channels + value.at];
  float clean = clean_estimate(coefficients, x, y);
  return value.store(sampler, row, next_sample(coefficients, x, y, clean, previous, noise), clean);
}
