// The mainloop of a job: weights from the ring, the input from L2, and the tensor cores.
//
// At batch 1 a convolution has few rows and very many input channels, so the warps split the channels between
// them (sliced-K). Each weight is then used by exactly one lane, and a warp talks to no other until the epilogue.
//
// The weights are the left operand. A column of the right one is a run of neighbouring rows, one in each band, so a tap
// only shifts which sum a band adds to. The sums that fall off a column's ends move to its neighbours once, at the end.
#pragma once
#include "epilogue.cuh"
#include "prologue.cuh"
#include "weights.cuh"

// Registers can only be indexed by constants, so each tile shape is compiled apart. engine/cuda/unet/tiling.py lists
// the same shapes in the same order. The columns: index, window rows, octets, k-steps unrolled, whether the input is
// plain, and whether there are registers for a shortcut.
#define FOR_EACH_TILE_SHAPE(DO) \
  DO(0, 4, 1, 2, false, true)   \
  DO(1, 4, 2, 2, false, true)   \
  DO(2, 8, 1, 2, false, true)   \
  DO(3, 8, 2, 1, false, true)   \
  DO(4, 8, 2, 2, false, true)   \
  DO(5, 16, 1, 1, false, true)  \
  DO(6, 16, 2, 1, false, true)  \
  DO(7, 16, 2, 2, false, true)  \
  DO(8, 32, 2, 1, false, true)  \
  DO(9, 4, 1, 4, true, true)    \
  DO(10, 4, 2, 4, true, true)   \
  DO(11, 8, 2, 4, true, true)   \
  DO(12, 8, 4, 2, true, true)   \
  DO(13, 16, 2, 4, true, true)  \
  DO(14, 16, 4, 2, true, true)  \
  DO(15, 16, 8, 1, true, false) \
  DO(16, 32, 2, 2, true, true)  \
  DO(17, 32, 4, 2, true, false) \
  DO(18, 64, 2, 2, true, false)
constexpr int LAST_TILE_SHAPE = 0;  // the last stage's tile is one patch

// The engines differ only in their `Weights`. Its `take(i, use)` hands an iteration's weight tiles i and i + 1 to
// `use`. It also says how many tiles to take before the input is there, and whether that may still be on its way.
template <template <int FRAGMENTS, int TILES> class AnyWeights, int ROWS, int OCTETS, int UNROLL, bool PLAIN,
          bool SHORTCUT>
struct Convolution {
  // A fragment is 16 output channels by 16 input channels. That is too wide for a tile of one octet, and 8 columns
  // are too many for 4 rows. There it is 8 by 32, in halves W0 and W1, and the result is the sum of the diagonal:
  //
  //   | W0 |  | X0  X1 |  =  | W0 X0    ...  |
  //   | W1 |                 |  ...    W1 X1 |
  static constexpr int COLUMNS = ROWS == 4 || OCTETS == 1 ? 4 : 8;
  static constexpr int WIDTH = OCTETS * 4 / COLUMNS;  // weight tiles in a k-step
  static constexpr int FRAGMENTS = MAX_TAPS + SHORTCUT;
  using Input = InputFragments<ROWS, COLUMNS, UNROLL, PLAIN>;
  using Moments = GroupMoments<ROWS >= 16 ? 4 : 1>;
  static constexpr int BANDS = Input::BANDS, REACH = MAX_TAPS / 2, SUMS = BANDS + 2 * REACH;
  static constexpr int TILES = UNROLL * WIDTH;  // in an iteration
  using Tile = WeightTile<FRAGMENTS>;
  using Weights = AnyWeights<FRAGMENTS, TILES>;
  static constexpr int EARLY_TILES = Weights::early_tiles(Input::REGISTERS + 4 * WIDTH * (SUMS + SHORTCUT * BANDS));

  const Chunk& chunk;
  const Stage& stage;
  Job job;
  Weights weights;
  float4 sums[WIDTH][SUMS] = {}, shortcut_sums[WIDTH][BANDS] = {};

