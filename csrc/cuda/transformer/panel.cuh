// A panel is 16 rows by 64 channels of fp16, and a warp holds one in 16 registers a lane. Tokens, queries, keys, values
// and weights are all cut into panels, so one product serves them all.
//
// In memory a panel is [32 channels][row][channel], and a tensor is [16 rows][64 channels][panel]. Lane 4g + q holds
// channels 8q to 8q + 7 of each 32, for rows g and g + 8. So each of its four loads joins the warp's in 512 bytes.
#pragma once
#include "../math.cuh"
#include "../unet/exchange.cuh"

constexpr int TILE = 16, K_STEPS = 4, PANEL_WORDS = 256;

struct Panel {
  uint2 words[4][2] = {};  // left unset, a panel that is loaded only sometimes would keep its registers for ever

  DEVICE uint2& top(int k_step) { return words[k_step & 2][k_step & 1]; }
  DEVICE uint2& bottom(int k_step) { return words[k_step | 1][k_step & 1]; }
};

// 16 by 16 sums. Lane 4g + q holds columns 2q and 2q + 1 of the left half and of the right, for rows g and g + 8.
struct Tile {
  float4 left = {}, right = {};

  DEVICE float4 top() const { return {left.x, left.y, right.x, right.y}; }
  DEVICE float4 bottom() const { return {left.z, left.w, right.z, right.w}; }

  // Adds a times the transpose of b.
  DEVICE void add_product(Panel& a, Panel& b) {
#pragma unroll
    for (int k = 0; k < K_STEPS; k++)
      mma(left, a.top(k), a.bottom(k), b.top(k)), mma(right, a.top(k), a.bottom(k), b.bottom(k));
  }

  DEVICE void scale_rows(float top, float bottom) {
    left = left * float4{top, top, bottom, bottom}, right = right * float4{top, top, bottom, bottom};
  }
};

DEVICE uint2 to_word(float4 v) { return {pack_halves(v.x, v.y), pack_halves(v.z, v.w)}; }

DEVICE float4 from_word(uint2 word) {
  const float2 low = unpack_halves(word.x), high = unpack_halves(word.y);
  return {low.x, low.y, high.x, high.y};
}

// The word of a tensor that holds four channels of a row.
DEVICE int word_of(int m_tile, int row, int channel, int channels) {
  return 4 * (m_tile * channels + (channel & ~31)) + 8 * row + channel % 32 / 4;
}

// Loads the panels whose bits are in `wanted`. Those in `awaited` too come from other blocks, and are asked for again
// until they have this step's tag. All are on their way at once, so that they share one trip to L2.
template <int COUNT, class Address>
DEVICE void fetch(const Chunk& chunk, Panel (&panels)[COUNT], Address address, uint32_t wanted, uint32_t awaited,
                  uint32_t tag) {
  auto ask = [&] {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (wanted >> i & 1)
#pragma unroll
        for (int j = 0; j < 4; j++) load_relaxed(panels[i].words[j], address(i) + 64 * j + 2 * lane_index());
  };
  auto is_missing = [&] {
    wanted &= awaited;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (wanted >> i & 1) wanted ^= !staleness(panels[i].words, tag) << i;
    return wanted != 0;
  };
  ask();
  poll(chunk, is_missing, ask);
}
