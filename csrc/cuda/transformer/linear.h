// How a transformer's plan is described to its kernel. engine/cuda/abi.py mirrors these structs.
//
// Every stage is one linear layer, which reads the output of the stage before it:
//
//   prologue  the input as it is, or its LayerNorm, or attention over it
//   product   with the weights
//   epilogue  the bias; then GELU, RoPE, a gated residual or the sampler
#pragma once
#include "panel.cuh"

// Values that are known before the loop, and may differ from step to step.
struct Table {
  const float4* values;  // null if the stage has none
  int step_stride;

  DEVICE const float4* at(int step) const { return values + size_t(step) * step_stride; }
};

struct Linear {
  const char* weights;  // [n-tile][panel]
  const float4* bias;
  const float4* rotation;    // [row][two channels][cosine, sine], or null
  float4* stream;            // the residual stream [row][channel], or null. A value is only ever touched by one thread
  Table norm;                // [shift, weight][channel]
  Table memory;              // the keys and values, as a tensor. Without it they follow the queries in the input
  Table residual, gate;      // [row][channel] and [channel]
  int index, input, output;  // its place in the plan, and its tensors' first words
  int panels, packet_bytes;  // across the product's input; and of the weights that the warps take at a time
  int n_tiles, job_tiles, jobs;  // a job is `job_tiles` of the n-tiles, for one m-tile
  int first_block;               // which takes the first job
  int keys, head_panels, reach;  // with attention, row i sees those of the keys that come before i + reach
  bool has_gelu;
};

struct TransformerLaunch {
  Chunk chunk;
  const Linear* stages;
  uint2* tensors;        // two sets of `tensor_words`, for even and odd steps
  float* deferred_sums;  // [horizon][channels]
  float deferred[4];     // see `Schedule.deferred`
  float inverse_width, epsilon;
  int deferred_count, tensor_words, m_tiles;
  int first_row;  // the token of the sample's first row
  int blocks, shared_bytes, packets_in_flight;
  bool is_wide;  // then a warp has two panels of the tokens, and not one

  // Attention is all that joins the m-tiles, so one can be a step ahead of another. With two sets it overwrites nothing
  // that the other still needs.
  DEVICE uint2* tensor(int first_word, int step) const { return tensors + step % 2 * tensor_words + first_word; }
  static DEVICE uint32_t tag(int step) { return tag_of(step / 2); }
};

constexpr int ROUND_TILES = THREADS * 4 / (TILE * TILE);  // that an epilogue takes at once, at a word a thread

// What a block's warps hand each other.
struct Scratch {
  float4 products[ROUND_TILES][WARPS][TILE * TILE / 4];
  float4 moments[WARPS][8];  // the sum and the sum of squares of row g, then of row g + 8
};

// The input's panels are dealt round to the warps, in passes.
DEVICE int own_panel(int pass) { return pass * WARPS + uniform_warp_index(); }
