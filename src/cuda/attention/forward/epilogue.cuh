// The epilogue of all forward kernels: stores a warp's rows of a finished tile.
#pragma once

#include "cuda/attention/forward/carry.cuh"
#include "cuda/attention/forward/work_tile.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/tile/epilogue_staging.cuh"

namespace braid::cuda {

__device__ __forceinline__ void store_lse(const QueryWorkTile& work, int first_row,
                                          const RowStats (&row_stats)[kLaneRows], const SoftmaxScale& scale,
                                          bool keeps_remainders) {
  if (work.lse == nullptr || ptx::fresh_lane_index() % kQuadLanes != 0) return;
#pragma unroll
  for (int index = 0; index < kLaneRows; ++index) {
    const int row = first_row + warp_row(index);
    if (!work.live.has(row)) continue;
    float* const target = work.lse + row * work.lse_row_stride;
    target[0] = row_stats[index].lse(scale);
    if (keeps_remainders) target[1] = row_stats[index].remainder(scale);
  }
}

/// Makes a row NaN if its values were so small that P V lost bits to underflow.
///
/// Each accumulation of 16 products can lose 2^-149, and a row's weights sum to about 2^-20 * l, where l is
/// `RowStats::sum`. So the error of O is up to keys * 2^-133 / l. A carry between rounds adds 2^-125.
template <typename Element, int kChannels>
__device__ __forceinline__ void expose_underflow(Accumulator<kChannels>& means,
                                                 const RowStats (&row_stats)[kLaneRows], float keys) {
  if constexpr (std::is_same_v<Element, __half>) return;  // fp16 rounds all such outputs to 0.
  constexpr float kMargin = std::is_same_v<Element, float> ? 0x1p18F : 0x1p10F;
  if (!any_lane(fminf(fabsf(means.at(0, 0)), fabsf(means.at(1, 0))) < 0x1p-64F)) return;
  float largest[kLaneRows] = {};
  means.for_each(
      [&](float mean, int row, int /*index*/) { largest[row] = fmaxf(largest[row], fabsf(mean)); });
  float factors[kLaneRows];
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const float size = lane_max<kQuadLanes>(largest[row]);
    const float floor =
        fmaf(keys * (0x1p-133F * kMargin), ptx::reciprocal(row_stats[row].sum), 0x1p-125F * kMargin);
    factors[row] = size > 0 && size < floor ? kNan : 1;
  }
  means.scale_rows(factors);
}

/// The epilogue's compile-time options.
struct EpilogueConfig {
  Precision precision = Precision::kExact;
  bool may_have_rounds = true;
  bool may_keep_remainders = true;
};

/// Where a warp's rows of a tile go.
template <typename Element, int kChannels>
struct EpilogueTarget {
  const QueryWorkTile& work;
  int first_row;  ///< Within the tile.
  int channels;   ///< How many exist, from `work.out` on.
  Carry<kChannels> carry;
  EpilogueStaging<Element>& staging;
  int first_channel = 0;  ///< Of this warp, if several share the rows.
};

/// `means` is the normalised O over this round's keys. It and `row_stats` go to the carry, or in the last
/// round to the output and the LSE.
template <EpilogueConfig kConfig, typename Element, int kChannels>
__device__ __forceinline__ void epilogue(const ForwardParams& params, const SoftmaxScale& scale,
                                         const EpilogueTarget<Element, kChannels>& target,
                                         Accumulator<kChannels>& means, RowStats (&row_stats)[kLaneRows]) {
  if (kConfig.may_have_rounds && !params.round.is_only()) {
    target.carry.accumulate(means, row_stats, scale);
    if (!params.round.is_last) return;
  }
  if constexpr (kConfig.precision == Precision::kExact)
    expose_underflow<Element>(means, row_stats, params.key_count);
  store_lse(target.work, target.first_row, row_stats, scale,
            kConfig.may_keep_remainders && params.keeps_remainders);

  // A weighted mean of finite values can overflow only by rounding, so it is clamped.
  const RowTarget out{target.work.out.first + target.first_channel * sizeof(Element),
                      target.work.out.row_bytes};
  store_rows<Rounding::kClamped>(out, target.work.live, target.first_row,
                                 target.channels - target.first_channel, means, target.staging);
}

}  // namespace braid::cuda
