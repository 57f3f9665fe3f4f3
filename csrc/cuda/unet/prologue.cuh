// A stage's prologue: GroupNorm, Mish, FiLM and the residual, applied to the input on its way to the tensor core.
//
// Each lane loads the very values that the tensor core wants from it, so activations go from L2 to
// registers and never through shared memory. A lane that lies outside the tensor loads the nearest value inside
// and drops it later: a job is a few hundred instructions, and a branch around each load would double them.
#pragma once
#include "exchange.cuh"
#include "../math.cuh"

// The part of a source that one warp reads in one slice pass.
struct KSlice {
  int group, first_octet, end_octet;

  DEVICE KSlice(const Source& source, int index) {
    group = index >> source.split_shift;
    first_octet = group * source.group_octets + (index - (group << source.split_shift)) * source.slice_octets;
    end_octet = min(min(first_octet + source.slice_octets, (group + 1) * source.group_octets), source.octets);
    group = min(group, source.groups - 1), first_octet = min(first_octet, source.octets);
  }
};

// A group's statistics, from the partial sums that the blocks which wrote it left beside it.
template <int LOADS>
struct GroupMoments {
  const uint2* from;
  int size, left;  // partial sums in all, and from this lane's first one on
  uint2 partials[LOADS][1];

  DEVICE GroupMoments(const Source& source, const KSlice& slice, int rows, uint32_t tag)
      : size(source.group_octets * patches(rows)), left(size - lane_index()) {
    from = source.moments + slice.group * size + lane_index();
    clear(tag);
  }

  DEVICE void clear(uint32_t tag) {
#pragma unroll
    for (auto& partial : partials) partial[0] = {tag, 0};  // lanes past the end keep this: a tagged zero, or 1e-45
  }

  DEVICE void request() {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (32 * i < left) load_relaxed(partials[i], from + 32 * i);
  }

  DEVICE Standardiser total(const Chunk& chunk, float inverse_size, uint32_t tag) const {
    float sum = -0.f, squares = -0.f;  // adding to -0 changes nothing, so the compiler drops the first addition
    auto add = [&](uint2 word) { sum += __uint_as_float(word.x), squares += __uint_as_float(word.y); };
#pragma unroll
    for (auto& partial : partials) add(partial[0]);
#pragma unroll 1
    for (int first = 32 * LOADS; first < size; first += 32 * LOADS) {  // only very large groups get here
      GroupMoments more = *this;
      more.from += first, more.left -= first, more.clear(tag), more.request();
      poll(chunk, [&] { return staleness(more.partials, tag); }, [&] { more.request(); });
#pragma unroll
      for (auto& partial : more.partials) add(partial[0]);
    }
    return standardiser(warp_sum(sum), warp_sum(squares), inverse_size);
  }
};

// One lane's share of the input to one iteration of the mainloop: UNROLL k-steps of a window of ROWS rows.
//
// The window is dealt to the COLUMNS of the tensor core's right operand, BANDS neighbouring rows to each. Lane 4g + q
// has word q of column g. With 8 columns a k-step is 16 channels. With 4, the operand's other four take 16 more.
template <int ROWS, int COLUMNS, int UNROLL, bool PLAIN>
struct InputFragments {
  static constexpr int BANDS = ROWS / COLUMNS, STEP_OCTETS = 16 / COLUMNS;
  static constexpr int LOAD_ROWS = BANDS == 1 ? 1 : 2, LOADS = BANDS / LOAD_ROWS;  // in each k-step
  static constexpr int REGISTERS = UNROLL * (PLAIN ? 4 * BANDS : 6 * BANDS + 16);  // with the operands
  using Words = uint2[UNROLL * LOADS][LOAD_ROWS];

  struct Affine {
    float4 scale, shift;
  };

  int first_octet, end_octet, first_row, rows;
  int index[UNROLL * LOADS];
  Words values, residual;
  Affine norm[UNROLL], film[UNROLL];

  static DEVICE int half() { return lane_index() % 2; }
  DEVICE int octet(int k_step) const { return first_octet + STEP_OCTETS * k_step; }

