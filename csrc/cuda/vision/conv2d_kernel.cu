// The encoder's convolutions, on fp16 tensors laid out [image][row][column][channel], with fp32 sums. It starts
// quickly, which is what small layers need. Large ones go to cuDNN.
//
// In this layout all that lies under one row of the filter is neighbouring values, so the kernel needs to know neither
// the filter's width nor the number of input channels. Lanes load their operands directly, and L1 does the sharing.
//
//   octet  8 neighbouring values: one load.
//   round  32 neighbouring values under one row of the filter.
//   strip  16 pixels of the output, in reading order.
//   group  16 channels of the output, which is a GroupNorm group.
//
// A warp makes a tile of STRIPS x GROUPS. A block's warps stand in `teams`, each with a tile of its own and the same
// weights. The deep layers have few pixels and many rounds, so the `splits` warps of a team share the rounds out.
#include "quartet.cuh"

struct Conv2dLaunch {
  const uint4* input;     // [image][row][octet]
  const uint4* weights;   // [group][round][half of the group][lane]
  const float4* bias;     // may be null
  const uint2* residual;  // like the output; may be null, and is if the bias is
  uint2* output;          // [image][pixel][4 channels]
  float2* moments;        // [image][group][strip]: sum and sum of squares, for GroupNorm; may be null
  int images, rows, row_octets;
  int pixels, output_columns, groups;
  int filter_rows, row_rounds, stride, octet_stride, octet_padding, relu;
  int tile_strips, tile_groups, teams, splits;
};

constexpr int MAX_CONV2D_WARPS = 16;  // which is also what a multiprocessor's registers hold

// One lane's part of a round. Lane 4g + q has octet q, for pixels g and g + 8 of each strip, and for two channels of
// each group.
template <int STRIPS, int GROUPS>
struct Round {
  uint4 inputs[STRIPS][2], weights[GROUPS][2];

  DEVICE void multiply(float4 (&sums)[STRIPS * GROUPS][2]) const {
#pragma unroll
    for (int i = 0; i < STRIPS * GROUPS; i++) multiply_round(sums[i], inputs[i / GROUPS], weights[i % GROUPS]);
  }
};

// Walks through one warp's rounds: along a row of the filter, and then down the filter.
template <int STRIPS, int GROUPS>
class RoundReader {
  const Conv2dLaunch& launch;
  const uint4 *image, *weights;
  int rounds, filter_row, row_round;
  int top[2 * STRIPS], left[2 * STRIPS];  // where each pixel's filter starts; `left` counts octets

 public:
  int unread;

  DEVICE RoundReader(const Conv2dLaunch& launch, int first_strip, int split) : launch(launch) {
    rounds = launch.filter_rows * launch.row_rounds;
    const int lane = threadIdx.x % 32, share = (rounds + launch.splits - 1) / launch.splits, first = split * share;
    unread = min(share, rounds - first);
    filter_row = first / launch.row_rounds, row_round = first % launch.row_rounds;
    image = launch.input + size_t(blockIdx.z) * launch.rows * launch.row_octets;
    weights = launch.weights + (blockIdx.y * GROUPS * rounds + first) * 64 + lane;
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
      const int pixel = 16 * first_strip + 8 * i + lane / 4;
      top[i] = pixel / launch.output_columns * launch.stride - launch.filter_rows / 2;
      left[i] = pixel % launch.output_columns * launch.octet_stride - launch.octet_padding + lane % 4;
    }
  }

  // Starts the next round's loads, if there is one, and waits for none.
  DEVICE void load(Round<STRIPS, GROUPS>& round) {
    if (unread-- <= 0) return;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) round.weights[i / 2][i % 2] = weights[i / 2 * rounds * 64 + i % 2 * 32];
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
      // A row's last round may reach past the filter, where the weights are zero.
      const int y = top[i] + filter_row, x = left[i] + 4 * row_round;
      const bool inside = unsigned(y) < unsigned(launch.rows) && unsigned(x) < unsigned(launch.row_octets);
      round.inputs[i / 2][i % 2] = inside ? image[y * launch.row_octets + x] : uint4{};
    }
    weights += 64;
    if (++row_round == launch.row_rounds) row_round = 0, filter_row++;
  }
};

// The weights are so ordered that lane 4g + q has channels 4q to 4q + 3 of a group, for pixels g and g + 8 of a strip:
// the first two in `low`, and the others in `high`. This calls `visit(place in the output, the four sums)` for both.
template <class Visit>
DEVICE void for_quartets(const Conv2dLaunch& launch, int strip, int group, float4& low, float4& high, Visit visit) {
  const int lane = threadIdx.x % 32, pixel = 16 * strip + lane / 4;
  const size_t at = ((size_t(blockIdx.z) * launch.pixels + pixel) * launch.groups + group) * 4 + lane % 4;
  if (pixel < launch.pixels) visit(at, low.x, low.y, high.x, high.y);
  if (pixel + 8 < launch.pixels) visit(at + 32 * launch.groups, low.z, low.w, high.z, high.w);
}

