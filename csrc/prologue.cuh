// A stage's prologue: GroupNorm, Mish, FiLM and the residual, applied to the input on its way to the tensor core.
//
// Lane 4g + q loads row g of octet q, which is where the tensor core wants it, so activations go from L2 to
// registers and never through shared memory.
#pragma once
#include "exchange.cuh"
#include "math.cuh"

// The part of a source that one warp reads in one pass.
struct Segment {
  int group, first_octet, end_octet;

  DEVICE Segment(const Source& source, int index) {
    group = index >> source.split_shift;
    first_octet = group * source.group_octets + (index - (group << source.split_shift)) * source.segment_octets;
    end_octet = min(min(first_octet + source.segment_octets, (group + 1) * source.group_octets), source.octets);
  }
};

// A group's statistics, from the partial sums that the blocks which wrote it left beside it.
template <int LOADS>
struct GroupMoments {
  const uint2* from;
  int count;
  Incoming<1> partials[LOADS];

  DEVICE void request(const Source& source, const Segment& segment, int rows, bool wanted, uint32_t tag) {
    int lane = threadIdx.x % 32, size = source.group_octets * quads(rows);
    from = source.moments + segment.group * size + lane;
    count = wanted && segment.first_octet < source.octets ? size - lane : 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) partials[i].request(from + 32 * i, 32 * i < count, tag);
  }

  DEVICE bool is_stale(uint32_t tag) const {
    bool stale = false;
#pragma unroll
    for (int i = 0; i < LOADS; i++) stale |= partials[i].is_stale(tag);
    return stale;
  }

  DEVICE void request_again(uint32_t tag) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) partials[i].request_again(from + 32 * i, tag);
  }

  DEVICE Standardiser total(const Chunk& chunk, const Source& source, uint32_t tag) const {
    float sum = 0, squares = 0;
    auto add = [&](uint2 word) { sum += __uint_as_float(untagged(word).x), squares += __uint_as_float(word.y); };
#pragma unroll
    for (int i = 0; i < LOADS; i++) add(partials[i].words[0]);
#pragma unroll 1
    for (int at = 32 * LOADS; at < count; at += 32) {  // only very large groups get here
      Incoming<1> partial;
      partial.request(from + at, true, tag);
      for (Patience patience; partial.is_stale(tag) && patience.lasts(chunk);) partial.request_again(from + at, tag);
      add(partial.words[0]);
    }
    return standardiser(warp_sum(sum), warp_sum(squares), source.inverse_group_size);
  }
};

// One lane's share of 32 channels by ROWS rows.
template <int ROWS>
struct Round {
  // With 4 rows, half the lanes would idle. They take half of each octet instead, and hand it over when done.
  static constexpr int WORDS = ROWS == 4 ? 1 : 2, BANDS = ROWS == 4 ? 1 : ROWS / 8;

  int octet, row, index;  // of the first band; the others lie 8 rows apart
  bool in_segment;
  Incoming<WORDS> values[BANDS], residual[BANDS];
  float4 norm_weight[WORDS], norm_bias[WORDS], film_scale[WORDS], film_shift[WORDS];

  DEVICE bool has(int band, int rows) const { return in_segment && unsigned(row + 8 * band) < unsigned(rows); }

  // Starts every load. None is waited for here.
  DEVICE void request(const Source& source, const Segment& segment, int round, int first_row, int rows,
                      const float* film, uint32_t tag) {
    int lane = threadIdx.x % 32, first_word = ROWS == 4 ? lane / 16 : 0;
    octet = segment.first_octet + 4 * round + lane % 4;
    row = first_row + lane / 4 % ROWS;
    index = word_index(octet, row, rows) + first_word;
    in_segment = octet < segment.end_octet;
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      auto constants = [&](const float* from, bool present, float otherwise) {
        float4 result = {otherwise, otherwise, otherwise, otherwise};
        if (present && in_segment)
          result = load_constant(reinterpret_cast<const float4*>(from) + 2 * octet + first_word + word);
        return result;
      };
      norm_weight[word] = constants(source.norm_weight, source.moments, 0);
      norm_bias[word] = constants(source.norm_bias, source.moments, 0);
      film_scale[word] = constants(film + source.film_scale, source.film_scale >= 0, 1);
      film_shift[word] = constants(film + source.film_shift, source.film_shift >= 0, 0);
    }
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      residual[band].request(source.residual + index + 16 * band, source.residual && has(band, rows), tag);
      values[band].request(source.values + index + 16 * band, has(band, rows), tag);
    }
  }

  DEVICE bool is_stale(uint32_t tag) const {
    bool stale = false;
#pragma unroll
    for (int band = 0; band < BANDS; band++) stale |= values[band].is_stale(tag) | residual[band].is_stale(tag);
    return stale;
  }

  DEVICE void request_again(const Source& source, uint32_t tag) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      values[band].request_again(source.values + index + 16 * band, tag);
      residual[band].request_again(source.residual + index + 16 * band, tag);
    }
  }

  // Replaces the raw values with the convolution's input. Rows past either end become its zero padding.
  DEVICE void activate(Standardiser standardise, int rows) {
#pragma unroll
    for (int band = 0; band < BANDS; band++)
#pragma unroll
      for (int word = 0; word < WORDS; word++) {
        float4 x = widen(values[band].words[word]), r = widen(residual[band].words[word]);
        float4 w = norm_weight[word], b = norm_bias[word], scale = film_scale[word], shift = film_shift[word];
        x.x = fmaf(mish(fmaf(standardise(x.x), w.x, b.x)), scale.x, shift.x + r.x);
        x.y = fmaf(mish(fmaf(standardise(x.y), w.y, b.y)), scale.y, shift.y + r.y);
        x.z = fmaf(mish(fmaf(standardise(x.z), w.z, b.z)), scale.z, shift.z + r.z);
        x.w = fmaf(mish(fmaf(standardise(x.w), w.w, b.w)), scale.w, shift.w + r.w);
        uint32_t mask = has(band, rows) ? ~0u : 0;
        values[band].words[word] = {pack_halves(x.x, x.y) & mask, pack_halves(x.z, x.w) & mask};
      }
  }

  // The same for a source with no GroupNorm.
  DEVICE void drop_tags() {
#pragma unroll
    for (int band = 0; band < BANDS; band++)
      for (uint2& word : values[band].words) word = untagged(word);
  }

  // The first or the second four channels of this lane's octet, as the tensor core takes them.
  DEVICE uint2 operand(int band, int word) const {
    if (band >= BANDS) return {0, 0};
    if (word < WORDS) return values[band].words[word % WORDS];
    uint2 own = values[0].words[0];
    return {__shfl_xor_sync(ALL_LANES, own.x, 16), __shfl_xor_sync(ALL_LANES, own.y, 16)};
  }

  static DEVICE float4 widen(uint2 word) {
    float2 low = unpack_halves(untagged(word).x), high = unpack_halves(word.y);
    return {low.x, low.y, high.x, high.y};
  }
};
