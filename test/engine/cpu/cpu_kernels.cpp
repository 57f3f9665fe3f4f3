// Checks csrc/cpu/ against plain loops where Python cannot load it: under an emulator, and under ThreadSanitizer.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "convolution.h"
#include "elementwise.h"
#include "winograd.h"

namespace {

std::mt19937 generator(0);

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("wrong: %s\n", what);
  std::exit(1);
}

std::vector<float> random_floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
  return values;
}

double half_value(Half bits) {
  return std::ldexp(1024 + (bits & 1023), (bits >> 10 & 31) - 25) * (bits >> 15 ? -1 : 1);
}

// A layer's random scale, shift and residual, and the sums that plain loops expect of it.
struct Result {
  int channels;
  bool relu = generator() % 2;
  std::vector<float> scale, shift, residual, values;
  std::vector<double> sums;

  Result(int rows, int channels)
      : channels(channels),
        scale(random_floats(channels)),
        shift(random_floats(channels)),
        residual(random_floats(generator() % 2 * rows * channels)),
        values(rows * channels),
        sums(rows * channels) {}

  Epilogue output() {
    return {values.data(), scale.data(), shift.data(), residual.empty() ? nullptr : residual.data(), channels, relu};
  }

  void expect_within(double tolerance, const char* what) const {
    for (size_t i = 0; i < sums.size(); ++i) {
      const double exact = sums[i] * scale[i % channels] + shift[i % channels] + (residual.empty() ? 0 : residual[i]);
      expect(std::abs(values[i] - (relu ? std::max(exact, 0.0) : exact)) < tolerance, what);
    }
  }
};

// Runs a layer in which each tap of each row reads any row, or none. `product` is what that adds to one channel.
template <class Product>
Result convolve_at_random(Pool& pool, Convolution layer, int outputs, Product product) {
  Result result(layer.rows, outputs);
  std::vector<Link> links;
  std::vector<int> starts{0};
  for (int first = 0; first < layer.rows; first += BAND) {
    for (int tap = 0; tap < layer.taps; ++tap) {
      for (int row = first; row < std::min(layer.rows, first + BAND); ++row) {
        if (generator() % 4 == 0) continue;
        const int read = generator() % layer.rows;
        links.push_back({read * layer.inputs, row - first});
        for (int o = 0; o < outputs; ++o) result.sums[row * outputs + o] += product(read, tap, o);
      }
      starts.push_back(links.size());
    }
  }
  layer.links = links.data(), layer.link_starts = starts.data(), layer.output = result.output();
  convolve(pool, &layer, 1);
  return result;
}

void check_fp16(Pool& pool, int rows, int inputs, int outputs, int taps) {
  const std::vector<float> x = random_floats(rows * inputs);
  std::vector<Half> weights(divide_up(outputs, PANEL) * taps * inputs * PANEL);
  for (Half& weight : weights) weight = 0x2000 | (generator() & 0x8fff);  // 1/128 to 1/8, of either sign

  const Convolution layer{weights.data(), nullptr, nullptr, x.data(), nullptr, {}, inputs, taps, rows};
  convolve_at_random(pool, layer, outputs, [&](int row, int tap, int o) {
    double sum = 0;
    for (int i = 0; i < inputs; ++i) {
      sum += half_value(weights[((o / PANEL * taps + tap) * inputs + i) * PANEL + o % PANEL]) * x[row * inputs + i];
    }
    return sum;
  }).expect_within(1e-4, "fp16 convolution");
}

// `extreme` makes every product the largest there is, which would overflow an int32 that summed them all.
void check_int8(Pool& pool, int rows, int channels, int outputs, int taps, bool extreme = false) {
  constexpr int TOGETHER = sizeof(Int8Weight);
  const int inputs = divide_up(channels, TOGETHER);
  const std::vector<float> x = extreme ? std::vector<float>(rows * channels, -1) : random_floats(rows * channels);
  std::vector<int8_t> weights(divide_up(outputs, PANEL) * taps * inputs * PANEL * TOGETHER);
  for (int8_t& weight : weights) weight = extreme ? -127 : int(generator() % 255) - 127;
  std::vector<Int8Input> input(rows * inputs);
  const float scale = round_input(x.data(), rows, channels, input.data(), inputs);

  const Convolution layer{weights.data(), nullptr, nullptr, input.data(), &scale, {}, inputs, taps, rows};
  convolve_at_random(pool, layer, outputs, [&](int row, int tap, int o) {
    double sum = 0;
    for (int c = 0; c < channels; ++c) {
      const int place = ((o / PANEL * taps + tap) * inputs + c / TOGETHER) * PANEL + o % PANEL;
      sum += weights[place * TOGETHER + c % TOGETHER] * x[row * channels + c];
    }
    return sum;
  }).expect_within(0.1, "int8 convolution");  // of sums in the thousands
}

