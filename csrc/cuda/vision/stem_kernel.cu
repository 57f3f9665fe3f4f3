// ResNet's stem: the 7x7 convolution with stride 2 and the 3x3 max pool with stride 2, in one pass. What lies between
// the two is the encoder's largest tensor, and here it never leaves the registers.
//
// A warp keeps one group's weights in registers, and walks down a strip of 16 columns. An input pixel has 4 channels,
// so a row of the filter is one round of conv2d_kernel.cu, and the next column starts one octet on. Lane 4g + q makes
// columns 2g and 2g + 1. The pool also needs column 2g - 1, which g = 0 lacks, so a strip gives 7 pooled columns.
//
// GroupNorm should come before the pool, but needs the whole image first. It keeps the order of a channel's values, or
// reverses it if its weight is negative. So this pools first, taking the least in those channels, and the norm follows.
#include "quartet.cuh"

struct StemLaunch {
  const uint4* input;    // [image][row][octet]
  const uint4* weights;  // [group][filter row][half of the group][lane]
  const float4* bias;
  const uint2* signs;  // fp16: the sign bit is set where the least is wanted
  uint2* output;       // [image][row][column][quartet]
  float2* moments;     // [image][group][block], of the values before the pool. If null, ReLU is applied
  int images, rows, row_octets, groups;
  int block_rows;  // of the output
};

constexpr int STEM_FILTER_ROWS = 7, STEM_STRIP_COLUMNS = 7, MAX_STEM_GROUPS = 4, STEM_BLOCKS_AT_ONCE = 3;
constexpr uint32_t MINUS_INFINITIES = 0xfc00fc00;

DPA_INLINE int halved(int size) { return (size + 1) / 2; }
DEVICE uint2 larger(uint2 a, uint2 b) { return {larger_halves(a.x, b.x), larger_halves(a.y, b.y)}; }
DEVICE uint2 flipped(uint2 quartet, uint2 signs) { return {quartet.x ^ signs.x, quartet.y ^ signs.y}; }

__global__ void __launch_bounds__(32 * MAX_STEM_GROUPS, STEM_BLOCKS_AT_ONCE)
    stem_kernel(const __grid_constant__ StemLaunch launch) {
  const int group = threadIdx.x / 32, lane = threadIdx.x % 32, quartet = 4 * group + lane % 4;
  const int rows = halved(halved(launch.rows)), columns = halved(launch.row_octets);
  const int column = STEM_STRIP_COLUMNS * blockIdx.x + lane / 4 - 1;
  const int first_row = blockIdx.y * launch.block_rows, end_row = min(first_row + launch.block_rows, rows);
  const bool owns_column = lane >= 4 && column < columns;
  const float4 bias = launch.bias[quartet];
  const uint2 signs = launch.signs[quartet];
  uint4 weights[STEM_FILTER_ROWS][2];
#pragma unroll
  for (int i = 0; i < 2 * STEM_FILTER_ROWS; i++)
    weights[i / 2][i % 2] = launch.weights[(2 * STEM_FILTER_ROWS * group + i) * 32 + lane];

  // The input under the filter, for the lane's two columns, and the two rows that the next step needs.
  uint4 window[STEM_FILTER_ROWS + 2][2];
  const uint4* image = launch.input + size_t(blockIdx.z) * launch.rows * launch.row_octets;
  auto load = [&](int filter_row, int y) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = 2 * y - 3 + filter_row, octet = 2 * column + i - 2 + lane % 4;
      const bool inside = unsigned(row) < unsigned(launch.rows) && unsigned(octet) < unsigned(launch.row_octets);
      window[filter_row][i] = inside ? image[row * launch.row_octets + octet] : uint4{};
    }
  };
#pragma unroll
  for (int i = 0; i < STEM_FILTER_ROWS; i++) load(i, 2 * first_row - 1);

  float2 moments = {0, 0};
  uint2 best = {MINUS_INFINITIES, MINUS_INFINITIES};
#pragma unroll 1
  for (int y = 2 * first_row - 1; y < 2 * end_row; y++) {
    load(STEM_FILTER_ROWS, y), load(STEM_FILTER_ROWS + 1, y);
    float4 sums[2] = {{bias.x, bias.y, bias.x, bias.y}, {bias.z, bias.w, bias.z, bias.w}};
#pragma unroll
    for (int i = 0; i < STEM_FILTER_ROWS; i++) {
      multiply_round(sums, window[i], weights[i]);
      window[i][0] = window[i + 2][0], window[i][1] = window[i + 2][1];
    }

    const float4 pair[2] = {{sums[0].x, sums[0].y, sums[1].x, sums[1].y}, {sums[0].z, sums[0].w, sums[1].z, sums[1].w}};
    uint2 packed[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const bool inside = unsigned(y) < unsigned(halved(launch.rows)) && unsigned(2 * column + i) < launch.row_octets;
      packed[i] = inside ? flipped(pack_quartet(pair[i]), signs) : uint2{MINUS_INFINITIES, MINUS_INFINITIES};
      if (launch.moments && inside && owns_column && y >= 2 * first_row) add_moments(moments, pair[i]);
    }
    const int left = (lane + 28) % 32;
    const uint2 before = {__shfl_sync(0xffffffff, packed[1].x, left), __shfl_sync(0xffffffff, packed[1].y, left)};
    const uint2 of_row = larger(before, larger(packed[0], packed[1]));
    best = larger(best, of_row);
    if (y % 2 == 0) continue;
    // An odd row ends one pool's window and begins the next.
    if (owns_column && y > 2 * first_row) {
      const size_t pixel = (size_t(blockIdx.z) * rows + y / 2) * columns + column;
      launch.output[pixel * 4 * launch.groups + quartet] = launch.moments ? flipped(best, signs) : larger(best, {});
    }
    best = of_row;
  }
  if (!launch.moments) return;
  moments = {warp_sum(moments.x), warp_sum(moments.y)};
  const int partial = ((blockIdx.z * launch.groups + group) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (lane == 0) launch.moments[partial] = moments;
}

DPA_EXPORT int dpa_stem(const StemLaunch* arguments, void* stream) {
  const int rows = halved(halved(arguments->rows)), columns = halved(arguments->row_octets);
  dim3 blocks((columns + STEM_STRIP_COLUMNS - 1) / STEM_STRIP_COLUMNS,
              (rows + arguments->block_rows - 1) / arguments->block_rows, arguments->images);
  return launch(stem_kernel, blocks, 32 * arguments->groups, 0, stream, *arguments);
}
