// Compiled once per instruction set. The linker keeps a single copy of each inline function that files share,
// so this one uses nothing but its own anonymous namespace and the simd types, which differ by instruction
// set.
#include "cpu/panel.h"

#include <cfloat>
#include <cstddef>
#include <experimental/simd>
#include <numbers>

namespace braid::cpu {
namespace {

namespace stdx = std::experimental;
using Vector = stdx::native_simd<float>;
using IntVector = stdx::rebind_simd_t<int, Vector>;

constexpr std::ptrdiff_t kLanes = Vector::size();

// A block of kBlockRows x kVectors accumulators, with its operands, fills the register file.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectors = 4;
#else
constexpr int kVectors = 2;
#endif
constexpr int kBlockRows = 6;
constexpr std::ptrdiff_t kWidth = kVectors * kLanes;

Vector load(const float* from) { return {from, stdx::vector_aligned}; }
void store(float* to, Vector value) { value.copy_to(to, stdx::vector_aligned); }

/// exp(x) * 2^exponent for x <= 0, to within a few ulp. Results that would be subnormal are 0.
Vector scaled_exp(Vector x, int exponent) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  constexpr float kLn2High = 0.693359375F;  // Short, so that its product with an integer is exact.
  constexpr float kLn2Low = -2.12194440e-4F;
  constexpr float kRounder = 0x1.8p23F;  // Adding this leaves the nearest integer in the low bits.

  const Vector rounded = x * kLog2E + kRounder;
  const Vector whole = rounded - kRounder;
  const Vector rest = (x - whole * kLn2High) - whole * kLn2Low;
  Vector series = 1.0F / 720;
  series = series * rest + 1.0F / 120;
  series = series * rest + 1.0F / 24;
  series = series * rest + 1.0F / 6;
  series = series * rest + 0.5F;
  series = series * rest + 1.0F;
  series = series * rest + 1.0F;

  const IntVector biased = (__builtin_bit_cast(IntVector, rounded) & 0xFF) + (127 + exponent);
  Vector result = series * __builtin_bit_cast(Vector, (biased & 0xFF) << 23);
  where(whole < static_cast<float>(-125 - exponent), result) = 0.0F;
  return result;
}

/// A matrix whose elements are broadcast one at a time.
struct Scalars {
  const float* data;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t depth_stride;
};

/// Calls `finish(row, vector, sum over depth of left[row][depth] * panel[depth][vector])` for kRows rows.
template <int kRows, typename Finish>
void multiply_block(Scalars left, int first_row, const float* panel, int depth, Finish finish) {
  Vector sums[kRows][kVectors] = {};
  const float* column = left.data + first_row * left.row_stride;
  for (int index = 0; index < depth; ++index, column += left.depth_stride, panel += kWidth) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Vector scalar = column[row * left.row_stride];
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] += scalar * load(panel + vector * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) finish(first_row + row, vector, sums[row][vector]);
  }
}

template <typename Finish>
void multiply(Scalars left, int rows, const float* panel, int depth, Finish finish) {
  int row = 0;
  for (; row + kBlockRows <= rows; row += kBlockRows)
    multiply_block<kBlockRows>(left, row, panel, depth, finish);
  for (; row + 2 <= rows; row += 2) multiply_block<2>(left, row, panel, depth, finish);
  if (row < rows) multiply_block<1>(left, row, panel, depth, finish);
}

/// Turns one vector's column of scores into weights. Returns the factor that earlier weights shrink by.
Vector update_softmax(const PanelStep& step, int vector) {
  float* const scores = step.scores + vector * kLanes;
  const Vector old_max = load(step.max + vector * kLanes);
  // Starting above -inf keeps the differences below from being NaN when every logit is -inf.
  Vector new_max = old_max;
  where(new_max < -FLT_MAX, new_max) = -FLT_MAX;
  for (int key = 0; key < step.key_count; ++key) {
    const Vector score = load(scores + key * kWidth);
    where(score > new_max, new_max) = score;
  }

  Vector sum = 0.0F;
  for (int key = 0; key < step.key_count; ++key) {
    const Vector weight = scaled_exp(load(scores + key * kWidth) - new_max, step.peak_exponent);
    store(scores + key * kWidth, weight);
    sum += weight;
  }

  const Vector factor = scaled_exp(old_max - new_max, 0);
  store(step.max + vector * kLanes, new_max);
  store(step.sum + vector * kLanes, load(step.sum + vector * kLanes) * factor + sum);
  return factor;
}

