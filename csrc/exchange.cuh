// How blocks hand each other values with no barrier between them.
//
// The lowest bit of every word is a tag that flips each denoising step. A tensor is written once a step, so a
// reader that sees this step's tag has this step's value: the data is its own flag, and costs one trip to L2
// where a flag and then the data cost two. A writer cannot lap a reader, because GroupNorm makes the next step
// depend on all output of this one, and no warp reads unless it adds to some output. All tags are cleared before a
// chunk starts.
#pragma once
#include "stage.h"

DEVICE uint32_t tag_of(int step) { return ~step & 1; }
DEVICE uint2 tagged(uint2 word, uint32_t tag) { return {(word.x & ~1u) | tag, word.y}; }
DEVICE uint2 untagged(uint2 word) { return tagged(word, 0); }

// 1 if any of the words is still the last step's.
template <int ITEMS, int WORDS>
DEVICE uint32_t staleness(const uint2 (&items)[ITEMS][WORDS], uint32_t tag) {
  uint32_t differences = 0;
#pragma unroll
  for (int i = 0; i < ITEMS * WORDS; i++) differences |= items[i / WORDS][i % WORDS].x ^ tag;
  asm("" : "+r"(differences));  // or the compiler tests each word apart, in three times the instructions
  return differences & 1;
}

// Calls `ask_again` until no lane `is_missing` anything. A warp decides as one, and so never splits up.
//
// The spin is bounded. Whoever runs out raises the failure flag; then every wait gives up, the kernel runs to its end
// on stale values, and the host throws the chunk away. Spins are counted and not timed, because the clock runs
// on while another process has the GPU.
template <class Test, class Request>
DEVICE void poll(const Chunk& chunk, Test is_missing, Request ask_again) {
  for (int spins = 1; __any_sync(ALL_LANES, is_missing()); spins++) {
    ask_again();
    if (spins % 256 == 0) {
      if (spins >= chunk.spin_limit) store_fresh(chunk.failure, {1, 0});
      uint2 failure[1];
      load_fresh(failure, chunk.failure);
      if (__any_sync(ALL_LANES, failure[0].x)) return;
    }
  }
}

DEVICE uint2 pack_word(float4 values, uint32_t tag) {
  // The tag takes the first value's last bit. Rounding that bit off here halves the error of just dropping it.
  float first = fmaf(-16384, values.x, fmaf(16384, values.x, values.x));
  return tagged({pack_halves(first, values.y), pack_halves(values.z, values.w)}, tag);
}

// Gives lane i, of the first 8, the word whose channels lie in lanes i, i + 8, i + 16 and i + 24.
DEVICE uint2 gather_word(float value, uint32_t tag) {
  auto channel = [&](int which) { return __shfl_xor_sync(ALL_LANES, value, 8 * which); };
  return pack_word({value, channel(1), channel(2), channel(3)}, tag);
}
