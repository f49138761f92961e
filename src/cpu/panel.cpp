// Highway compiles this file once for each instruction set, into a namespace of its own.
#include "cpu/panel.h"

#include <cfloat>
#include <cstddef>
#include <iterator>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include "cpu/element.h"
#include "cpu/prefetch.h"

#ifdef BRAID_HIGHWAY
// Later extensions add nothing to fp32 products. Vectors of unknown length cannot be held in arrays.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#if !HWY_ARCH_X86
#define HWY_COMPILE_ONLY_STATIC
#endif
#define HWY_TARGET_INCLUDE "cpu/panel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#else
#include "cpu/plain_simd.h"
#endif

HWY_BEFORE_NAMESPACE();
namespace braid::cpu::HWY_NAMESPACE {
namespace {

#ifdef BRAID_HIGHWAY
namespace hn = hwy::HWY_NAMESPACE;
constexpr const char* kIsa = HWY_TARGET == HWY_AVX3            ? "avx512"
                             : HWY_TARGET == HWY_AVX2          ? "avx2"
                             : HWY_TARGET == HWY_STATIC_TARGET ? "baseline"
                                                               : "ssse3";
constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;
#else
constexpr const char* kIsa = "baseline";
constexpr int kRegisters = 16;
#endif

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::uint32_t> kWords;
using Vector = decltype(hn::Set(kFloats, 0.0F));

constexpr std::ptrdiff_t kLanes = hn::MaxLanes(kFloats);

// A block of kBlockRows x kVectors accumulators, with its operands, fills the register file.
constexpr int kBlockRows = 6;
constexpr int kVectors = kRegisters / 8;
constexpr std::ptrdiff_t kWidth = kVectors * kLanes;
static_assert(kWidth <= kMaxWidth);

/// How many vectors are exponentiated together.
constexpr int kGroupVectors = 4;

Vector broadcast(float value) { return hn::Set(kFloats, value); }
Vector load(const float* from) { return hn::Load(kFloats, from); }
void store(float* to, Vector value) { hn::Store(value, kFloats, to); }

/// max(x, floor), which propagates a NaN in `x`. Highway's Max need not.
Vector at_least(Vector x, Vector floor) { return hn::IfThenElse(x < floor, floor, x); }

/// exp(x) * 2^exponent for x <= 0, to within a few ulp. Subnormal results are flushed to 0, since they would
/// slow down the products.
class ScaledExp {
 public:
  explicit ScaledExp(int exponent)
      : rounder_(kRounder + static_cast<float>(kBias + exponent)),
        floor_(static_cast<float>(-kBias - exponent) / kLog2E) {}

  /// Interleaves several vectors, to hide the latency of each instruction.
  template <int kCount>
  void apply(Vector (&x)[kCount]) const {
    const Vector rounder = broadcast(rounder_);
    Vector rounded[kCount];
    Vector rest[kCount];
    for (int index = 0; index < kCount; ++index) {
      const Vector bounded = at_least(x[index], broadcast(floor_));
      rounded[index] = hn::MulAdd(bounded, broadcast(kLog2E), rounder);
      rest[index] = hn::MulAdd(bounded, broadcast(kLog2E), rounder - rounded[index]);
      x[index] = broadcast(2 * kSeries[0]);
    }
    HWY_UNROLL(5)
    for (int term = 1; term < 6; ++term) {
      for (int index = 0; index < kCount; ++index)
        x[index] = hn::MulAdd(x[index], rest[index], broadcast(2 * kSeries[term]));
    }
    for (int index = 0; index < kCount; ++index)
      x[index] = x[index] * hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, rounded[index])));
  }

 private:
  // NOLINTNEXTLINE(modernize-use-std-numbers): they are fitted, and ln 2 would fit worse.
  static constexpr float kSeries[] = {0.0013264727F, 0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1};
  static constexpr float kLog2E = std::numbers::log2e_v<float>;
  static constexpr float kRounder = 0x1.8p23F;  ///< Adding this leaves the nearest integer in the low bits.
  static constexpr int kBias = 126;             ///< fp32's exponent bias, less 1 as the series is doubled.

  float rounder_;
  float floor_;  ///< Here the exponent's bits are 0, and so is the result.
};

