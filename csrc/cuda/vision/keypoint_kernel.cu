// The keypoint head after its convolution: where each heatmap expects its feature to be, a linear layer and ReLU.
// A block takes one image, and a warp one heatmap or one output at a time.
#include "../math.cuh"

struct KeypointLaunch {
  const uint16_t* heatmaps;  // fp16 [image][row][column][channel]; channels past the keypoints are padding
  const float *weight, *bias;
  float* features;  // [image][feature]
  int images, rows, columns, channels, keypoints, outputs, feature_stride;
};

constexpr int KEYPOINT_WARPS = 32;

// From -1 at the first index to 1 at the last.
DEVICE float position(int index, int count) { return 2.0f * index / max(count - 1, 1) - 1; }

DEVICE float2 expected_position(const KeypointLaunch& launch, int keypoint) {
  const int lane = threadIdx.x % 32, pixels = launch.rows * launch.columns;
  const uint16_t* heatmap = launch.heatmaps + size_t(blockIdx.x) * pixels * launch.channels + keypoint;
  auto logit = [&](int pixel) { return unpack_halves(heatmap[pixel * launch.channels]).x; };
  float peak = logit(0);
  for (int pixel = lane; pixel < pixels; pixel += 32) peak = fmaxf(peak, logit(pixel));
  for (int distance = 16; distance; distance /= 2) peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, distance));
  float total = 0, x = 0, y = 0;
  for (int pixel = lane; pixel < pixels; pixel += 32) {
    const float attention = fast_exp2((logit(pixel) - peak) * 1.44269504f);
    total += attention;
    x += attention * position(pixel % launch.columns, launch.columns);
    y += attention * position(pixel / launch.columns, launch.rows);
  }
  total = warp_sum(total);
  return {warp_sum(x) / total, warp_sum(y) / total};
}

__global__ void __launch_bounds__(32 * KEYPOINT_WARPS) keypoint_kernel(const __grid_constant__ KeypointLaunch launch) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, size = 2 * launch.keypoints;
  float* points = reinterpret_cast<float*>(shared_memory());
  for (int keypoint = warp; keypoint < launch.keypoints; keypoint += KEYPOINT_WARPS) {
    const float2 point = expected_position(launch, keypoint);
    if (lane == 0) points[2 * keypoint] = point.x, points[2 * keypoint + 1] = point.y;
  }
  __syncthreads();
  for (int output = warp; output < launch.outputs; output += KEYPOINT_WARPS) {
    float sum = 0;
    for (int i = lane; i < size; i += 32) sum += launch.weight[output * size + i] * points[i];
    sum = warp_sum(sum) + launch.bias[output];
    if (lane == 0) launch.features[blockIdx.x * launch.feature_stride + output] = sum < 0 ? 0 : sum;  // keeps a NaN
  }
}

DPA_EXPORT int dpa_keypoint(const KeypointLaunch* arguments, void* stream) {
  const int shared_bytes = arguments->keypoints * sizeof(float2);
  return launch(keypoint_kernel, arguments->images, 32 * KEYPOINT_WARPS, shared_bytes, stream, *arguments);
}