void check_winograd(Pool& pool, int images, int height, int width, int inputs, int outputs) {
  constexpr double NODES[] = {0, 1, -1, 2, -2};
  double G[WINDOW][3] = {};  // Lagrange's weights for the nodes, and the leading coefficient for infinity
  G[5][2] = 1;
  for (int i = 0; i < 5; ++i) {
    double denominator = 1;
    for (int j = 0; j < 5; ++j) denominator *= i == j ? 1 : NODES[i] - NODES[j];
    for (int power = 0; power < 3; ++power) G[i][power] = std::pow(NODES[i], power) / denominator;
  }
  const int rows = images * height * width;
  const std::vector<float> x = random_floats(rows * inputs), filters = random_floats(outputs * inputs * 9);
  std::vector<float> weights(divide_up(outputs, PANEL) * POINTS * inputs * PANEL);
  Result result(rows, outputs);
  for (size_t index = 0; index < filters.size(); ++index) {
    const int o = index / 9 / inputs, c = index / 9 % inputs, i = index % 9 / 3, j = index % 3;
    for (int point = 0; point < POINTS; ++point) {
      weights[((o / PANEL * POINTS + point) * inputs + c) * PANEL + o % PANEL] +=
          G[point / WINDOW][i] * filters[index] * G[point % WINDOW][j];
    }
    for (int row = 0; row < rows; ++row) {
      const int down = row / width % height + i - 1, across = row % width + j - 1;
      if (down < 0 || down >= height || across < 0 || across >= width) continue;
      result.sums[row * outputs + o] += filters[index] * x[(row + (i - 1) * width + j - 1) * inputs + c];
    }
  }
  struct alignas(64) CacheLine {
    float values[16];
  };
  std::vector<CacheLine> scratch(pool.threads() * winograd_scratch_size(inputs) / 16);
  convolve(pool, Winograd{weights.data(), x.data(), result.output(), inputs, images, height, width}, scratch[0].values);
  result.expect_within(2e-3, "Winograd");
}

void check_mish() {
  std::vector<float> x = random_floats(10'000), y(x.size());
  for (float& value : x) value *= 200 * value * value;
  x[17] = NAN;
  std::transform(x.begin(), x.end(), y.begin(), [](float value) { return mish(value); });
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = x[i] * std::tanh(std::log1p(std::exp(double(x[i]))));
    expect(i == 17 ? std::isnan(y[i]) : std::abs(y[i] - exact) <= 1e-6 * std::abs(exact) + 1e-15, "mish");
  }
}

void check_group_statistics() {
  constexpr int ROWS = 5, CHANNELS = 57, SIZE = 19;
  const std::vector<float> x = random_floats(ROWS * CHANNELS);
  float mean[CHANNELS], gain[CHANNELS];
  group_statistics(x.data(), ROWS, CHANNELS, CHANNELS, SIZE, mean, gain);
  for (int c = 0; c < CHANNELS; ++c) {
    double average = 0, square = 0;
    for (int i = 0; i < ROWS * CHANNELS; ++i) {
      if (i % CHANNELS / SIZE == c / SIZE) average += x[i] / (ROWS * SIZE), square += x[i] * x[i] / (ROWS * SIZE);
    }
    expect(std::abs(mean[c] - average) < 1e-5, "group mean");
    expect(std::abs(gain[c] - 1 / std::sqrt(square - average * average + NORM_EPSILON)) < 1e-5, "group gain");
  }
}

// The pauses let workers, and the caller, fall asleep: a lost wake-up would hang here.
void check_pool(Pool& pool) {
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::microseconds(400)); };
  for (int job = 0; job < 2000; ++job) {
    std::vector<int> calls(job % 9);
    pool.for_each(calls.size(), [&](int item) {
      if (job % 50 == 0) pause();
      ++calls[item];
    });
    for (int count : calls) expect(count == 1, "each item once");
    if (job % 70 == 0) pause();
  }
}

}  // namespace

int main() {
  Pool pool(3);
  for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 64, 131}) {
    check_fp16(pool, rows, 70, 33, 5);
    check_fp16(pool, rows, 1, 2, 1);
    check_int8(pool, rows, 141, 33, 5);
    check_int8(pool, rows, 1, 2, 1);
  }
  check_int8(pool, 4, 1500, 32, 2, /*extreme=*/true);
  check_winograd(pool, 1, 1, 1, 16, 16);
  check_winograd(pool, 2, 9, 6, 80, 112);
  check_winograd(pool, 3, 19, 26, 16, 48);
  check_mish();
  check_group_statistics();
  check_pool(pool);
  std::printf("correct with %d lanes\n", LANES);
}