Vector tanh(Vector x) {
  const Vector one = broadcast(1);
  Vector decay[] = {broadcast(-2) * hn::Abs(x)};
  ScaledExp(0).apply(decay);
  const Vector quotient = hn::CopySign((one - decay[0]) / (one + decay[0]), x);

  // Near 0, 1 - exp(-2|x|) cancels, so the Taylor series is used.
  const Vector square = x * x;
  Vector series = broadcast(62.0F / 2835);
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
    series = hn::MulAdd(series, square, broadcast(term));
  return hn::IfThenElse(square < broadcast(0.09F), x * series, quotient);
}

/// A matrix whose elements are broadcast one at a time.
struct Scalars {
  const float* data;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t depth_stride;
};

Scalars by_rows(const Rows& rows, int first) { return {rows.data + first * rows.pitch, rows.pitch, 1}; }
Scalars by_channels(const Rows& rows, int first) { return {rows.data + first * rows.pitch, 1, rows.pitch}; }

/// target = target * kept + left @ right, where `kept` has a factor for each lane.
///
/// The sum starts from zero and is then added, which keeps the rounding error of long rows small.
struct Product {
  int rows;
  int depth;
  Scalars left;
  const float* right;
  std::ptrdiff_t right_pitch = kWidth;
  float* target;
  std::ptrdiff_t target_pitch = kWidth;
  const Vector* kept = nullptr;  ///< If it is null, the target is not read.
  Transfer* transfer = nullptr;
};

/// Accumulator i is vector i % kVectors of row i / kVectors. Folds keep them in registers with any compiler.
template <int... kSum>
void multiply_block(const Product& product, int first_row, std::integer_sequence<int, kSum...> /*sums*/) {
  Vector sums[sizeof...(kSum)];
  ((sums[kSum] = broadcast(0)), ...);
  const Scalars left = product.left;
  const float* column = left.data + first_row * left.row_stride;
  const float* right = product.right;
  HWY_UNROLL(4)
  for (int index = product.depth; index > 0;
       --index, column += left.depth_stride, right += product.right_pitch) {
    ((sums[kSum] = hn::MulAdd(broadcast(column[kSum / kVectors * left.row_stride]),
                              load(right + kSum % kVectors * kLanes), sums[kSum])),
     ...);
  }

  const std::ptrdiff_t pitch = product.target_pitch;
  float* const target = product.target + first_row * pitch;
  const auto at = [=](int sum) { return target + sum / kVectors * pitch + sum % kVectors * kLanes; };
  if (const Vector* kept = product.kept) {
    (store(at(kSum), hn::MulAdd(load(at(kSum)), kept[kSum % kVectors], sums[kSum])), ...);
  } else {
    (store(at(kSum), sums[kSum]), ...);
  }
}

template <int kRows>
constexpr std::make_integer_sequence<int, kRows * kVectors> kSumsOfRows{};

void widen_row(const Transfer::Part& part, int row, bool prefetches) {
  const std::byte* const source = part.source + row * part.stride;
  float* const target = part.target.data + row * part.target.pitch;
  const int channels = part.target.channels;
  const auto widen = [&, factor = part.factor]<typename Element>(const Element* from, auto convert) {
    for (std::size_t byte = 0; prefetches && byte < channels * sizeof(Element); byte += kLineBytes)
      prefetch(source + kPrefetchRows * part.stride + byte);
    for (int channel = 0; channel < channels; ++channel) target[channel] = convert(from[channel]) * factor;
  };
  const auto* const halves = reinterpret_cast<const std::uint16_t*>(source);
  if (part.dtype == DType::kFloat32) {
    widen(reinterpret_cast<const float*>(source), [](float value) { return value; });
  } else if (part.dtype == DType::kBFloat16) {
    widen(halves, [](std::uint16_t bits) { return widen_bfloat(bits); });
  } else {
    widen(halves, [](std::uint16_t bits) { return widen_half(bits); });
  }
}

