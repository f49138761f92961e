// Turns a step's integer scores into P in E4M3, with no exponential.
//
// A float's bits are nearly linear in its logarithm: in E4M3, adding 8 to the code doubles the value. So
//   code = round(126 + 8 * log2(e) * (logit - the step's row maximum))
// is read directly as the weight. This interpolates linearly between powers of two, which errs less than
// rounding to three mantissa bits does. The denominator sums the same approximate weights.
#pragma once

#include <numbers>

#include "cuda/attention/mask.cuh"
#include "cuda/ptx/bytes.cuh"
#include "cuda/quant/queries.cuh"
#include "cuda/sm90/eight_bit/params.h"

namespace braid::sm90::eight_bit {

using quant::Block;
using quant::RowTerms;

/// A step's int8 dot products Q K^T, plus kOffset, so that none is negative.
struct Products {
  /// One extra wgmma adds this, as the dot product of two vectors of 32 bytes that are all 255.
  static constexpr int kOffset = 32 * UINT8_MAX * UINT8_MAX;
  static_assert(kOffset > kChannels * INT8_MAX * -INT8_MIN);

  int values[cuda::kLaneRows * cuda::StepScores::kPerRow];

  __device__ int& at(int row, int index) { return values[cuda::StepScores::position(row, index)]; }
  [[nodiscard]] __device__ int at(int row, int index) const {
    return values[cuda::StepScores::position(row, index)];
  }

  /// The maximum over this lane's columns. Two independent chains halve the latency.
  [[nodiscard]] __device__ int row_max(int row) const {
    int highest[2] = {at(row, 0), at(row, 1)};
#pragma unroll
    for (int index = 2; index < cuda::StepScores::kPerRow; index += 2)
      highest[index / 2 % 2] = __vimax3_s32(highest[index / 2 % 2], at(row, index), at(row, index + 1));
    return max(highest[0], highest[1]);
  }

  [[nodiscard]] __device__ __forceinline__ cuda::StepScores logits(const Block& block,
                                                                   const RowTerms& terms) const {
    cuda::StepScores logits;
    quant::for_each_score(logits, block.key_scales, [&](float& logit, int row, int index, float scale) {
      logit =
          fmaf(static_cast<float>(at(row, index) - kOffset) * scale, terms.factors[row], terms.biases[row]);
    });
    return logits;
  }
};

class Weights {
 public:
  cuda::Operand<std::uint8_t, kBlockKeys> codes;
  float maxima[cuda::kLaneRows];  ///< Each row's largest logit, which gets kTopCode.

  /// The general path. In a row that sees no key the formula gives NaN, which converts to code 0.
  __device__ __forceinline__ void encode(const cuda::StepScores& logits) {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      float peak = logits.at(row, 0);
#pragma unroll
      for (int index = 1; index < kPerRow; ++index) peak = ptx::max_or_nan(peak, logits.at(row, index));
      maxima[row] = quad_reduce(peak, ptx::max_or_nan);
      const float slope = fminf(kCodesPerNat, kLargestRise * ptx::reciprocal(fabsf(maxima[row])));
      const float offset = fmaf(-maxima[row], slope, kTopCode);
      const auto code = [&](int index) { return fmaf(logits.at(row, index), slope, offset); };
#pragma unroll
      for (int index = 0; index < kPerRow; index += 4) {
        codes.set_four(row, index,
                       ptx::pack_integers<std::uint8_t>(
                           {code(index), code(index + 1), code(index + 2), code(index + 3)}));
      }
    }
  }

  /// The fast path, for a uniform block: its keys share a scale and none is masked.
  ///
  /// A small non-negative integer has the bits of a subnormal float, so one FMA scales it and rounds it to an
  /// integer again. A negative code comes out with its sign bit set, and is clamped to 0.
  __device__ __forceinline__ void encode(const Products& products, const int (&lane_peaks)[cuda::kLaneRows],
                                         float key_scale, const RowTerms& terms) {
    Products unclamped;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const int peak = quad_reduce(lane_peaks[row], [](int a, int b) { return max(a, b); });
      const float unit = terms.factors[row] * key_scale;
      maxima[row] = fmaf(static_cast<float>(peak - Products::kOffset), unit, terms.biases[row]);

      // The offset must be an integer too, so the slope is adjusted slightly to map the peak onto kTopCode.
      const int rise = min(__float_as_int(__int_as_float(peak) * (unit * kCodesPerNat)), kLargestRise);
      const float slope = static_cast<float>(rise) * ptx::reciprocal(static_cast<float>(peak));
      const float offset = __int_as_float(kTopCode) - __int_as_float(rise);
#pragma unroll
      for (int index = 0; index < kPerRow; ++index)
        unclamped.at(row, index) =
            __float_as_int(fmaf(__int_as_float(products.at(row, index)), slope, offset));
    }
#pragma unroll
    for (int index = 0; index < kPerRow; index += 4) {
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row) {
        const auto code = [&](int on) { return unclamped.at(row, index + on); };
        codes.set_four(row, index, ptx::pack_clamped<std::uint8_t>({code(0), code(1), code(2), code(3)}));
      }
    }
  }

 private:
  static constexpr int kPerRow = cuda::StepScores::kPerRow;
  static constexpr float kCodesPerNat = 8 * std::numbers::log2e_v<float>;

  /// The code of 448. The interpolation error there equals its average, so the LSE needs no correction.
  static constexpr int kTopCode = 126;

  /// Caps slope * peak, in codes, since the rounding error of a larger one could reach the code of NaN. The
  /// cap flattens the slope only for logits so large that their quantisation error already dominates.
  static constexpr int kLargestRise = 1 << 20;

  template <typename Number, typename Op>
  __device__ static Number quad_reduce(Number own, Op op) {
#pragma unroll
    for (int distance = 1; distance < cuda::kQuadLanes; distance *= 2)
      own = op(own, __shfl_xor_sync(cuda::kAllLanes, own, distance));
    return own;
  }
};

}  // namespace braid::sm90::eight_bit
