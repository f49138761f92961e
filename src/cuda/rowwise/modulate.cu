// modulate and gated_residual, in one trip through memory.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/rowwise/row_share.cuh"
#include "cuda/rowwise/rowwise.h"

namespace braid::cuda {
namespace {

/// A block's loads come one after another, so it first has L2 fetch the row that lies this far ahead.
constexpr int kBytesAhead = 3 << 20;

struct ModulateParams {
  Modulation job;
  int rows_ahead;
};

template <typename Config>
__global__ void __launch_bounds__(kMaxRowWarps* kWarpSize)
    modulate_kernel(const __grid_constant__ ModulateParams params) {
  follow_previous_kernel();
  const Modulation& job = params.job;
  const Site site{static_cast<int>(blockIdx.x / job.extent.rows),
                  static_cast<int>(blockIdx.x % job.extent.rows), 0};
  RowShare<Config> row(job.extent.channels);
  if (const Site ahead{site.sample, site.row + params.rows_ahead, 0};
      Config::kAccess == RunAccess::kWide && ahead.row < job.extent.rows) {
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
  const auto tensors = {job.source,      job.norm.weight, job.norm.bias,
                        job.factor.rows, job.addend.rows, job.out.as_input()};
  const bool aligned = moves_wide(job.extent.channels, tensors);
  const bool alike = std::ranges::all_of(
      tensors, [&](const Input& tensor) { return !tensor.present() || tensor.dtype == job.out.dtype; });
  auto kernel =
      aligned ? modulate_kernel<RowConfig<RunAccess::kWide>> : modulate_kernel<RowConfig<RunAccess::kSingle>>;
  if (aligned && alike) {
    visit_activation_type(job.out.dtype, [&]<typename Element>(Element) {
      kernel = modulate_kernel<RowConfig<RunAccess::kWide, Element>>;
    });
  }
  return kernel;
}

}  // namespace

void modulate(const Modulation& job, Queue& queue) {
  const int warps = warps_for_row(job.extent.channels);
  const int parts = ceil_div(warps, kMaxRowWarps);
  // Two streams of rows keep memory busy by themselves, and fetching ahead only slows them.
  const int rows_ahead =
      job.addend.varies_by_row() ? 0 : kBytesAhead / (job.extent.channels * size_of(job.source.dtype));
  const Grid grid{.blocks = dim3(job.extent.positions(), parts),
                  .threads = dim3(ceil_div(warps, parts) * kWarpSize)};
  launch_early(choose_kernel(job), grid, queue, {job, rows_ahead});
}

}  // namespace braid::cuda