HWY_NOINLINE HWY_FLATTEN void advance(Transfer& transfer) {
  const int row = transfer.done++;
  HWY_UNROLL(1)
  for (const Transfer::Part& part : transfer.parts) widen_row(part, row, row + kPrefetchRows < transfer.rows);
}

void complete(Transfer& transfer) {
  while (transfer.done < transfer.rows) advance(transfer);
}

HWY_NOINLINE HWY_FLATTEN void multiply(const Product& product) {
  Transfer* const transfer = product.transfer;
  for (int row = 0; row < product.rows;) {
    if (transfer != nullptr && transfer->done < transfer->rows) advance(*transfer);
    // Two blocks of 4 rows beat one of 6 and one of 2, which has too few sums to hide an FMA's latency.
    if (const int left = product.rows - row; left >= kBlockRows && left != 8) {
      multiply_block(product, row, kSumsOfRows<kBlockRows>);
      row += kBlockRows;
    } else if (left >= 4) {
      multiply_block(product, row, kSumsOfRows<4>);
      row += 4;
    } else {
      multiply_block(product, row++, kSumsOfRows<1>);
    }
  }
}

/// s = softcap * tanh(s / softcap). Calls `visit(row, lane, slope)` with the derivative, 1 - tanh^2.
template <typename Visit>
void apply_softcap(float softcap, int rows, float* scores, Visit visit) {
  for (int row = 0; softcap > 0 && row < rows; ++row, scores += kWidth) {
    for (std::ptrdiff_t lane = 0; lane < kWidth; lane += kLanes) {
      const Vector share = tanh(load(scores + lane) * broadcast(1 / softcap));
      store(scores + lane, share * broadcast(softcap));
      visit(row, lane, broadcast(1) - share * share);
    }
  }
}

/// Turns infinite scores into NaN, since one that overflowed to -inf would look masked, and a row of them
/// like a row with no key. Without a mask, checking one key is enough to catch such a row.
void expose_overflow(const PanelMask& mask, float* scores) {
  const int keys = mask.visible == nullptr && mask.bias == nullptr ? 1 : mask.end - mask.begin;
  for (float* at = scores; at < scores + keys * kWidth; at += kLanes)
    store(at, hn::MulAdd(load(at), broadcast(0), load(at)));
}

void apply_mask(const PanelMask& mask, float* scores) {
  if (mask.visible == nullptr && mask.bias == nullptr) return;
  for (int row = mask.begin; row < mask.end; ++row, scores += kWidth) {
    for (std::ptrdiff_t lane = 0; lane < kWidth; lane += kLanes) {
      Vector bias = mask.bias != nullptr ? load(mask.bias + row * kWidth + lane) : broadcast(0);
      if (mask.visible != nullptr) {
        const auto word = hn::Load(kWords, mask.visible + row / 32 * kWidth + lane);
        const auto is_visible = hn::RebindMask(kFloats, hn::TestBit(word, hn::Set(kWords, 1U << row % 32)));
        bias = hn::IfThenElse(is_visible, bias, broadcast(-std::numeric_limits<float>::infinity()));
      }
      store(scores + lane, hn::IfThenElse(bias < broadcast(-FLT_MAX), bias, load(scores + lane) + bias));
    }
  }
}

/// Multiplies the step's rows [mask.begin, mask.end) by a panel: S^T forward, and S backward.
void score(const Rows& rows, const float* panel, const PanelMask& mask, Transfer* transfer, float* scores) {
  multiply({.rows = mask.end - mask.begin,
            .depth = rows.channels,
            .left = by_rows(rows, mask.begin),
            .right = panel,
            .target = scores,
            .transfer = transfer});
}

/// Calls `visit(count, row)` for groups of rows that hold kGroupVectors vectors, and then for single ones.
template <typename Visit>
void for_each_group(int rows, Visit visit) {
  constexpr int kGroupRows = kGroupVectors / kVectors;
  int row = 0;
  for (; row + kGroupRows <= rows; row += kGroupRows)
    visit(std::integral_constant<int, kGroupRows * kVectors>{}, row);
  for (; row < rows; ++row) visit(std::integral_constant<int, kVectors>{}, row);
}

