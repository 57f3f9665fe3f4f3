// The three ways in which a warp comes by its panels of a product's input. All stay in its registers.
#pragma once
#include "linear.h"

template <int PASSES>
DEVICE void read_input(const TransformerLaunch& launch, const Linear& stage, Job job, Panel (&input)[PASSES]) {
  const int first = own_panel(0), passes = (stage.panels - first + WARPS - 1) / WARPS;
  const uint2* from = launch.tensor(stage.input, job.step) + (job.m_tile * stage.panels + first) * PANEL_WORDS;
  auto address = [&](int pass) { return from + pass * WARPS * PANEL_WORDS; };
  fetch(launch.chunk, input, address, (1 << passes) - 1, ~0u, launch.tag(job.step));
}

// ---- LayerNorm ----

DEVICE float sum_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }

template <int PASSES>
DEVICE void read_normed(const TransformerLaunch& launch, const Linear& stage, Job job, Scratch& scratch,
                        Panel (&input)[PASSES]) {
  const int warp = own_panel(0), panels = stage.panels, g = lane_index() / 4, q = lane_index() % 4;
  float4 shifts[K_STEPS] = {}, weights[K_STEPS] = {};
  auto load_affine = [&](int panel) {
    const float4* from = stage.norm.at(job.step) + 16 * panel + 2 * q;
#pragma unroll
    for (int k = 0; k < K_STEPS; k++) {
      shifts[k] = load_read_only(from + k / 2 * 8 + k % 2);
      weights[k] = load_read_only(from + k / 2 * 8 + k % 2 + 16 * panels);
    }
  };
  if (warp < panels) load_affine(warp);
  read_input(launch, stage, job, input);

  float4 moments = {};
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++)
    if (warp + pass * WARPS < panels)
#pragma unroll
      for (int k = 0; k < K_STEPS; k++) {
        const float4 top = from_word(input[pass].top(k)), bottom = from_word(input[pass].bottom(k));
        moments = moments + float4{sum_of(top), sum_of(top * top), sum_of(bottom), sum_of(bottom * bottom)};
      }
  moments = moments + from_lane_across(moments, 1);
  moments = moments + from_lane_across(moments, 2);
  if (q == 0) scratch.moments[warp][g] = moments;
  named_barrier_sync(THREADS);
  moments = scratch.moments[0][g];
#pragma unroll
  for (int other = 1; other < WARPS; other++) moments = moments + scratch.moments[other][g];

  const Standardiser top = standardiser(moments.x, moments.y, launch.inverse_width, launch.epsilon);
  const Standardiser bottom = standardiser(moments.z, moments.w, launch.inverse_width, launch.epsilon);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    if (warp + pass * WARPS >= panels) break;
    if (pass) load_affine(warp + pass * WARPS);
#pragma unroll
    for (int k = 0; k < K_STEPS; k++) {
      auto normalise = [&](uint2& word, Standardiser standard) {
        const float4 x = from_word(word);
        word = to_word(float4{standard(x.x), standard(x.y), standard(x.z), standard(x.w)} * weights[k] + shifts[k]);
      };
      normalise(input[pass].top(k), top), normalise(input[pass].bottom(k), bottom);
    }
  }
}

// ---- attention ----

// One row's softmax, taken 16 keys at a time as FlashAttention does. Four lanes share the row.
struct Softmax {
  float highest = -INFINITY, total = 0;
  float correction;  // for what was weighted before the highest score last rose

  // A lane's scores are for keys 0, 1, 8 and 9 from its first. `visible` counts from there too.
  DEVICE uint2 weigh(float4 scores, int visible) {
    const float4 s = {visible > 0 ? scores.x : -INFINITY, visible > 1 ? scores.y : -INFINITY,
                      visible > 8 ? scores.z : -INFINITY, visible > 9 ? scores.w : -INFINITY};
    float high = fmaxf(fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)), highest);
    high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, 1));
    high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, 2));
    auto weight = [&](float score) { return fast_exp2((score - high) * LOG2_E); };
    const float4 weights = {weight(s.x), weight(s.y), weight(s.z), weight(s.w)};
    correction = weight(highest), highest = high, total = total * correction + sum_of(weights);
    return to_word(weights);
  }

  DEVICE float inverse_total() const { return fast_reciprocal(warp_sum<4>(total)); }
};

// One panel of a head's output. Every job of the stage works it out again, which costs less than one more exchange.
DEVICE Panel attend(const TransformerLaunch& launch, const Linear& stage, Job job, int panel) {
  enum { QUERIES, KEYS, VALUES };
  const bool has_memory = stage.memory.values;
  const int panels = stage.panels, head_panels = stage.head_panels, key_count = stage.keys;
  const int head = head_panels == 1 ? panel : panel - panel % head_panels, part_words = panels * PANEL_WORDS;
  const uint2* input = launch.tensor(stage.input, job.step);
  const uint2* queries = input + job.m_tile * (has_memory ? 1 : 3) * part_words;
  const uint2* keys = has_memory ? reinterpret_cast<const uint2*>(stage.memory.at(job.step)) : input + part_words;
  const int seen = TILE * job.m_tile + lane_index() / 4 + stage.reach;

  Panel parts[3];
  Softmax top, bottom;
  Tile output[K_STEPS];
#pragma unroll 1
  for (int first_key = 0; first_key < key_count; first_key += TILE, keys += (has_memory ? 2 : 3) * part_words) {
    Tile scores;
#pragma unroll 1
    for (int at = head; at < head + head_panels; at++) {
      auto address = [&](int part) {
        return part == VALUES ? keys + part_words + panel * PANEL_WORDS : (part ? keys : queries) + at * PANEL_WORDS;
      };
      const uint32_t wanted = (first_key == 0 || head_panels > 1) << QUERIES | 1 << KEYS | (at == head) << VALUES;
      fetch(launch.chunk, parts, address, wanted, has_memory ? 1 << QUERIES : ~0u, launch.tag(job.step));
      scores.add_product(parts[QUERIES], parts[KEYS]);
    }
    const int own_key = first_key + lane_index() % 4 * 2;
    const uint2 top_weights = top.weigh(scores.top(), min(key_count, seen) - own_key);
    const uint2 bottom_weights = bottom.weigh(scores.bottom(), min(key_count, seen + 8) - own_key);
    // This product runs over the values' rows, so they are transposed. Its sums land where a panel has those channels.
#pragma unroll
    for (int k = 0; k < K_STEPS; k++) {
      const uint2 early = parts[VALUES].top(k), late = parts[VALUES].bottom(k);
      output[k].scale_rows(top.correction, bottom.correction);
      mma(output[k].left, top_weights, bottom_weights, {transpose_halves(early.x), transpose_halves(late.x)});
      mma(output[k].right, top_weights, bottom_weights, {transpose_halves(early.y), transpose_halves(late.y)});
    }
  }

  Panel result;
  const float top_scale = top.inverse_total(), bottom_scale = bottom.inverse_total();
#pragma unroll
  for (int k = 0; k < K_STEPS; k++) {
    output[k].scale_rows(top_scale, bottom_scale);
    result.top(k) = to_word(output[k].top()), result.bottom(k) = to_word(output[k].bottom());
  }
  return result;
}

template <int PASSES>
DEVICE void read_attended(const TransformerLaunch& launch, const Linear& stage, Job job, Panel (&input)[PASSES]) {
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++)
    if (const int panel = own_panel(pass); panel < stage.panels) input[pass] = attend(launch, stage, job, panel);
}
