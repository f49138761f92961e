// Keeps a long sum accurate to fp32.
#pragma once

#include "cuda/tile/accumulator.cuh"

namespace braid::sm80::forward {

/// An addition's rounding error is proportional to the accumulator, and thousands of them would be visible.
/// So every kPeriod steps its leading bits move to a bf16 copy, and only the small remainder is added to.
template <int kChannels>
class TwoLevelAccumulator {
 public:
  using Sums = cuda::Accumulator<kChannels>;

  __device__ __forceinline__ void end_step(Sums& sums) {
    if (++steps_ % kPeriod != 0) return;
    restore(sums);
    const auto take_lead = [](float& sum) {
      const float lead = isfinite(sum) ? __uint_as_float(__float_as_uint(sum) & 0xFFFF0000) : 0;
      sum -= lead;
      return lead;
    };
#pragma unroll
    for (int index = 0; index < Sums::kPerRow; index += 2) {
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row)
        leads_.set_pair(row, index, take_lead(sums.at(row, index)), take_lead(sums.at(row, index + 1)));
    }
  }

  /// Adds the leading bits back.
  __device__ __forceinline__ void restore(Sums& sums) {
    sums.for_each([&](float& sum, int row, int index) { sum += leads_.at(row, index); });
    leads_ = {};
  }

 private:
  static constexpr unsigned kPeriod = 32;

  cuda::Operand<__nv_bfloat16, kChannels> leads_{};
  unsigned steps_ = 0;
};

}  // namespace braid::sm80::forward