/// The online softmax: turns S into P in place, and returns the rescale factors exp(old max - new max).
void update_softmax(const PanelStep& step, int keys, Vector (&factors)[kVectors]) {
  // Starting above -inf keeps differences from being NaN when every logit is -inf.
  Vector maxima[kVectors];
  for (int vector = 0; vector < kVectors; ++vector)
    maxima[vector] = at_least(load(step.max + vector * kLanes), broadcast(-FLT_MAX));
  float* const scores = step.scores;
  for (int key = 0; key < keys; ++key) {
    HWY_UNROLL(4)
    for (int vector = 0; vector < kVectors; ++vector)
      maxima[vector] = at_least(maxima[vector], load(scores + key * kWidth + vector * kLanes));
  }

  const ScaledExp scaled_exp(step.peak_exponent);
  Vector sums[kVectors];
  for (Vector& sum : sums) sum = broadcast(0);
  for_each_group(keys, [&]<int kCount>(std::integral_constant<int, kCount>, int key) HWY_ATTR {
    float* const group = scores + key * kWidth;
    Vector weights[kCount];
    for (int index = 0; index < kCount; ++index)
      weights[index] = load(group + index * kLanes) - maxima[index % kVectors];
    scaled_exp.apply(weights);
    for (int index = 0; index < kCount; ++index) {
      store(group + index * kLanes, weights[index]);
      sums[index % kVectors] = sums[index % kVectors] + weights[index];
    }
  });

  for (int vector = 0; vector < kVectors; ++vector)
    factors[vector] = load(step.max + vector * kLanes) - maxima[vector];
  ScaledExp(0).apply(factors);
  for (int vector = 0; vector < kVectors; ++vector) {
    store(step.max + vector * kLanes, maxima[vector]);
    store(step.sum + vector * kLanes,
          hn::MulAdd(load(step.sum + vector * kLanes), factors[vector], sums[vector]));
  }
}

HWY_FLATTEN void run_step(const PanelStep& step) {
  const int keys = step.mask.end - step.mask.begin;
  score(step.keys, step.queries, step.mask, step.transfer, step.scores);
  expose_overflow(step.mask, step.scores);
  apply_softcap(step.softcap, keys, step.scores, [](auto...) HWY_ATTR {});
  apply_mask(step.mask, step.scores);
  Vector factors[kVectors];
  update_softmax(step, keys, factors);
  multiply({.rows = step.values.channels,
            .depth = keys,
            .left = by_channels(step.values, step.mask.begin),
            .right = step.scores,
            .target = step.output,
            .kept = factors,
            .transfer = step.transfer});
}

/// Computes P = exp(S - LSE) and dS = P * (dP - delta), both in place.
void softmax_backward(const PanelStepBack& step) {
  const ScaledExp scaled_exp(0);
  const QueryTerms* const terms = step.terms + step.mask.begin;
  const std::ptrdiff_t pitch = step.logit_gradients.pitch;
  float* const gradients = step.logit_gradients.data + step.mask.begin * pitch;
  float* const scores = step.weights;
  const float* const ceilings = step.ceilings;
  for_each_group(step.mask.end - step.mask.begin,
                 [&]<int kCount>(std::integral_constant<int, kCount>, int first) HWY_ATTR {
                   Vector weights[kCount];
                   for (int index = 0; index < kCount; ++index) {
                     const QueryTerms& query = terms[first + index / kVectors];
                     const Vector ceiling = load(ceilings + index % kVectors * kLanes);
                     const Vector score = load(scores + first * kWidth + index * kLanes);
                     const Vector log_weight = (score - broadcast(query.lse)) - broadcast(query.remainder);
                     // A rounded LSE can be below a huge logit, so P is clamped to 1, or to 0 for a dead key.
                     weights[index] = hn::IfThenElse(hn::Or(ceiling < log_weight, ceiling < broadcast(0)),
                                                     ceiling, log_weight);
                   }
                   scaled_exp.apply(weights);
                   for (int index = 0; index < kCount; ++index) {
                     const int query = first + index / kVectors;
                     float* const gradient = gradients + query * pitch + index % kVectors * kLanes;
                     store(scores + first * kWidth + index * kLanes, weights[index]);
                     store(gradient, weights[index] * (load(gradient) - broadcast(terms[query].delta)));
                   }
                 });
}

