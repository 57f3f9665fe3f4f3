// A stage's epilogue: adds up the warps' products into the convolution's output, and publishes it.
//
// The mainloop knows only convolutions of stride 1. A strided one keeps every second row of that. A transposed one is
// a convolution with twice the octets, of which one makes the even rows and the next the odd ones.
#pragma once
#include "../math.cuh"
#include "exchange.cuh"
#include "sampler.cuh"

// Products are fp32 [octet][row][warp][8], and a shortcut's octets follow the output's. The padding, after each row
// and each quarter of the window, puts the rows that are written or read together in different banks.
constexpr int PRODUCT_PITCH = WARPS * 8 + 8;

DEVICE int product_index(int octet, int row, int window_rows) {
  const int quarter = row >> (window_rows >= 64 ? 4 : window_rows >= 32 ? 3 : 2);
  return (octet * window_rows + row) * PRODUCT_PITCH + 32 * octet + 8 * quarter;
}

// One epilogue warp's share of a job. All that it can work out and load before the products are there, it
// does, because every instruction after that delays the next stage.
//
// A lane makes one word at a time, and keeps to its channels from row to row. The last stage is compiled apart: there
// a lane takes one value through the sampler's step, and the tile is one patch.
template <int EPILOGUE_WARPS, bool IS_LAST>
class Epilogue {
  const Sampler& sampler;
  const float* products;
  uint32_t tag;
  int row, end_row, row_step, rows, product_row, product_step, window_rows;
  float4 scale, bias;
  const float* from;
  uint2 *word_to, *moments_to;
  SampleStep sample;

 public:
  DEVICE Epilogue(const Sampler& sampler, const Stage& stage, const float* all_products, Job job, int warp)
      : sampler(sampler), tag(tag_of(job.step + IS_LAST)), rows(stage.output_rows), window_rows(stage.window_rows) {
    // The warps' patches lie side by side across the tile, and then across its shortcut.
    const int patch = IS_LAST ? warp : 4 * warp + lane_index() / 8, half = half_in_patch();
    const int across = stage.tile_octets << stage.multiplies_shortcut, across_shift = __ffs(across) - 1;
    const int tile_row = 4 * (patch >> across_shift) + row_in_patch(), tile_octet = patch & (stage.tile_octets - 1);
    const bool is_shortcut = patch & (across - stage.tile_octets);
    const int octet = job.n_tile * stage.tile_octets + tile_octet, first_row = job.m_tile * stage.tile_rows;
    row = first_row + tile_row, row_step = 4 * (4 * EPILOGUE_WARPS >> across_shift);
    end_row = octet < stage.output_octets ? min(first_row + stage.tile_rows, 4 * patches(rows)) : 0;

    const int phases = stage.is_transposed;
    const int product_octet = (is_shortcut ? stage.product_octets : 0) + (tile_octet << phases) + (tile_row & phases);
    products = all_products + product_index(product_octet, 0, window_rows) + 4 * half;
    product_row = (is_shortcut ? stage.shortcut_margin : stage.margin) + (tile_row * stage.stride >> phases);
    product_step = row_step * stage.stride >> phases;
    const float4* affine = stage.affines + 8 * octet + 4 * is_shortcut + half;
    scale = load_read_only(affine), bias = load_read_only(affine + 2);

    const int word = word_index(octet, half, row, rows);
    word_to = (is_shortcut ? stage.shortcut : stage.output) + word;
    moments_to = word % 8 == 0 && stage.moments && !is_shortcut ? stage.moments + word / 8 : nullptr;
    if (IS_LAST) {
      const int channel = 8 * octet + 4 * half + lane_index() / 8;
      products += lane_index() / 8;
      if (row < min(end_row, rows) && channel < sampler.channels) sample.load(sampler, job.step, row, channel);
    }
    find_products();
  }

  DEVICE void run() {
    if (IS_LAST) return publish_sample();
    publish();
    while (__any_sync(ALL_LANES, (row += row_step) < end_row)) {
      product_row += product_step, word_to += 2 * row_step, moments_to += moments_to ? row_step / 4 : 0;
      find_products(), publish();
    }
  }

 private:
  // Rows that pad the tensor or lie past the tile get any products that there are.
  DEVICE void find_products() { from = products + product_index(0, min(product_row, window_rows - 1), window_rows); }

  // The order is fixed, so the bits never change.
  template <class Value>
  DEVICE Value sum_of_warps() const {
    auto warp = [&](int which) { return *reinterpret_cast<const Value*>(from + 8 * which); };
    static_assert(WARPS == 8);
    return ((warp(0) + warp(1)) + (warp(2) + warp(3))) + ((warp(4) + warp(5)) + (warp(6) + warp(7)));
  }

  DEVICE void publish() const {
    const float4 sum = sum_of_warps<float4>();
    const float4 v = {fmaf(sum.x, scale.x, bias.x), fmaf(sum.y, scale.y, bias.y), fmaf(sum.z, scale.z, bias.z),
                      fmaf(sum.w, scale.w, bias.w)};
    if (row < end_row) store_relaxed(word_to, pack_word(v, tag));
    const float total = warp_sum<8>(row < rows ? (v.x + v.y) + (v.z + v.w) : 0);
    const float squares = warp_sum<8>(row < rows ? (v.x * v.x + v.y * v.y) + (v.z * v.z + v.w * v.w) : 0);
    if (row < end_row && moments_to) store_relaxed(moments_to, tag_floats({total, squares}, tag));
  }

  DEVICE void publish_sample() const {
    const int lane = lane_index();  // the last stage is never int8, so it has no scale
    const float y = sum_of_warps<float>() + (lane < 16 ? (lane < 8 ? bias.x : bias.y) : (lane < 24 ? bias.z : bias.w));
    const uint2 word = gather_word(sample.is_loaded() ? sample.apply(sampler, y) : 0, tag);
    if (row < end_row && lane < 8) store_relaxed(word_to, word);
  }
};
