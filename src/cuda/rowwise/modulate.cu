// modulate and gated_residual, in one trip through memory. A block holds a row, or a part of a long one, in
// registers, and takes in one operand after another, each in its own dtype.
#include <type_traits>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/rowwise/rowwise.h"

namespace braid::cuda {
namespace {

/// A thread holds kRuns runs of neighbouring channels, and asks for them all before it waits for any.
constexpr int kRunChannels = 8;
constexpr int kRuns = 4;
constexpr int kMaxWarps = kMaxNormChannels / (kRuns * kRunChannels * kWarpSize);

/// A block's loads come one after another, so it first has L2 fetch the row that lies this far ahead.
constexpr int kBytesAhead = 3 << 20;

struct ModulateParams {
  Modulation job;
  int rows_ahead;
};

/// Whether a run moves as whole 16-byte words, or element by element.
enum class Access : std::uint8_t { kWide, kSingle };

/// `Common` is the element type of all operands, or void if they differ. Knowing it halves the instructions.
template <Access kAccessKind, typename Common = void>
struct ModulateConfig {
  static constexpr Access kAccess = kAccessKind;

  template <typename Visit>
  __device__ static void visit_type(DType dtype, Visit visit) {
    if constexpr (std::is_void_v<Common>) {
      visit_activation_type(dtype, visit);
    } else {
      visit(Common{});
    }
  }
};

template <typename Element>
struct alignas(16) Run {
  ElementPair<Element> pairs[kRunChannels / 2];
};

/// The sum over the block, in every thread.
__device__ float block_sum(float value, float (&sums)[kMaxWarps]) {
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
      if constexpr (kAccess == Access::kWide) {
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
        for_each_value([&](float& value, int channel) {
          if (channel < channels_)
            value = combine(value, static_cast<float>(row[channel * tensor.channel_stride]));
        });
      }
    });
  }

  __device__ void prefetch(const Input& tensor, Site site) const {
    Config::visit_type(tensor.dtype, [&]<typename Element>(Element) {
      const int channel =
          first_ + static_cast<int>(threadIdx.x * (ptx::kLineBytes / sizeof(Element) - kRunChannels));
      if (channel < channels_) ptx::prefetch(tensor.at<Element>(site) + channel);
    });
  }

  __device__ void normalize(const RowTransform& norm) {
    __shared__ float sums[2][kMaxWarps];
    const float share = 1 / static_cast<float>(channels_);
    if (norm.kind == NormKind::kLayer) {
      float sum = 0;
      for_each_value([&](float value, int /*channel*/) { sum += value; });
      const float mean = block_sum(sum, sums[0]) * share;
      for_each_value([&](float& value, int channel) { value -= channel < channels_ ? mean : 0; });
    }
    float squares = 0;
    for_each_value([&](float value, int /*channel*/) { squares = fmaf(value, value, squares); });
    const float inverse_deviation = rsqrtf(block_sum(squares, sums[1]) * share + norm.eps);
    for_each_value([&](float& value, int /*channel*/) { value *= inverse_deviation; });
  }

  __device__ void store(const Output& tensor, Site site) {
    Config::visit_type(tensor.dtype, [&]<typename Element>(Element) {
      Element* row = tensor.at<Element>(site);
      if constexpr (kAccess == Access::kWide) {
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
        for_each_value([&](float value, int channel) {
          if (channel < channels_) row[channel * tensor.channel_stride] = Element(value);
        });
      }
    });
  }

 private:
  static constexpr Access kAccess = Config::kAccess;
  static constexpr int kRunPairs = kRunChannels / 2;
  static constexpr int kPairs = kRuns * kRunPairs;

  [[nodiscard]] __device__ int channel_of(int run) const {
    return first_ + run * static_cast<int>(blockDim.x) * kRunChannels;
  }

  /// Calls `visit(value, channel)`. A wide run is whole or absent, so its first channel stands for all.
  template <typename Visit>
  __device__ void for_each_value(Visit visit) {
    constexpr int kStep = kAccess == Access::kWide ? 0 : 1;
#pragma unroll
    for (int index = 0; index < kPairs; ++index) {
      const int channel = channel_of(index / kRunPairs) + index % kRunPairs * 2 * kStep;
      visit(pairs_[index].x, channel);
      visit(pairs_[index].y, channel + kStep);
    }
  }

  int first_;
  int channels_;
  float2 pairs_[kPairs] = {};
};

template <typename Config>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    modulate_kernel(const __grid_constant__ ModulateParams params) {
  follow_previous_kernel();
  const Modulation& job = params.job;
  const Site site{static_cast<int>(blockIdx.x / job.extent.rows),
                  static_cast<int>(blockIdx.x % job.extent.rows), 0};
  RowShare<Config> row(job.extent.channels);
  if (const Site ahead{site.sample, site.row + params.rows_ahead, 0};
      Config::kAccess == Access::kWide && ahead.row < job.extent.rows) {
    row.prefetch(job.source, ahead);
    if (job.addend.varies_by_row()) row.prefetch(job.addend.rows, ahead);
  }

  const int entry = job.entry_at(site);
  const auto add = [](float value, float addend) { return value + addend; };
  row.take_in(job.source, site, [](float /*value*/, float source) { return source; });
  if (!job.norm.is_identity()) {
    row.normalize(job.norm);
    if (job.norm.weight.present())
      row.take_in(job.norm.weight, {}, [](float value, float weight) { return value * weight; });
    if (job.norm.bias.present()) row.take_in(job.norm.bias, {}, add);
  }
  row.take_in(job.factor.rows, job.factor.site_for(site, entry),
              [&](float value, float factor) { return value * (job.factor_offset + factor); });
  row.take_in(job.addend.rows, job.addend.site_for(site, entry), add);
  row.store(job.out, site);
}

auto choose_kernel(const Modulation& job) {
  bool aligned = job.extent.channels % kRunChannels == 0;
  bool alike = true;
  for (const Input& tensor :
       {job.source, job.norm.weight, job.norm.bias, job.factor.rows, job.addend.rows, job.out.as_input()}) {
    aligned = aligned && (!tensor.present() || is_aligned(tensor, 16));
    alike = alike && (!tensor.present() || tensor.dtype == job.out.dtype);
  }
  auto kernel = aligned ? modulate_kernel<ModulateConfig<Access::kWide>>
                        : modulate_kernel<ModulateConfig<Access::kSingle>>;
  if (aligned && alike) {
    visit_activation_type(job.out.dtype, [&]<typename Element>(Element) {
      kernel = modulate_kernel<ModulateConfig<Access::kWide, Element>>;
    });
  }
  return kernel;
}

}  // namespace

void modulate(const Modulation& job, Queue& queue) {
  const int warps = ceil_div(job.extent.channels, kRuns * kRunChannels * kWarpSize);
  const int parts = ceil_div(warps, kMaxWarps);
  // Two streams of rows keep memory busy by themselves, and fetching ahead only slows them.
  const int rows_ahead =
      job.addend.varies_by_row() ? 0 : kBytesAhead / (job.extent.channels * size_of(job.source.dtype));
  const Grid grid{.blocks = dim3(job.extent.positions(), parts),
                  .threads = ceil_div(warps, parts) * kWarpSize};
  launch_early(choose_kernel(job), grid, queue, {job, rows_ahead});
}

}  // namespace braid::cuda
