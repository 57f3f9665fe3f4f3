// All of a chunk's FiLM vectors: film[step] = table[step] + weight * mish(conditioning).
// The product is the same for every step, so the linear layers' weights are read once a chunk.
#include "../math.cuh"

struct FilmLaunch {
  const uint4* weight;         // fp16 [size][8 * conditioning_octets]
  const float4* conditioning;  // padded with zeros to whole octets
  const float* table;          // [steps][size]
  float* film;
  int size, steps, conditioning_octets;  // size is a multiple of BLOCK_ROWS
  bool has_silu;                         // in place of Mish, for a diffusion transformer's modulations
};

constexpr int WARP_ROWS = 4, BLOCK_ROWS = 32, FILM_THREADS = 32 * BLOCK_ROWS / WARP_ROWS;

DEVICE float dot(uint32_t weights, float low, float high) {
  float2 pair = unpack_halves(weights);
  return pair.x * low + pair.y * high;
}

__global__ void film_kernel(const __grid_constant__ FilmLaunch launch) {
  float* products = reinterpret_cast<float*>(shared_memory());
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_row = blockIdx.x * BLOCK_ROWS;
  float sums[WARP_ROWS] = {};
  for (int octet = lane; octet < launch.conditioning_octets; octet += 32) {
    uint4 weights[WARP_ROWS];
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++)
      weights[i] =
          load_streaming(launch.weight + size_t(first_row + warp * WARP_ROWS + i) * launch.conditioning_octets + octet);
    float4 a = launch.conditioning[2 * octet], b = launch.conditioning[2 * octet + 1];
    auto active = [&](float x) { return launch.has_silu ? silu(x) : mish(x); };
    a = {active(a.x), active(a.y), active(a.z), active(a.w)};
    b = {active(b.x), active(b.y), active(b.z), active(b.w)};
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
      uint4 w = weights[i];
      sums[i] += dot(w.x, a.x, a.y) + dot(w.y, a.z, a.w) + dot(w.z, b.x, b.y) + dot(w.w, b.z, b.w);
    }
  }
#pragma unroll
  for (int i = 0; i < WARP_ROWS; i++) {
    float product = warp_sum(sums[i]);
    if (lane == 0) products[warp * WARP_ROWS + i] = product;
  }
  __syncthreads();
  for (int step = warp; step < launch.steps; step += FILM_THREADS / 32) {
    size_t at = size_t(step) * launch.size + first_row + lane;
    launch.film[at] = launch.table[at] + products[lane];
  }
}

DPA_EXPORT int dpa_film(const FilmLaunch* arguments, void* stream) {
  return launch(film_kernel, dim3(arguments->size / BLOCK_ROWS), FILM_THREADS, BLOCK_ROWS * sizeof(float), stream,
                *arguments);
}
