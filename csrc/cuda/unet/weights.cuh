// Weights on their way to the tensor core. They travel in packets, of one weight tile of fp16 or two of int8.
#pragma once
#include "stage.h"

// A lane's eight int8 weights, each stored as its value + 128, as fp16. They stay whole numbers, which fp16 holds
// exactly; each output channel's scale is applied once, to its sum, in the epilogue.
//
// Conversion instructions are slow, so this uses none. From 1024 to 2047 fp16 counts in ones: the bits 0x64NN mean
// 1024 + NN. One permute therefore makes two fp16 of two bytes, and one subtraction removes 1024 + 128 from both.
DEVICE uint4 widen_int8(uint2 bytes) {
  constexpr uint32_t HIGH_BYTES = 0x64646464, FIRST_PAIR = 0x4140, SECOND_PAIR = 0x4342, OFFSETS = 0x64806480;
  auto pair = [](uint32_t four, uint32_t which) {
    return subtract_halves(__byte_perm(four, HIGH_BYTES, which), OFFSETS);
  };
  return {pair(bytes.x, FIRST_PAIR), pair(bytes.x, SECOND_PAIR), pair(bytes.y, FIRST_PAIR), pair(bytes.y, SECOND_PAIR)};
}

// A lane's share of a weight tile or a packet: a fragment for each tap, and the shortcut's.
template <int FRAGMENTS>
struct WeightTile {
  uint4 fragments[FRAGMENTS];

  // Hands the two tiles in this packet of int8 to `use`. An iteration of one tile leaves the second empty.
  template <int TILES, class Use>
  DEVICE void unpack(int index, Use use) const {
    use(index, widened(false));
    if (TILES > 1) use(index + 1, widened(true));
  }

  DEVICE WeightTile widened(bool second) const {
    WeightTile tile;
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      const uint4 both = fragments[i];
      tile.fragments[i] = widen_int8(second ? uint2{both.z, both.w} : uint2{both.x, both.y});
    }
    return tile;
  }
};

// Where a lane finds its share of a packet.
template <int FRAGMENTS>
struct WeightLayout {
  int first_tap, taps, first;
  bool has_shortcut;

  DEVICE WeightLayout(const Stage& stage)
      : first_tap(stage.first_tap), taps(stage.taps), has_shortcut(FRAGMENTS > MAX_TAPS && stage.multiplies_shortcut) {
    first = 32 * warp_index() * (taps + has_shortcut) + lane_index();
  }

  // Taps that the stage lacks are zero.
  template <bool INT8, class Load>
  DEVICE WeightTile<FRAGMENTS> read(const char* memory, Load load) const {
    constexpr uint32_t ZERO = INT8 ? 0x80808080 : 0;
    const uint4* from = reinterpret_cast<const uint4*>(memory) + first;
    WeightTile<FRAGMENTS> tile;
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      const int at = i < MAX_TAPS ? i - first_tap : taps;
      const bool exists = i < MAX_TAPS ? i == MAX_TAPS / 2 || unsigned(at) < unsigned(taps) : has_shortcut;
      tile.fragments[i] = exists ? load(from + 32 * at) : uint4{ZERO, ZERO, ZERO, ZERO};
    }
    return tile;
  }
};