  // `before_waiting` is called whenever all is ready but the input.
  template <class Hook>
  DEVICE void mainloop(Hook before_waiting) {
    // A skip connection is the last source and was written long ago, so it is done while the first is awaited.
#pragma unroll 1
    for (int index = stage.source_count - 1; index >= 0; index--) {
      const Source& source = stage.sources[index];
      const int tap_passes = stage.tap_passes, slice_passes = PLAIN ? 1 : source.slice_passes;
#pragma unroll 1
      for (int tap_pass = 0; tap_pass < tap_passes; tap_pass++)
#pragma unroll 1
        for (int slice_pass = 0; slice_pass < slice_passes; slice_pass++)
          add_k_slice(source, tap_pass, slice_pass, before_waiting);
    }
  }

  template <class Hook>
  DEVICE void add_k_slice(const Source& source, int tap_pass, int slice_pass, Hook before_waiting) {
    const KSlice slice(source, slice_pass * WARPS + uniform_warp_index());
    const int window_row = job.m_tile * stage.window_step + stage.window_origin + tap_pass * TAP_PASS_ROWS;
    // Read once and early: after the wait, each trip to shared memory would delay the next stage.
    const int rows = stage.input_rows, k_steps = source.k_steps;
    const bool has_norm = !PLAIN && source.moments;
    const bool copies_input = !PLAIN && stage.shortcut && !weights.layout.has_shortcut;
    const float inverse_group_size = source.inverse_group_size;
    const uint32_t tag = tag_of(job.step);
    Standardiser standardise = {};
    Input input;
    Moments moments(source, slice, rows, tag);
    input.start(source, slice, 0, window_row, rows, job.step);
    if (has_norm) moments.request();

#pragma unroll 1
    for (int k_step = 0; k_step < k_steps; k_step += UNROLL) {
      const bool needs_moments = k_step == 0 && has_norm;
      Tile early[TILES];
#pragma unroll
      for (int i = 0; i < EARLY_TILES; i += 2)
        weights.take(i, [&](int index, const Tile& tile) { early[index] = tile; });
      if (k_step == 0) before_waiting();
      if (Weights::INPUT_MAY_BE_LATE) input.await(chunk, source, moments, needs_moments, tag);
      if (k_step == 0) mark(chunk, stage, job, INPUT_READY);

      if (needs_moments) standardise = moments.total(chunk, inverse_group_size, tag);
      uint2 operands[UNROLL][BANDS];
      if (has_norm)
        input.template get<!PLAIN>(operands, standardise);
      else
        input.template get<false>(operands, standardise);
      if (copies_input && meets_tile(slice.first_octet + Input::STEP_OCTETS * k_step)) publish_input(input, operands);
      // The next iteration's loads fly while this one multiplies.
      if (k_step + UNROLL < k_steps) input.start(source, slice, k_step + UNROLL, window_row, rows, job.step);

#pragma unroll
      for (int i = 0; i < EARLY_TILES; i++) multiply(i, early[i], operands);
#pragma unroll
      for (int i = EARLY_TILES; i < TILES; i += 2)
        weights.take(i, [&](int index, const Tile& tile) { multiply(index, tile, operands); });
    }
  }