HWY_FLATTEN void run_step_back(const PanelStepBack& step) {
  const int first = step.mask.begin;
  const int queries = step.mask.end - first;
  float* const logit_gradients = step.logit_gradients.data + first * step.logit_gradients.pitch;
  score(step.queries, step.keys, step.mask, step.transfer, step.weights);
  multiply({.rows = queries,
            .depth = step.out_gradients.channels,
            .left = by_rows(step.out_gradients, first),
            .right = step.values,
            .target = logit_gradients,
            .target_pitch = step.logit_gradients.pitch,
            .transfer = step.transfer});
  apply_softcap(step.softcap, queries, step.weights,
                [&](int row, std::ptrdiff_t lane, Vector slope) HWY_ATTR {
                  float* const gradient = logit_gradients + row * step.logit_gradients.pitch + lane;
                  const Vector delta = broadcast(step.terms[first + row].delta);
                  store(gradient, hn::MulAdd(load(gradient) - delta, slope, delta));
                });
  apply_mask(step.mask, step.weights);
  softmax_backward(step);
  if (step.key_gradients == nullptr) return;

  Vector ones[kVectors];
  for (Vector& one : ones) one = broadcast(1);
  multiply({.rows = step.out_gradients.channels,
            .depth = queries,
            .left = by_channels(step.out_gradients, first),
            .right = step.weights,
            .target = step.value_gradients,
            .kept = ones});
  multiply({.rows = step.queries.channels,
            .depth = queries,
            .left = by_channels(step.queries, first),
            .right = logit_gradients,
            .right_pitch = step.logit_gradients.pitch,
            .target = step.key_gradients,
            .kept = ones});
}

void find_query_gradients(const QueryGradientStep& step) {
  for (int channel = 0; channel < step.query_gradients.channels; channel += kWidth) {
    multiply({.rows = step.query_count,
              .depth = step.logit_gradients.channels,
              .left = by_rows(step.logit_gradients, 0),
              .right = step.keys + channel / kWidth * step.group_stride,
              .target = step.query_gradients.data + channel,
              .target_pitch = step.query_gradients.pitch});
  }
}

void score_rows(const Rows& rows, int count, const float* panel, float* scores) {
  score(rows, panel, {.end = count}, nullptr, scores);
}

float dot(const float* left, const float* right, int count) {
  Vector sum = broadcast(0);
  for (int index = 0; index < count; ++index)
    sum = hn::MulAdd(broadcast(left[index]), broadcast(right[index]), sum);
  return hn::GetLane(sum);
}

}  // namespace
}  // namespace braid::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace braid::cpu::HWY_NAMESPACE {
namespace {

/// This is compiled for the baseline, so that any processor can list all kernels.
PanelKernel kernel() {
  return {kIsa, kWidth, run_step, run_step_back, find_query_gradients, complete, score_rows, dot};
}

}  // namespace
}  // namespace braid::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace braid::cpu {

#ifdef BRAID_HIGHWAY
namespace {

HWY_EXPORT(kernel);

/// `targets` has a bit for each of Highway's targets. Lower bits are better ones.
std::vector<PanelKernel> kernels_for(std::int64_t targets) {
  const auto& table = HWY_DISPATCH_TABLE(kernel);
  std::vector<PanelKernel> kernels;
  for (; targets != 0; targets &= targets - 1) {
    hwy::ChosenTarget best;
    best.Update(targets);
    kernels.push_back(table[std::size(table) == 1 ? 0 : best.GetIndex()]());
  }
  return kernels;
}

}  // namespace

std::vector<PanelKernel> built_kernels() { return kernels_for(HWY_TARGETS); }
std::vector<PanelKernel> supported_kernels() {
  return kernels_for(HWY_TARGETS & (HWY_SUPPORTED_TARGETS | HWY_STATIC_TARGET));
}
#else
std::vector<PanelKernel> built_kernels() { return {plain::kernel()}; }
std::vector<PanelKernel> supported_kernels() { return built_kernels(); }
#endif

}  // namespace braid::cpu
#endif
