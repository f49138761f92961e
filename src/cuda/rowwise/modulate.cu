// A chain of modulations, in one pass over memory: a row stays in registers from each to the next.
#include <algorithm>

#include "cuda/rowwise/row_share.cuh"
#include "cuda/rowwise/rowwise.h"
#include "cuda/runtime/device_error.cuh"
#include "cuda/runtime/launch.cuh"

namespace braid::cuda {
namespace {

struct ModulateParams {
  Modulation chain[kMaxChain];
  int rows_ahead;
  DeviceErrorSlot* error_slot;
};

/// Turns the job's source, which `row` holds, into its result.
template <typename Config>
__device__ __forceinline__ void apply(const Modulation& job, Site site, TableIndex index,
                                      RowShare<Config>& row) {
  const auto add = [](float value, float addend) { return value + addend; };
  if (!job.norm.is_identity()) {
    row.normalize(job.norm);
    if (job.norm.weight.present())
      row.take_in(job.norm.weight, {}, [](float value, float weight) { return value * weight; });
    if (job.norm.bias.present()) row.take_in(job.norm.bias, {}, add);
  }
  if (job.factor.rows.present()) {
    row.take_in(job.factor.rows, job.factor.site_for(site, index),
                [&](float value, float factor) { return value * (job.factor_offset + factor); });
  }
  if (job.addend.rows.present()) row.take_in(job.addend.rows, job.addend.site_for(site, index), add);
}

template <typename Config>
__device__ __forceinline__ void run_link(const Modulation& job, Site site, TableIndex index,
                                         RowShare<Config>& row, DeviceErrorSlot* error_slot) {
  if (index.is_valid) [[likely]] {
    apply(job, site, index, row);
  } else {
    if (threadIdx.x == 0) report(error_slot, job.index, read_integer(job.index.values, site));
    row.take_in(row, [](float /*value*/, float /*same*/) { return kNan; });
  }
  row.store(job.out, site);
}

/// A chain takes more registers, which a single job does not pay for.
template <typename Config, int kLength>
__global__ void __launch_bounds__(kMaxRowWarps* kWarpSize)
    modulate_kernel(const __grid_constant__ ModulateParams params) {
  follow_previous_kernel();
  const Modulation& first = params.chain[0];
  const Extent& extent = first.extent;
  const Site site = extent.site_at(blockIdx.x);
  RowShare<Config> row(extent.channels);
  row.prefetch(first.source, site, extent.rows, params.rows_ahead);
  if (first.addend.varies_by_row()) row.prefetch(first.addend.rows, site, extent.rows, params.rows_ahead);

  const TableIndex index = first.index_at(site);
  row.take_in(first.source, site, [](float /*value*/, float source) { return source; });
  run_link(first, site, index, row, params.error_slot);
#pragma unroll
  for (int link = 1; link < kLength; ++link) {
    const Modulation& job = params.chain[link];
    row.round_to(job.source.dtype);
    __syncthreads();  // Its norm reuses the shared memory of the one before.
    run_link(job, site, job.index_at(site), row, params.error_slot);
  }
}

int choose_rows_ahead(std::span<const Modulation> chain) {
  const Modulation& first = chain.front();
  if (!first.addend.varies_by_row()) return rows_ahead(first);
  // Reading two full tensors already saturates memory bandwidth, unless thread blocks wait in a norm.
  return chain.back().norm.is_identity() ? 0 : rows_ahead(first) / 2;
}

}  // namespace

void modulate(std::span<const Modulation> chain, Queue& queue) {
  const Modulation& first = chain.front();
  const Modulation& last = chain.back();
  ModulateParams params{.rows_ahead = choose_rows_ahead(chain),
                        .error_slot = first.index.values.present() ? map_device_error_slot() : nullptr};
  std::ranges::copy(chain, params.chain);
  static_assert(kMaxChain == 2);
  const auto operands = {first.source,      first.norm.weight,    first.norm.bias,    first.factor.rows,
                         first.addend.rows, first.out.as_input(), last.norm.weight,   last.norm.bias,
                         last.factor.rows,  last.addend.rows,     last.out.as_input()};
  visit_row_config(first.extent.channels, operands, [&]<typename Config>(Config) {
    const auto kernel = chain.size() == 1 ? modulate_kernel<Config, 1> : modulate_kernel<Config, 2>;
    launch_early(kernel, row_grid(first.extent, kMaxRowWarps), queue, params);
  });
}

}  // namespace braid::cuda