  DEVICE void multiply(int index, const Tile& tile, const uint2 (&operands)[UNROLL][BANDS]) {
#pragma unroll
    for (int tap = 0; tap < FRAGMENTS; tap++)
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        float4& sum = tap < MAX_TAPS ? sums[index % WIDTH][band + 2 * REACH - tap] : shortcut_sums[index % WIDTH][band];
        const uint4 weight = tile.fragments[tap];
        mma(sum, {weight.x, weight.z}, {weight.y, weight.w}, operands[index / WIDTH][band]);
      }
  }

  // Whether an iteration that starts at this octet reads any of the channels that the job makes.
  DEVICE bool meets_tile(int first_octet) const {
    return job.n_tile * OCTETS < first_octet + Input::STEP_OCTETS * UNROLL && first_octet < (job.n_tile + 1) * OCTETS;
  }

  // Where the shortcut is the input itself, the lanes that hold this job's part of it store it.
  DEVICE void publish_input(const Input& input, const uint2 (&operands)[UNROLL][BANDS]) const {
#pragma unroll
    for (int k_step = 0; k_step < UNROLL; k_step++)
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        const bool in_tile =
            unsigned(input.first_row + band - job.m_tile * stage.tile_rows) < unsigned(stage.tile_rows);
        if (in_tile && unsigned(input.octet(k_step)) / OCTETS == job.n_tile && input.is_stored(k_step, band))
          input.store(stage.shortcut, k_step, band, tag_halves(operands[k_step][band], tag_of(job.step)));
      }
  }

  DEVICE void store_products(float* products) const {
#pragma unroll
    for (int across = 0; across < WIDTH; across++) store(products, across * COLUMNS / 4, sums[across]);
    if (weights.layout.has_shortcut)
#pragma unroll
      for (int across = 0; across < WIDTH; across++)
        store(products, OCTETS + across * COLUMNS / 4, shortcut_sums[across]);
  }

  // Lane 4g + q has columns 2q and 2q + 1: of channels 2g and 2g + 1, or on the diagonal of channel g.
  template <int COUNT>
  static DEVICE void store(float* products, int octet, const float4 (&from)[COUNT]) {
    const int g = lane_index() / 4, q = lane_index() % 4;
    float* own = products + 8 * warp_index();
    float first[2 * BANDS], second[2 * BANDS];
    if constexpr (COLUMNS == 8) {
      join_columns(first, from, [](float4 sum) { return float2{sum.x, sum.y}; });
      join_columns(second, from, [](float4 sum) { return float2{sum.z, sum.w}; });
      own += product_index(octet + g / 4, 2 * BANDS * q, ROWS) + 2 * (g % 4);
#pragma unroll
      for (int row = 0; row < 2 * BANDS; row++)
        *reinterpret_cast<float2*>(own + row * PRODUCT_PITCH) = {first[row], second[row]};
    } else {
      // Lanes q and q + 2 have the two halves' parts of the same rows. Each takes half of the rows.
      const bool lower = q >= 2;
      join_columns(first, from, [&](float4 sum) { return lower ? float2{sum.z, sum.w} : float2{sum.x, sum.y}; });
      own += product_index(octet, BANDS * (2 * (q % 2) + lower), ROWS) + g;
#pragma unroll
      for (int row = 0; row < BANDS; row++) {
        const float kept = lower ? first[BANDS + row] : first[row], given = lower ? first[row] : first[BANDS + row];
        own[row * PRODUCT_PITCH] = kept + __shfl_xor_sync(ALL_LANES, given, 2);
      }
    }
  }

  // One channel's sums for the rows of this lane's two columns, with what the columns beside them owe to those.
  template <int COUNT, class Pick>
  static DEVICE void join_columns(float (&rows)[2 * BANDS], const float4 (&from)[COUNT], Pick pick) {
    constexpr int OVERHANG = (COUNT - BANDS) / 2, LANES = COLUMNS / 2;
    float line[COUNT + BANDS];
#pragma unroll
    for (int i = 0; i < COUNT + BANDS; i++)  // adding to -0 changes nothing, so the compiler drops it
      line[i] = (i < COUNT ? pick(from[i]).x : -0.f) + (i >= BANDS ? pick(from[i - BANDS]).y : -0.f);
#pragma unroll
    for (int row = 0; row < 2 * BANDS; row++) rows[row] = line[OVERHANG + row];
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < OVERHANG; i++) {
      const float before = __shfl_sync(ALL_LANES, line[OVERHANG + 2 * BANDS + i], (lane + 31) % 32);
      const float after = __shfl_sync(ALL_LANES, line[i], (lane + 1) % 32);
      if (lane % LANES > 0) rows[i] += before;
      if (lane % LANES < LANES - 1) rows[2 * BANDS - OVERHANG + i] += after;
    }
  }
};