// The sums start from the bias and the residual, whose loads then overlap the first rounds'.
DEVICE void start_group(const Conv2dLaunch& launch, int strip, int group, float4& low, float4& high) {
  const float4 bias = launch.bias[4 * group + threadIdx.x % 4];
  for_quartets(launch, strip, group, low, high, [&](size_t at, float& a, float& b, float& c, float& d) {
    const float4 start = bias + unpack_quartet(launch.residual ? launch.residual[at] : uint2{});
    a = start.x, b = start.y, c = start.z, d = start.w;
  });
}

DEVICE void store_group(const Conv2dLaunch& launch, int strip, int group, float4 low, float4 high) {
  if (16 * strip >= launch.pixels) return;
  const int lane = threadIdx.x % 32;
  float2 moments = {0, 0};
  for_quartets(launch, strip, group, low, high, [&](size_t at, float a, float b, float c, float d) {
    launch.output[at] = pack_quartet({a, b, c, d}, launch.relu);
    if (launch.moments) add_moments(moments, {a, b, c, d});
  });
  if (!launch.moments) return;
  moments = {warp_sum(moments.x), warp_sum(moments.y)};
  if (lane == 0) launch.moments[(blockIdx.z * launch.groups + group) * ((launch.pixels + 15) / 16) + strip] = moments;
}

template <int STRIPS, int GROUPS, int IN_FLIGHT>
__global__ void __launch_bounds__(32 * MAX_CONV2D_WARPS) conv2d_kernel(const __grid_constant__ Conv2dLaunch launch) {
  const int warp = threadIdx.x / 32, team = warp / launch.splits, split = warp % launch.splits;
  const int first_strip = (blockIdx.x * launch.teams + team) * STRIPS, first_group = blockIdx.y * GROUPS;

  // While one round is multiplied, the next are on their way.
  RoundReader<STRIPS, GROUPS> reader(launch, first_strip, split);
  Round<STRIPS, GROUPS> rounds[IN_FLIGHT];
  constexpr int PARTS = STRIPS * GROUPS;
  float4 sums[PARTS][2] = {};
  if (launch.bias && split == 0)
#pragma unroll
    for (int i = 0; i < PARTS; i++)
      start_group(launch, first_strip + i / GROUPS, first_group + i % GROUPS, sums[i][0], sums[i][1]);
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; i++) reader.load(rounds[i]);
#pragma unroll 1
  while (reader.unread + IN_FLIGHT > 0)
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (reader.unread + IN_FLIGHT > 0) rounds[i].multiply(sums), reader.load(rounds[i]);

  if (launch.splits == 1) {
#pragma unroll
    for (int i = 0; i < PARTS; i++)
      store_group(launch, first_strip + i / GROUPS, first_group + i % GROUPS, sums[i][0], sums[i][1]);
    return;
  }

  // A team's shares meet in shared memory, as [split][part][half][lane], and are added in a fixed order.
  float4* shares = reinterpret_cast<float4*>(shared_memory()) + team * launch.splits * PARTS * 64 + threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 2 * PARTS; i++) shares[32 * (split * 2 * PARTS + i)] = sums[i / 2][i % 2];
  __syncthreads();
  for (int i = split; i < PARTS; i += launch.splits) {
    float4 low = {}, high = {};
    for (int other = 0; other < launch.splits; other++)
      low = low + shares[64 * (other * PARTS + i)], high = high + shares[64 * (other * PARTS + i) + 32];
    store_group(launch, first_strip + i / GROUPS, first_group + i % GROUPS, low, high);
  }
}

// Python's TILES lists the same.
DPA_EXPORT int dpa_conv2d(const Conv2dLaunch* arguments, void* stream) {
  const int strips = arguments->tile_strips, groups = arguments->tile_groups, parts = strips * groups;
  auto kernel = parts == 1 ? conv2d_kernel<1, 1, 4> : parts == 2 ? conv2d_kernel<1, 2, 3> : conv2d_kernel<2, 2, 2>;
  const int block_pixels = 16 * strips * arguments->teams, threads = 32 * arguments->teams * arguments->splits;
  dim3 blocks((arguments->pixels + block_pixels - 1) / block_pixels, arguments->groups / groups, arguments->images);
  const int shared_bytes = arguments->splits > 1 ? threads * 2 * parts * sizeof(float4) : 0;
  return launch(kernel, blocks, threads, shared_bytes, stream, *arguments);
}
