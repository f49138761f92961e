// All that happens to an assignment's queries between their landing and the math.
#pragma once

#include "cuda/sm90/forward/query_shift.cuh"
#include "cuda/sm90/forward/query_transform.cuh"

namespace braid::sm90::forward {

class QueryPreparation {
 public:
  __device__ QueryPreparation(const Params& params, const Assignment& assignment)
      : params_(params), assignment_(assignment) {}

  [[nodiscard]] __device__ bool is_needed() const {
    return transforms() || shifts() ||
           cuda::any_lane((plan::Bits::first(kTileRows) - assignment_.live).any());
  }

  /// A warp prepares its combs, with kRows rows in flight.
  template <int kRows, typename Config>
  __device__ __forceinline__ void run(Shared<Config>& shared, Combs combs) const {
    if (transforms()) QueryTransform<Config, kRows>(params_, assignment_).run(shared, combs);
    __syncwarp();
    if (shifts()) QueryShift<Config>(params_, shared, assignment_).run(combs);
    __syncwarp();

    // A warp's rows move their references together, so what a hidden row held could change how others round.
    std::uint32_t own = 0;
    combs.for_each([&](int comb) { own |= 0x01010101U << comb; });
    shared.queries.clear_rows(plan::Bits{{own, own, own, own}} - assignment_.live);
  }

 private:
  [[nodiscard]] __device__ bool transforms() const {
    return cuda::any_lane(!assignment_.facts.transform.is_identity()) || params_.query_sign != 1;
  }

  [[nodiscard]] __device__ bool shifts() const {
    return cuda::any_lane(!params_.plan.legs[assignment_.leg].shift.is_identity());
  }

  const Params& params_;
  const Assignment& assignment_;
};

}  // namespace braid::sm90::forward
