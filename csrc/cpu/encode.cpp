// A camera's frames through preprocessing and the ResNet. Activations are (images * height * width, channels).
// dpa_ros/engine/cpu/encoder.py mirrors the structs, and owns all the memory that they point at.
#include <algorithm>

#include "../dpa.h"
#include "convolution.h"
#include "elementwise.h"
#include "winograd.h"

// Resizing and cropping along one axis: pixel i is the sum over j of weights[i][j] * frame[first[i] + j].
struct Resampling {
  const int* first;
  const float* weights;  // (size, taps)
  int size, taps, frame_size;
};

// A convolution, one way or the other, and its norm. BatchNorm is part of the convolution's own output. GroupNorm needs
// a whole image's sums first, so the convolution leaves them as they are, and a second pass finishes them in place.
struct Layer {
  const Convolution* direct;
  const Winograd* winograd;
  Epilogue output;
  int group_norm, pixels;  // of one image
};

struct MaxPool {
  const int* windows;  // (rows, POOL_TAPS): rows of the stem's output
  float* output;
  int rows;
};

struct Encoder {
  Resampling down, across;
  float scale[3], offset[3];  // from pixel values to the model's units
  float* pixels;              // (images, height + 2 * border, width + 2 * border, 3); the border stays zero
  Layer stem;
  MaxPool max_pool;
  const Layer* layers;
  float* scratch;  // for the widest Winograd layer, on every thread
  int layer_count, images, border;
};

namespace {

constexpr int GROUP = 16;  // channels of a GroupNorm group; every width is a multiple of it
constexpr int POOL_TAPS = 9;
constexpr int LINES_PER_ITEM = 16;

// Calls task(0) to task(count - 1) in batches, where one call is too little work to hand to a thread.
template <class Task>
void for_each_in_batches(Pool& pool, int count, int batch, const Task& task) {
  pool.for_each(divide_up(count, batch), [&](int item) {
    for (int index = item * batch; index < std::min(count, (item + 1) * batch); ++index) task(index);
  });
}

void preprocess_line(const Encoder& encoder, const uint8_t* frames, int line) {
  const Resampling &down = encoder.down, &across = encoder.across;
  const int image = line / down.size, y = line % down.size, border = encoder.border;
  const size_t frame_stride = 3 * across.frame_size, stride = 3 * (across.size + 2 * border);
  const uint8_t* top = frames + (image * down.frame_size + down.first[y]) * frame_stride;
  float* pixels = encoder.pixels + (image * (down.size + 2 * border) + border + y) * stride + 3 * border;
  for (int x = 0; x < across.size; ++x) {
    float colour[3] = {};
    for (int i = 0; i < down.taps; ++i) {
      for (int j = 0; j < across.taps; ++j) {
        const float weight = down.weights[y * down.taps + i] * across.weights[x * across.taps + j];
        for (int c = 0; c < 3; ++c) colour[c] += weight * top[i * frame_stride + 3 * (across.first[x] + j) + c];
      }
    }
    for (int c = 0; c < 3; ++c) pixels[3 * x + c] = colour[c] * encoder.scale[c] + encoder.offset[c];
  }
}

void normalise_group(const Epilogue& output, size_t first_row, size_t rows, int first_channel) {
  const int stride = output.channels;
  const size_t start = first_row * stride + first_channel;
  float mean[GROUP], gain[GROUP];
  group_statistics(output.values + start, rows, stride, GROUP, GROUP, mean, gain);
  for (int c = 0; c < GROUP; ++c) gain[c] *= output.scale[first_channel + c];

  static constexpr float NO_RESIDUAL[GROUP] = {};
  const float* shift = output.shift + first_channel;
  const float floor = output.relu ? 0 : -INFINITY;
  for (size_t row = 0; row < rows; ++row) {
    float* x = output.values + start + row * stride;
    const float* residual = output.residual ? output.residual + start + row * stride : NO_RESIDUAL;
#pragma omp simd
    for (int c = 0; c < GROUP; ++c) {
      const float y = (x[c] - mean[c]) * gain[c] + shift[c] + residual[c];
      x[c] = y < floor ? floor : y;
    }
  }
}

void run_layer(Pool& pool, const Encoder& encoder, const Layer& layer) {
  layer.winograd ? convolve(pool, *layer.winograd, encoder.scratch) : convolve(pool, layer.direct, 1);
  if (!layer.group_norm) return;
  const int groups = layer.output.channels / GROUP;
  pool.for_each(encoder.images * groups, [&](int item) {
    normalise_group(layer.output, item / groups * layer.pixels, layer.pixels, item % groups * GROUP);
  });
}

void pool_row(const Encoder& encoder, int row) {
  const size_t channels = encoder.stem.output.channels;
  float* __restrict largest = encoder.max_pool.output + row * channels;
  std::fill_n(largest, channels, -INFINITY);
  for (int tap = 0; tap < POOL_TAPS; ++tap) {
    const float* x = encoder.stem.output.values + encoder.max_pool.windows[row * POOL_TAPS + tap] * channels;
    for (size_t c = 0; c < channels; ++c) largest[c] = x[c] > largest[c] || std::isnan(x[c]) ? x[c] : largest[c];
  }
}

}  // namespace

// Leaves the result in the last layer's output. `frames` is (images, frame height, frame width, 3).
DPA_EXPORT void dpa_cpu_encode(Pool& pool, const Encoder& encoder, const uint8_t* frames) {
  for_each_in_batches(pool, encoder.images * encoder.down.size, LINES_PER_ITEM,
                      [&](int line) { preprocess_line(encoder, frames, line); });
  run_layer(pool, encoder, encoder.stem);
  for_each_in_batches(pool, encoder.max_pool.rows, BAND, [&](int row) { pool_row(encoder, row); });
  for (int index = 0; index < encoder.layer_count; ++index) run_layer(pool, encoder, encoder.layers[index]);
}
