// All that happens to an assignment's queries between their landing in shared memory and the math.
#pragma once

#include "cuda/forward/query_shift.cuh"
#include "cuda/forward/query_transform.cuh"

namespace braid::cuda {

/// `Tile` is a SwizzledTile.
template <typename Tile>
class QueryPreparation {
 public:
  __device__ QueryPreparation(const ForwardParams& params, const QueryAssignment& assignment, Tile& queries)
      : params_(params), assignment_(assignment), queries_(queries) {}

  [[nodiscard]] __device__ bool changes_rows() const { return kFuses && (transforms() || shifts()); }

  [[nodiscard]] __device__ bool is_needed() const {
    return changes_rows() || any_lane((plan::Bits::first(Tile::kRows) - assignment_.live).any());
  }

  /// A warp prepares its combs, with kRows rows in flight.
  template <int kRows>
  __device__ __forceinline__ void run(Combs combs) const {
    if constexpr (kFuses) {
      if (transforms()) transform<kRows>(combs);
      __syncwarp();
      if (shifts()) QueryShift<Tile>(params_, assignment_, queries_).run(combs);
      __syncwarp();
    }

    // A warp's rows move their references together, so what a hidden row held could change how others round.
    std::uint32_t own = 0;
    combs.for_each([&](int comb) { own |= 0x01010101U << comb; });
    queries_.clear_rows(plan::Bits{{own, own, own, own}} - assignment_.live);
  }

 private:
  static constexpr bool kFuses = prepares_queries(sizeof(typename Tile::Element), Tile::kWidth);

  template <int kRows>
  __device__ __forceinline__ void transform(Combs combs) const {
    if (any_lane(assignment_.facts.twin_layout != TwinLayout::kNone))
      return transform_by_twins<kRows / 2>(params_, assignment_, queries_, combs);
    QueryTransform<Tile, 2>(params_, assignment_).run(queries_, combs);
  }

  [[nodiscard]] __device__ bool transforms() const {
    return any_lane(!assignment_.facts.transform.is_identity()) || params_.query_sign != 1;
  }

  [[nodiscard]] __device__ bool shifts() const {
    return any_lane(!params_.plan.legs[assignment_.leg].shift.is_identity());
  }

  const ForwardParams& params_;
  const QueryAssignment& assignment_;
  Tile& queries_;
};

}  // namespace braid::cuda
