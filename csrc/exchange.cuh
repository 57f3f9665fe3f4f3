// How blocks hand each other values with no barrier between them.
//
// The lowest bit of every word is a tag that flips each denoising step. A tensor is written once a step, so a
// reader that sees this step's tag has this step's value: the data is its own flag, and costs one trip to L2
// where a flag and then the data cost two. A writer cannot lap a reader, because GroupNorm makes the next step
// depend on every block's output of this one. All tags are cleared before a chunk starts.
#pragma once
#include "stage.h"

DEVICE uint32_t tag_of(int step) { return ~step & 1; }
DEVICE uint2 tagged(uint2 word, uint32_t tag) { return {(word.x & ~1u) | tag, word.y}; }
DEVICE uint2 untagged(uint2 word) { return tagged(word, 0); }

// Words that another block writes. A lane with nothing to read holds zeros that count as arrived.
template <int COUNT>
struct Incoming {
  uint2 words[COUNT];

  DEVICE void request(const uint2* from, bool wanted, uint32_t tag) {
    for (uint2& word : words) word = {tag, 0};
    if (wanted) load_fresh(words, from);
  }

  DEVICE bool is_stale(uint32_t tag) const { return ((words[0].x ^ tag) | (words[COUNT - 1].x ^ tag)) & 1; }

  DEVICE void request_again(const uint2* from, uint32_t tag) {
    if (is_stale(tag)) load_fresh(words, from);
  }
};

// Bounds a spin. Whoever runs out raises the failure flag; then every wait gives up, the kernel runs to its end
// on stale values, and the host throws the chunk away. Spins are counted and not timed, because the clock runs
// on while another process has the GPU.
struct Patience {
  int spins = 0;

  DEVICE bool lasts(const Chunk& chunk) {
    if (++spins % 256) return true;
    if (spins >= chunk.spin_limit) store_fresh(chunk.failure, {1, 0});
    uint2 failure[1];
    load_fresh(failure, chunk.failure);
    return !failure[0].x;
  }
};

// Each lane holds one channel of one row, 8 lanes a row. Every fourth lane gathers a word and stores it.
DEVICE void publish(uint2* row_words, bool wanted, float value, uint32_t tag) {
  int channel = threadIdx.x % 8;
  float second = __shfl_down_sync(ALL_LANES, value, 1);
  float third = __shfl_down_sync(ALL_LANES, value, 2);
  float fourth = __shfl_down_sync(ALL_LANES, value, 3);
  uint2 word = {pack_halves(value, second), pack_halves(third, fourth)};
  if (wanted && channel % 4 == 0) store_fresh(row_words + channel / 4, tagged(word, tag));
}
