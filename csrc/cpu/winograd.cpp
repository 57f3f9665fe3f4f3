#include "winograd.h"

#include "../dpa.h"

namespace {

// Patches that are computed together. More would use each weight more often, but push their points out of L2.
constexpr int BATCH = 24;
constexpr int ROW = BLOCK + ROW_GAP;  // one block of one patch at one point

// Scratch holds a batch's transformed inputs, (POINTS, blocks, BATCH, ROW), in the order that they are multiplied,
// and then one panel's sums, (POINTS, BATCH + 1, PANEL). A transform touches all 36 points at once, so each point is
// padded: at a multiple of 4 KB apart they would evict each other from one set of the cache.
constexpr int point_size(int inputs) { return divide_up(inputs, BLOCK) * BATCH * ROW + ROW_GAP; }
using PointSums = Sums[BATCH + 1];

struct Patch {
  int image, top, left;
};

// Bt d, along one axis, for the points 0, 1, -1, 2, -2 and infinity.
inline void to_points(const Vector (&d)[WINDOW], Vector* points, size_t stride) {
  const Vector even1 = d[4] - 4.0f * d[2], odd1 = d[3] - 4.0f * d[1], even2 = d[4] - d[2], odd2 = d[3] - d[1];
  points[0] = even2 + 4.0f * (d[0] - d[2]);
  points[stride] = even1 + odd1;
  points[2 * stride] = even1 - odd1;
  points[3 * stride] = even2 + 2.0f * odd2;
  points[4 * stride] = even2 - 2.0f * odd2;
  points[5 * stride] = d[5] - d[3] - 4.0f * odd2;
}

// At m, along one axis.
inline void to_pixels(const Vector (&m)[WINDOW], Vector* pixels, size_t stride) {
  const Vector even1 = m[1] + m[2], odd1 = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
  pixels[0] = m[0] + even1 + even2;
  pixels[stride] = odd1 + 2.0f * odd2;
  pixels[2 * stride] = even1 + 4.0f * even2;
  pixels[3 * stride] = odd1 + 8.0f * odd2 + m[5];
}

// Bt d B for one block of one patch's channels.
void transform_input(const Winograd& layer, Patch patch, int first, float* points) {
  static constexpr float PADDING[BLOCK] = {};
  const float* pixels[WINDOW][WINDOW];
  for (int i = 0, y = patch.top - 1; i < WINDOW; ++i, ++y) {
    for (int j = 0, x = patch.left - 1; j < WINDOW; ++j, ++x) {
      const bool inside = 0 <= y && y < layer.height && 0 <= x && x < layer.width;
      const size_t row = (patch.image * layer.height + y) * layer.width + x;
      pixels[i][j] = inside ? layer.input + row * layer.inputs + first : PADDING;
    }
  }
  const size_t stride = point_size(layer.inputs) / LANES;
  for (int c = 0, channels = std::min(BLOCK, layer.inputs - first); c < channels; c += LANES) {
    Vector across[WINDOW][WINDOW];  // transposed, so that the second pass reads rows too
    unrolled<WINDOW>([&](int i) {
      Vector line[WINDOW];
      unrolled<WINDOW>([&](int j) { line[j] = load(pixels[i][j] + c); });
      to_points(line, &across[0][i], WINDOW);
    });
    Vector* column = reinterpret_cast<Vector*>(points + c);
    unrolled<WINDOW>([&](int j) { to_points(across[j], column + j * stride, WINDOW * stride); });
  }
}

// At m A for one panel of the batch's patch `index`, and the pixels of it that lie in the image.
void transform_output(const Winograd& layer, Patch patch, int panel, const PointSums* sums, int index) {
  Sums pixels[PATCH][PATCH];
  for (int v = 0; v < VECTORS; ++v) {
    Vector across[PATCH][WINDOW];
    unrolled<WINDOW>([&](int i) {
      Vector line[WINDOW];
      unrolled<WINDOW>([&](int j) { line[j] = sums[i * WINDOW + j][index][v]; });
      to_pixels(line, &across[0][i], WINDOW);
    });
    unrolled<PATCH>([&](int j) { to_pixels(across[j], &pixels[0][j][v], PATCH * VECTORS); });
  }
  const Epilogue output = layer.output;  // a copy, which the stores cannot change
  for (int i = 0; i < std::min(PATCH, layer.height - patch.top); ++i) {
    const size_t row = (patch.image * layer.height + patch.top + i) * layer.width + patch.left;
    for (int j = 0; j < std::min(PATCH, layer.width - patch.left); ++j) {
      write_output(output, row + j, panel, pixels[i][j]);
    }
  }
}

struct Range {
  int first, end;
};

// One of `parts` nearly equal parts of `count`.
Range part_of(int count, int part, int parts) {
  return {int(int64_t(count) * part / parts), int(int64_t(count) * (part + 1) / parts)};
}

// From pixels to pixels, with nothing between them leaving the cache.
void compute_batch(const Winograd& layer, Range batch, Range panels, float* scratch) {
  const int down = divide_up(layer.height, PATCH), across = divide_up(layer.width, PATCH);
  const int count = batch.end - batch.first, stride = point_size(layer.inputs);
  PointSums* sums = reinterpret_cast<PointSums*>(scratch + POINTS * stride);
  Patch patches[BATCH];
  Link links[BATCH];
  for (int index = 0, patch = batch.first; index < count; ++index, ++patch) {
    patches[index] = {patch / across / down, patch / across % down * PATCH, patch % across * PATCH};
    links[index] = {index * ROW, index};
    for (int first = 0; first < layer.inputs; first += BLOCK) {
      transform_input(layer, patches[index], first, scratch + (first / BLOCK * BATCH + index) * ROW);
    }
  }
  for (int panel = panels.first; panel < panels.end; ++panel) {
    for (int point = 0; point < POINTS; ++point) {
      const float* weights = layer.weights + (size_t(panel) * POINTS + point) * layer.inputs * PANEL;
      std::memset(sums[point], 0, count * sizeof(Sums));
      for (int first = 0; first < layer.inputs; first += BLOCK) {
        accumulate_block(weights + first * PANEL, scratch + point * stride + first / BLOCK * BATCH * ROW,
                         std::min(BLOCK, layer.inputs - first), links, count, sums[point]);
      }
    }
    for (int index = 0; index < count; ++index) transform_output(layer, patches[index], panel, sums, index);
  }
}

}  // namespace

size_t winograd_scratch_size(int inputs) { return POINTS * (point_size(inputs) + sizeof(PointSums) / sizeof(float)); }

DPA_EXPORT size_t dpa_cpu_winograd_scratch_size(int inputs) { return winograd_scratch_size(inputs); }

void convolve(Pool& pool, const Winograd& layer, float* scratch) {
  const int patches = layer.images * divide_up(layer.height, PATCH) * divide_up(layer.width, PATCH);
  const int batches = divide_up(patches, BATCH), panels = divide_up(layer.output.channels, PANEL);
  // Where batches are too few to keep every thread busy, threads share one by panels, and each transforms its input.
  const int shares = std::min(panels, divide_up(2 * pool.threads() - 1, batches));
  pool.for_each(batches * shares, [&](int item) {
    compute_batch(layer, part_of(patches, item % batches, batches), part_of(panels, item / batches, shares),
                  scratch + Pool::thread_index() * winograd_scratch_size(layer.inputs));
  });
}
