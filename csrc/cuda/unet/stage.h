// How a stage of the plan is described to the kernels. engine/cuda/abi.py mirrors these structs, and
// engine/cuda/unet/tiling.py chooses the sizes in them.
// The glossary in docs/kernels.md explains the words of this folder, and draws one stage.
#pragma once
#include "../../dpa.h"
#include "../ptx.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;  // that multiply
constexpr int MAX_TAPS = 5;                     // a longer kernel is done in several tap passes over the input
constexpr int TAP_PASS_ROWS = 4;                // from one's window to the next one's, which keeps pairs of rows whole
constexpr int SHARED_PROLOGUE = -1;             // in place of a tile shape
constexpr unsigned ALL_LANES = 0xffffffff;

// The input channels are cut into k-slices, none across a group's edge. In each slice pass a warp works
// through one k-slice, a k-step at a time.
struct Source {
  const uint2* values;    // see `word_index`
  const uint2* moments;   // [octet][4 rows]: sum and sum of squares; null if the values are used as they are
  const uint2* residual;  // may be null
  // Both are [octet][8 scales, 8 shifts]. Where there is no FiLM, it is 1 and 0.
  const float4* norm;
  const float4* film;
  int film_stride;  // from one denoising step to the next
  int octets, groups, group_octets, slice_octets;
  int split_shift;  // a group has 1 << split_shift k-slices
  int slice_passes, k_steps;
  float inverse_group_size;
};

struct Stage {
  Source sources[2];
  const char* weights;    // [packet][n-tile][warp][fragment][lane], so the jobs read through memory side by side
  const float4* affines;  // [octet][the output's, the shortcut's][8 scales, 8 biases]. fp16 weights have a scale of 1
  uint2* output;
  uint2* moments;
  uint2* shortcut;  // null, or where it goes: one more fragment's product if `multiplies_shortcut`, or else the input
  int index;        // in the plan
  int tile_shape;   // which of FOR_EACH_TILE_SHAPE, or SHARED_PROLOGUE
  int n_tiles, m_tiles;
  int source_count, input_rows, output_rows, output_octets, stride;
  int first_tap, taps, tap_passes;           // the taps in use, of MAX_TAPS
  int packets, packet_bytes, product_bytes;  // a job's
  int tile_rows, tile_octets;                // of the output
  int window_rows, product_octets;           // of the tile shape
  int window_step, window_origin;            // m-tile m reads from row m * step + origin
  int margin, shortcut_margin;               // where a tile's first row lies in the window
  int first_block, packets_in_flight;        // for `cuda-persistent`
  bool is_transposed, multiplies_shortcut, is_last, is_int8;
};

// The sampler's state, all fp32, and the values that it must hold fixed.
struct Sampler {
  const StepCoefficients* steps;
  const float* noise;     // [noise_count][horizon][channels]
  const float* features;  // [inpainted_rows][channels - action_dim]
  const float* committed;
  const int* committed_count;  // in memory, so that it can change with no new graph
  const float* guide;          // [horizon][action_dim]
  const float* guide_weights;  // [step][horizon], from model/guide.py
  const float* action_scale;
  const float* action_offset;
  float* sample;
  float* clean;
  float* actions;
  int step_count, noise_count, horizon, channels, action_dim, first_action, inpainted_rows;
};

// What all stages of a chunk share.
struct Chunk {
  Sampler sampler;
  uint2* failure;      // nonzero once a wait has been given up
  uint64_t* timeline;  // [step][stage][Mark], or null
  int stage_count, spin_limit;
};

struct Job {
  int step, n_tile, m_tile;
  bool is_first;  // of this block's in the stage
};

// For `dpa bench kernels`: when the last of a stage's jobs passed each mark.
enum Mark { INPUT_READY, MULTIPLIED, PUBLISHED, MARKS };

template <class AnyStage>
DEVICE void mark(const Chunk& chunk, const AnyStage& stage, Job job, Mark which) {
  if (chunk.timeline && threadIdx.x % THREADS == 0)
    atomic_max(chunk.timeline + (job.step * chunk.stage_count + stage.index) * MARKS + which, nanoseconds());
}

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
// The shuffle shows the compiler that all lanes agree, so it keeps what follows from this in one register a warp.
DEVICE int uniform_warp_index() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

// A tensor is fp16 [octet][2 rows][half of the octet][row][4 channels], so one load gets a word of two rows, and two
// lanes read a whole 32-byte sector. Its rows are padded to whole patches, and the padding is written and tagged too.
DPA_INLINE int patches(int rows) { return (rows + 3) >> 2; }
DPA_INLINE int word_index(int octet, int half, int row, int rows) {
  return 8 * octet * patches(rows) + 2 * (row & ~1) + 2 * half + (row & 1);
}

// Where 8 neighbouring lanes write a patch, this is a lane's word.
DEVICE int row_in_patch() { return (lane_index() & 4) / 2 + lane_index() % 2; }
DEVICE int half_in_patch() { return lane_index() / 2 % 2; }