  // Starts every load, and waits for none.
  DEVICE void start(const Source& source, const KSlice& slice, int k_step, int window_row, int input_rows, int step) {
    const int column = lane_index() / 4;
    first_octet = slice.first_octet + STEP_OCTETS * k_step + 2 * (column / COLUMNS) + lane_index() / 2 % 2;
    first_row = window_row + column % COLUMNS * BANDS, end_octet = slice.end_octet, rows = input_rows;
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      const int nearest = min(octet(i), source.octets - 1);
#pragma unroll
      for (int load = 0; load < LOADS; load++) {
        const int row = max(min(first_row + LOAD_ROWS * load, rows - 1), 0) & -LOAD_ROWS;
        index[i * LOADS + load] = word_index(nearest, half(), row, rows);
      }
      if (!PLAIN && source.moments) {
        const float4* norms = source.norm + 4 * nearest + half();
        const float4* films = source.film + size_t(step) * source.film_stride + 4 * nearest + half();
        norm[i] = {load_read_only(norms), load_read_only(norms + 2)};
        film[i] = {load_read_only(films), load_read_only(films + 2)};
      } else {
        norm[i] = film[i] = {};
      }
    }
    if (!PLAIN && source.residual)
      request(residual, source.residual);
    else
      memset(residual, 0, sizeof residual);
    request(values, source.values);
  }

  DEVICE void request(Words& words, const uint2* tensor) const {
#pragma unroll
    for (int load = 0; load < UNROLL * LOADS; load++) load_relaxed(words[load], tensor + index[load]);
  }

  // Returns once all that was requested is this step's.
  template <class Moments>
  DEVICE void await(const Chunk& chunk, const Source& source, Moments& moments, bool needs_moments, uint32_t tag) {
    const uint2 *residual_from = source.residual, *values_from = source.values;
    if (!PLAIN && residual_from)
      poll(chunk, [&] { return staleness(residual, tag); }, [&] { request(residual, residual_from); });
    poll(
        chunk, [&] { return staleness(values, tag) | (PLAIN ? 0 : staleness(moments.partials, tag)); },
        [&] {
          request(values, values_from);
          if (needs_moments) moments.request();
        });
  }

  DEVICE float4 activated(int k_step, int band, Standardiser standardise) const {
    const float4 x = widen(word(values, k_step, band)), r = widen(word(residual, k_step, band));
    const Affine n = norm[k_step], f = film[k_step];
    return {fmaf(mish(fmaf(standardise(x.x), n.scale.x, n.shift.x)), f.scale.x, f.shift.x + r.x),
            fmaf(mish(fmaf(standardise(x.y), n.scale.y, n.shift.y)), f.scale.y, f.shift.y + r.y),
            fmaf(mish(fmaf(standardise(x.z), n.scale.z, n.shift.z)), f.scale.z, f.shift.z + r.z),
            fmaf(mish(fmaf(standardise(x.w), n.scale.w, n.shift.w)), f.scale.w, f.shift.w + r.w)};
  }

  // The convolution's input. Rows past either end are its zero padding.
  template <bool HAS_NORM>
  DEVICE void get(uint2 (&operands)[UNROLL][BANDS], Standardiser standardise) const {
#pragma unroll
    for (int k_step = 0; k_step < UNROLL; k_step++)
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        uint2 operand = word(values, k_step, band);
        if constexpr (HAS_NORM) {
          const float4 x = activated(k_step, band, standardise);
          operand = {pack_halves(x.x, x.y), pack_halves(x.z, x.w)};
        }
        const bool inside = octet(k_step) < end_octet && unsigned(first_row + band) < unsigned(rows);
        operands[k_step][band] = inside ? operand : uint2{0, 0};
      }
  }

  // Whether the tensor has room for this word, which may be padding.
  DEVICE bool is_stored(int k_step, int band) const {
    return octet(k_step) < end_octet && unsigned(first_row + band) < 4u * patches(rows);
  }

  DEVICE void store(uint2* tensor, int k_step, int band, uint2 tagged) const {
    store_relaxed(tensor + word_index(octet(k_step), half(), first_row + band, rows), tagged);
  }

 private:
  static DEVICE uint2 word(const Words& words, int k_step, int band) {
    return words[k_step * LOADS + band / LOAD_ROWS][band % LOAD_ROWS];
  }

  static DEVICE float4 widen(uint2 word) {
    float2 low = unpack_halves(word.x), high = unpack_halves(word.y);
    return {low.x, low.y, high.x, high.y};
  }
};

// Every job of a stage reads all of the input's channels, so each repeats the same GroupNorm and Mish. On a small input
// that is still quicker than another trip through L2. A large one is activated once, by a stage of its own, and the
// convolution then reads the result as it is. A job of that stage does one k-step of one slice pass.
DEVICE void run_shared_prologue(const Chunk& chunk, const Stage& stage, Job job) {
  using Input = InputFragments<8, 4, 1, false>;
  const Source& source = stage.sources[0];
  const int slice_pass = job.n_tile / source.k_steps, k_step = job.n_tile - slice_pass * source.k_steps;
  const KSlice slice(source, slice_pass * WARPS + uniform_warp_index());
  // No one would wait for a warp with nothing to write, so its input could lap it.
  if (slice.first_octet + Input::STEP_OCTETS * k_step >= slice.end_octet) return;

  const uint32_t tag = tag_of(job.step);
  const float inverse_group_size = source.inverse_group_size;
  const int rows = stage.input_rows, first_row = job.m_tile * stage.tile_rows;
  uint2* output = stage.output;
  GroupMoments<4> moments(source, slice, rows, tag);
  Standardiser standardise = {};
  Input input;
  input.start(source, slice, k_step, first_row, rows, job.step);
  moments.request();
#pragma unroll 1
  for (int row = first_row, end_row = min(row + stage.tile_rows, rows); row < end_row; row += 8) {
    input.await(chunk, source, moments, row == first_row, tag);
    const Input arrived = input;
    if (row + 8 < end_row) input.start(source, slice, k_step, row + 8, rows, job.step);
    if (row == first_row) standardise = moments.total(chunk, inverse_group_size, tag);
#pragma unroll
    for (int band = 0; band < Input::BANDS; band++) {
      const uint2 word = pack_word(arrived.activated(0, band, standardise), tag);
      if (arrived.is_stored(0, band)) arrived.store(output, 0, band, word);
    }
  }
}