void add_bias(float* scores, const float* biases, int rows) {
  for (std::ptrdiff_t at = 0; at < rows * kWidth; at += kLanes) {
    const Vector bias = load(biases + at);
    Vector score = load(scores + at) + bias;
    where(bias < -FLT_MAX, score) = bias;
    store(scores + at, score);
  }
}

[[gnu::flatten]] void run_step(const PanelStep& given) {
  const PanelStep step = given;  // No store can alias a local copy, so its fields stay in registers.
  multiply(
      {step.keys, step.head_dim, 1}, step.key_count, step.queries, step.head_dim,
      [&](int key, int vector, Vector score) { store(step.scores + key * kWidth + vector * kLanes, score); });
  if (step.bias != nullptr) add_bias(step.scores, step.bias, step.key_count);

  Vector factors[kVectors];
  for (int vector = 0; vector < kVectors; ++vector) factors[vector] = update_softmax(step, vector);

  // Each step is summed from zero and then added, which keeps the rounding error of long rows small.
  multiply({step.values, 1, step.value_dim}, step.value_dim, step.scores, step.key_count,
           [&](int channel, int vector, Vector update) {
             float* const output = step.output + channel * kWidth + vector * kLanes;
             store(output, load(output) * factors[vector] + update);
           });
}

/// A `finish` for `multiply`, which adds to rows that lie `stride` apart.
auto add_to(float* sums, std::ptrdiff_t stride) {
  return [=](int row, int vector, Vector update) {
    float* const sum = sums + row * stride + vector * kLanes;
    store(sum, load(sum) + update);
  };
}

/// A rounded LSE can lie below a huge logit, so the weights are held to 1.
void weigh_scores(const PanelStepBack& step) {
  for (int query = 0; query < step.query_count; ++query) {
    for (int vector = 0; vector < kVectors; ++vector) {
      float* const score = step.weights + query * kWidth + vector * kLanes;
      const Vector ceiling = load(step.ceilings + vector * kLanes);
      Vector exponent = (load(score) - step.terms[query].lse) - step.terms[query].remainder;
      where(exponent > ceiling || ceiling < 0, exponent) = ceiling;
      store(score, scaled_exp(exponent, 0));
    }
  }
}

[[gnu::flatten]] void run_step_back(const PanelStepBack& given) {
  const PanelStepBack step = given;
  const int queries = step.query_count;
  multiply({step.queries, step.head_dim, 1}, queries, step.keys, step.head_dim,
           [&](int query, int vector, Vector score) {
             store(step.weights + query * kWidth + vector * kLanes, score);
           });
  if (step.bias != nullptr) add_bias(step.weights, step.bias, queries);
  weigh_scores(step);
  multiply({step.out_gradients, step.value_dim, 1}, queries, step.values, step.value_dim,
           [&](int query, int vector, Vector weight_gradient) {
             const std::ptrdiff_t at = query * kWidth + vector * kLanes;
             store(step.logit_gradients + at,
                   load(step.weights + at) * (weight_gradient - step.terms[query].delta));
           });

  if (step.key_gradients != nullptr) {
    multiply({step.out_gradients, 1, step.value_dim}, step.value_dim, step.weights, queries,
             add_to(step.value_gradients, kWidth));
    multiply({step.queries, 1, step.head_dim}, step.head_dim, step.logit_gradients, queries,
             add_to(step.key_gradients, kWidth));
  }
  const std::ptrdiff_t padded = (step.head_dim + kWidth - 1) / kWidth * kWidth;
  for (std::ptrdiff_t first = 0; first < padded; first += kWidth) {
    multiply({step.logit_gradients, kWidth, 1}, queries, step.key_rows + first * kWidth, kWidth,
             add_to(step.query_gradients + first, padded));
  }
}

}  // namespace

constinit const PanelKernel BRAID_PANEL_KERNEL{BRAID_PANEL_ISA, kWidth, run_step, run_step_back};

}  // namespace braid::cpu
