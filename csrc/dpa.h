// What the CUDA and the CPU kernels share: the sampler's step. Python mirrors these structs with ctypes.
#pragma once

#ifdef __CUDACC__
#define DPA_INLINE __host__ __device__ __forceinline__
#else
#define DPA_INLINE inline
#endif
#define DPA_EXPORT extern "C" __attribute__((visibility("default")))

constexpr float NORM_EPSILON = 1e-5f;

// One row of the table that model/schedule.py makes; every sampler is this one formula.
struct StepCoefficients {
  float clean_x, clean_y, clip;
  float next_x, next_y, next_clean, next_previous, next_noise;
  float known_signal, known_noise;
};

// The estimate of the noise-free sample from the sample x and the UNet's output y. A NaN stays one, so that
// the node sees it; fminf and fmaxf would turn it into a plausible action.
DPA_INLINE float clean_estimate(const StepCoefficients& step, float x, float y) {
  float clean = step.clean_x * x + step.clean_y * y;
  return clean > step.clip ? step.clip : clean < -step.clip ? -step.clip : clean;
}

DPA_INLINE float next_sample(const StepCoefficients& step, float x, float y, float clean, float previous, float noise) {
  return step.next_x * x + step.next_y * y + step.next_clean * clean + step.next_previous * previous +
         step.next_noise * noise;
}
