#include "convolution.h"

#include <algorithm>
#include <cstring>

namespace {

constexpr int VECTORS = PANEL / LANES;
constexpr int BLOCK = 64;             // input channels whose weights stay in L1 while every tile passes over them
constexpr int PREFETCH_BYTES = 4096;  // how far ahead of the arithmetic the weights are asked for
// Widening competes with multiplying for the vector units, so with this many tiles a block is widened once for all.
constexpr int TILES_WORTH_WIDENING = 4;

using Sums = Vector[VECTORS];  // one row of a panel

Vector load(const Half* weights) { return widen(weights); }
Vector load(const float* weights) { return *reinterpret_cast<const Vector*>(weights); }

// The inputs that a block of weights multiplies.
struct Block {
  const float* input;
  int channels;
  // Each tile prefetches its share of the coming weights, so that memory is kept busy evenly and not in bursts.
  uintptr_t prefetch;
  int prefetch_step;
};

// The inner loop. ROWS x PANEL sums stay in registers, and each weight is loaded once for all ROWS.
// `rows` picks the instance, since registers cannot be indexed at run time.
template <int ROWS, class Weight>
void accumulate_tile(const Weight* weights, Block& block, const Link* links, int rows, Sums* band) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return accumulate_tile<ROWS - 1>(weights, block, links, rows, band);
  }
  const float* inputs[ROWS];
  Vector sums[ROWS][VECTORS];
#pragma GCC unroll 8
  for (int row = 0; row < ROWS; ++row) {
    inputs[row] = block.input + links[row].input;
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; ++v) sums[row][v] = band[links[row].output][v];
  }
  for (int channel = 0; channel < block.channels; ++channel) {
    __builtin_prefetch(reinterpret_cast<const void*>(block.prefetch));
    block.prefetch += block.prefetch_step;
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; ++v) {
      const Vector weight = load(weights + channel * PANEL + v * LANES);
#pragma GCC unroll 8
      for (int row = 0; row < ROWS; ++row) {
        sums[row][v] = multiply_add(splat(inputs[row][channel]), weight, sums[row][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < ROWS; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; ++v) band[links[row].output][v] = sums[row][v];
  }
}

void accumulate_tap(const Convolution& layer, const Half* weights, const Link* links, int count, Sums* band) {
  const int tiles = divide_up(count, TILE_ROWS);
  const int rows = count / tiles, longer_tiles = count % tiles;  // even tiles: 2 + 2 rows are faster than 3 + 1
  const int prefetch_step = divide_up(PANEL * sizeof(Half), tiles);
  for (int first = 0; first < layer.inputs; first += BLOCK) {
    const Half* start = weights + first * PANEL;
    Block block{layer.input + first, std::min(BLOCK, layer.inputs - first),
                reinterpret_cast<uintptr_t>(start) + PREFETCH_BYTES, prefetch_step};
    auto accumulate_tiles = [&](const auto* block_weights) {
      for (int tile = 0; tile < tiles; ++tile) {
        const Link* tile_links = links + tile * rows + std::min(tile, longer_tiles);
        accumulate_tile<TILE_ROWS>(block_weights, block, tile_links, rows + (tile < longer_tiles), band);
      }
    };
    if (tiles < TILES_WORTH_WIDENING) {
      accumulate_tiles(start);
    } else {
      Vector widened[BLOCK * VECTORS];
      for (int v = 0; v < block.channels * VECTORS; ++v) widened[v] = widen(start + v * LANES);
      accumulate_tiles(reinterpret_cast<const float*>(widened));
    }
  }
}

// One item of work: a band of rows by a panel of channels. It reads the panel's weights once, front to back.
void compute_item(const Convolution& layer, int item) {
  const int bands = divide_up(layer.rows, BAND), panel = item / bands, band = item % bands;
  const int rows = std::min(BAND, layer.rows - band * BAND), channels = std::min(PANEL, layer.outputs - panel * PANEL);

  Sums sums[BAND];
  for (int row = 0; row < rows; ++row) std::memcpy(sums[row], layer.bias + panel * PANEL, sizeof(Sums));
  for (int tap = 0; tap < layer.taps; ++tap) {
    const int* starts = layer.link_starts + band * layer.taps + tap;
    const Half* weights = layer.weights + (size_t(panel) * layer.taps + tap) * layer.inputs * PANEL;
    if (starts[1] > starts[0]) accumulate_tap(layer, weights, layer.links + starts[0], starts[1] - starts[0], sums);
  }
  float* output = layer.output + size_t(band) * BAND * layer.outputs + panel * PANEL;
  for (int row = 0; row < rows; ++row) std::memcpy(output + row * layer.outputs, sums[row], channels * sizeof(float));
}

int count_items(const Convolution& layer) { return divide_up(layer.rows, BAND) * divide_up(layer.outputs, PANEL); }

}  // namespace

void convolve(Pool& pool, const Convolution* layers, int count) {
  int items = 0;
  for (int index = 0; index < count; ++index) items += count_items(layers[index]);
  pool.for_each(items, [layers](int item) {
    const Convolution* layer = layers;
    while (item >= count_items(*layer)) item -= count_items(*layer++);
    compute_item(*layer, item);
  });
}
