// A thread block holds a row, or part of a long one, in registers, and combines it with one operand after
// another, each in its own dtype.
#pragma once

#include <type_traits>

#include "cuda/ptx/warp.cuh"
#include "cuda/rowwise/run.cuh"
#include "cuda/runtime/launch.cuh"
#include "ir/operands.h"

namespace braid::cuda {

/// A thread holds this many runs, and issues all their loads before it uses any.
inline constexpr int kRuns = 4;

constexpr int warps_for_row(int channels) { return ceil_div(channels, kRuns * kRunChannels * kWarpSize); }

inline constexpr int kMaxRowWarps = warps_for_row(kMaxNormChannels);

/// A thread block for each position, or several equal ones if a row needs more than `most_warps`.
inline Grid row_grid(const Extent& extent, int most_warps) {
  const int warps = warps_for_row(extent.channels);
  const int parts = ceil_div(warps, most_warps);
  return {.blocks = dim3(extent.positions(), parts), .threads = dim3(ceil_div(warps, parts) * kWarpSize)};
}

/// `Common` is the element type of all operands, or void if they differ. Knowing it halves the instructions.
template <RunAccess kAccessKind, typename Common = void>
struct RowConfig {
  static constexpr RunAccess kAccess = kAccessKind;

  template <typename Visit>
  __device__ static void visit_type(DType dtype, Visit visit) {
    if constexpr (std::is_void_v<Common>) {
      visit_activation_type(dtype, visit);
    } else {
      visit(Common{});
    }
  }
};

/// Calls `visit` with the best config for these operands, of which only the first must be present.
template <typename Visit>
void visit_row_config(int channels, std::initializer_list<Input> operands, Visit visit) {
  const DType dtype = operands.begin()->dtype;
  if (!moves_wide(channels, operands)) return visit(RowConfig<RunAccess::kSingle>{});
  if (std::ranges::any_of(operands,
                          [&](const Input& tensor) { return tensor.present() && tensor.dtype != dtype; }))
    return visit(RowConfig<RunAccess::kWide>{});
  visit_activation_type(dtype,
                        [&]<typename Element>(Element) { visit(RowConfig<RunAccess::kWide, Element>{}); });
}

/// A thread block's loads are serial, so it first prefetches into L2 the row that lies 3 MB ahead.
inline int rows_ahead(const Modulation& job) {
  return (3 << 20) / (job.extent.channels * size_of(job.source.dtype));
}

/// The sum over the thread block, returned in every thread.
__device__ __forceinline__ float block_sum(float value, float (&sums)[kMaxRowWarps]) {
  value = lane_sum<kWarpSize>(value);
  if (lane_index() == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return lane_sum<kWarpSize>(lane_index() < blockDim.x / kWarpSize ? sums[lane_index()] : 0);
}

/// A thread's share of a row. Channels beyond the row hold 0.
template <typename Config>
class RowShare {
 public:
  __device__ explicit RowShare(int channels)
      : first_(static_cast<int>(blockIdx.y * blockDim.x * kRuns + threadIdx.x) * kRunChannels),
        channels_(channels) {}

  /// Replaces each value with `combine(value, the tensor's element)`.
  template <typename Combine>
  __device__ void take_in(const Input& tensor, Site site, Combine combine) {
    Config::visit_type(tensor.dtype, [&]<typename Element>(Element) {
      const Element* row = tensor.at<Element>(site);
      if constexpr (kAccess == RunAccess::kWide) {
        Run<Element> runs[kRuns] = {};
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (channel_of(run) < channels_)
            runs[run] = *reinterpret_cast<const Run<Element>*>(row + channel_of(run));
        }
#pragma unroll
        for (int index = 0; index < kPairs; ++index) {
          const float2 pair = runs[index / kRunPairs].pairs[index % kRunPairs].widened();
          pairs_[index] = {combine(pairs_[index].x, pair.x), combine(pairs_[index].y, pair.y)};
        }
      } else {
        for_each_element(row, tensor.channel_stride, [&](float& value, Element element) {
          value = combine(value, static_cast<float>(element));
        });
      }
    });
  }

  /// The same for the values of another share.
  template <typename Combine>
  __device__ void take_in(const RowShare& other, Combine combine) {
#pragma unroll
    for (int index = 0; index < kPairs; ++index) {
      const float2 pair = other.pairs_[index];
      pairs_[index] = {combine(pairs_[index].x, pair.x), combine(pairs_[index].y, pair.y)};
    }
  }

  /// Prefetches into L2 the row `ahead` rows after `site`, if it is among the sample's `rows`.
  __device__ void prefetch(const Input& tensor, Site site, int rows, int ahead) const {
    site.row += ahead;
    if (kAccess != RunAccess::kWide || site.row >= rows) return;
    Config::visit_type(tensor.dtype, [&]<typename Element>(Element) {
      const int channel =
          first_ + static_cast<int>(threadIdx.x * (ptx::kLineBytes / sizeof(Element) - kRunChannels));
      if (channel < channels_) ptx::prefetch(tensor.at<Element>(site) + channel);
    });
  }

  __device__ Moments normalize(const RowTransform& norm) {
    __shared__ float sums[2][kMaxRowWarps];
    const float share = 1 / static_cast<float>(channels_);
    float mean = 0;
    if (norm.kind == NormKind::kLayer) {
      float sum = 0;
      for_each_value([&](float value, int /*channel*/) { sum += value; });
      mean = block_sum(sum, sums[0]) * share;
      for_each_value([&](float& value, int channel) { value -= channel < channels_ ? mean : 0; });
    }
    float squares = 0;
    for_each_value([&](float value, int /*channel*/) { squares = fmaf(value, value, squares); });
    const float inverse_deviation = rsqrtf(block_sum(squares, sums[1]) * share + norm.eps);
    for_each_value([&](float& value, int /*channel*/) { value *= inverse_deviation; });
    return {mean, inverse_deviation};
  }

  /// Leaves the values that storing in `dtype` and loading again would give.
  __device__ void round_to(DType dtype) {
    Config::visit_type(dtype, [&]<typename Element>(Element) {
#pragma unroll
      for (float2& pair : pairs_) pair = ElementPair<Element>::rounded(pair).widened();
    });
  }

  __device__ void store(const Output& tensor, Site site) {
    Config::visit_type(tensor.dtype, [&]<typename Element>(Element) {
      Element* row = tensor.at<Element>(site);
      if constexpr (kAccess == RunAccess::kWide) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          Run<Element> rounded;
#pragma unroll
          for (int pair = 0; pair < kRunPairs; ++pair) {
            rounded.pairs[pair] = ElementPair<Element>::rounded(pairs_[run * kRunPairs + pair]);
          }
          if (channel_of(run) < channels_) *reinterpret_cast<Run<Element>*>(row + channel_of(run)) = rounded;
        }
      } else {
        for_each_element(row, tensor.channel_stride,
                         [](float value, Element& element) { element = Element(value); });
      }
    });
  }

 private:
  static constexpr RunAccess kAccess = Config::kAccess;
  static constexpr int kRunPairs = kRunChannels / 2;
  static constexpr int kPairs = kRuns * kRunPairs;

  [[nodiscard]] __device__ int channel_of(int run) const {
    return first_ + run * static_cast<int>(blockDim.x) * kRunChannels;
  }

  /// Calls `visit(value, channel)`. A wide run is whole or absent, so its first channel stands for all.
  template <typename Visit>
  __device__ void for_each_value(Visit visit) {
    constexpr int kStep = kAccess == RunAccess::kWide ? 0 : 1;
#pragma unroll
    for (int index = 0; index < kPairs; ++index) {
      const int channel = channel_of(index / kRunPairs) + index % kRunPairs * 2 * kStep;
      visit(pairs_[index].x, channel);
      visit(pairs_[index].y, channel + kStep);
    }
  }

  /// Calls `visit(value, element)` for the channels that exist. Advancing one pointer saves registers.
  template <typename Element, typename Visit>
  __device__ void for_each_element(Element* row, std::int64_t stride, Visit visit) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Element* next = row + channel_of(run) * stride;
      const int count = channels_ - channel_of(run);
      if (count <= 0) break;
#pragma unroll
      for (int index = 0; index < kRunChannels; ++index, next += stride) {
        float2& pair = pairs_[run * kRunPairs + index / 2];
        if (index < count) visit(index % 2 == 0 ? pair.x : pair.y, *next);
      }
    }
  }

  int first_;
  int channels_;
  float2 pairs_[kPairs] = {};
};

}  // namespace braid::cuda
