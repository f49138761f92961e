// The gradients of modulate and gated_residual. A norm ties the channels of a row together, and a table's
// gradient ties rows together, so there is a kernel for rows and one for columns. Often one of them does it
// all.
#include <algorithm>
#include <vector>

#include "cuda/launch.cuh"
#include "cuda/rowwise/row_share.cuh"
#include "cuda/rowwise/rowwise.h"

namespace braid::cuda {
namespace {

using enum ModulationBackward::Operand;
using Entries = TableGradient::Entries;

constexpr int kColumnThreads = 128;
constexpr int kRowsAtOnce = 4;

struct BackwardParams {
  ModulationBackward job;
  Moments* moments;          ///< [B,S]. Null without a norm.
  float* partials[kTables];  ///< [copy][entry][C], of the tables that are summed. They start at 0.
  int run_length;            ///< A thread takes its channels through this many positions.
};

/// A block takes one row back through the norm.
template <RunAccess kAccess>
__global__ void __launch_bounds__(kMaxRowWarps* kWarpSize)
    row_kernel(const __grid_constant__ BackwardParams params) {
  __shared__ float sums[2][kMaxRowWarps];
  follow_previous_kernel();
  const ModulationBackward& job = params.job;
  const Modulation& forward = job.forward;
  const Site site = forward.extent.site_at(blockIdx.x);
  const auto replace = [](float /*value*/, float element) { return element; };
  RowShare<RowConfig<kAccess>> row(forward.extent.channels);
  RowShare<RowConfig<kAccess>> gradient(forward.extent.channels);
  row.take_in(forward.source, site, replace);
  if (job.source_gradient.present()) gradient.take_in(job.out_gradient, site, replace);
  NormSlope slope{row.normalize(forward.norm)};
  if (threadIdx.x == 0) params.moments[blockIdx.x] = slope.moments;
  if (!job.source_gradient.present()) return;

  gradient.take_in(forward.factor.rows, forward.factor.site_for(site, forward.entry_at(site)),
                   [&](float value, float factor) { return value * (forward.factor_offset + factor); });
  if (forward.norm.weight.present())
    gradient.take_in(forward.norm.weight, {}, [](float value, float weight) { return value * weight; });
  gradient.take_in(row, [&](float value, float normalized) {
    slope.offset += value;
    slope.slope = fmaf(value, normalized, slope.slope);
    return value;
  });
  const float share = 1 / static_cast<float>(forward.extent.channels);
  slope.offset = forward.norm.kind == NormKind::kLayer ? block_sum(slope.offset, sums[0]) * share : 0;
  slope.slope = block_sum(slope.slope, sums[1]) * share;
  gradient.take_in(row, [&](float value, float normalized) { return slope.undo(value, normalized); });
  gradient.store(job.source_gradient, site);
}

/// A thread takes a run of channels through a run of positions. It keeps a sum for as long as the table's
/// entry stays the same, and then adds it to partial sums that no other thread has.
template <RunAccess kAccess>
class Column {
 public:
  static constexpr int kChannels = kAccess == RunAccess::kWide ? kRunChannels : 1;

  __device__ Column(const BackwardParams& params, int run, int channel)
      : params_(params), job_(params.job), forward_(params.job.forward), run_(run), channel_(channel) {}

  __device__ __forceinline__ void run() {
    const int begin = run_ * params_.run_length;
    const int end = min(begin + params_.run_length, static_cast<int>(forward_.extent.positions()));
    for (int first = begin; first < end; first += kRowsAtOnce)
      take_rows(first, min(end - first, kRowsAtOnce));
#pragma unroll
    for (int table = 0; table < kTables; ++table) flush(table);
  }

 private:
  using Values = float[kChannels];

  __device__ __forceinline__ void take_rows(int first, int count) {
    Site sites[kRowsAtOnce];
    int indices[kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row)
      sites[row] = forward_.extent.site_at(first + min(row, count - 1));
    Values gradients[kRowsAtOnce];
    Values sources[kRowsAtOnce] = {};
    load(job_.out_gradient, sites, gradients);
    if (job_.tables[kFactor].rows.present() || job_.tables[kWeight].rows.present())
      load(forward_.source, sites, sources);
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) indices[row] = forward_.entry_at(sites[row]);
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
      if (row < count) take_row(first + row, sites[row], indices[row], sources[row], gradients[row]);
    }
  }

  __device__ __forceinline__ void take_row(int position, Site site, int index, Values& source,
                                           const Values& gradient) {
    Values affine[1];  // The factor, and then the gradient of the norm's result.
    load(forward_.factor.rows, {forward_.factor.site_for(site, index)}, affine);
    for_each_channel(
        [&](int at) { affine[0][at] = gradient[at] * (forward_.factor_offset + affine[0][at]); });
    if (params_.moments != nullptr) {
      const Moments moments = params_.moments[position];
      for_each_channel([&](int at) { source[at] = moments.normalize(source[at]); });
      add(kWeight, site, index, [&](int at) { return affine[0][at] * source[at]; });
      add(kBias, site, index, [&](int at) { return affine[0][at]; });
      take_in(source, forward_.norm.weight, [](float value, float weight) { return value * weight; });
      take_in(source, forward_.norm.bias, [](float value, float bias) { return value + bias; });
    } else if (job_.source_gradient.present()) {
      store(job_.source_gradient, site, affine[0]);
    }
    add(kFactor, site, index, [&](int at) { return gradient[at] * source[at]; });
    add(kAddend, site, index, [&](int at) { return gradient[at]; });
  }

  template <typename Term>
  __device__ __forceinline__ void add(int number, Site site, int index, Term term) {
    const TableGradient& table = job_.tables[number];
    if (!table.rows.present()) return;
    Values& sums = sums_[number];
    if (number <= kAddend && table.kind == Entries::kByPosition) {
      for_each_channel([&](int at) { sums[at] = term(at); });
      return store(table.rows, site, sums);
    }
    if (const std::int64_t slot =
            std::int64_t{copy_for(table, site)} * table.entries + table.entry_of(site, index);
        slot != slots_[number]) {
      if (number <= kAddend) flush(number);
      slots_[number] = slot;
    }
    for_each_channel([&](int at) { sums[at] += term(at); });
  }

  /// `count_copies` counts these.
  [[nodiscard]] __device__ int copy_for(const TableGradient& table, Site site) const {
    if (table.kind == Entries::kByRow) return site.sample;
    return run_ -
           (table.kind == Entries::kBySample ? site.sample * forward_.extent.rows / params_.run_length : 0);
  }

  __device__ __forceinline__ void flush(int number) {
    if (slots_[number] < 0) return;
    float* const partials = params_.partials[number] + slots_[number] * forward_.extent.channels + channel_;
    Values& sums = sums_[number];
    for_each_channel([&](int at) { sums[at] += partials[at]; });
    for_each_channel([&](int at) {
      partials[at] = sums[at];
      sums[at] = 0;
    });
  }

  template <typename Combine>
  __device__ __forceinline__ void take_in(Values& values, const Input& table, Combine combine) const {
    if (!table.present()) return;
    Values elements[1];
    load(table, {Site{}}, elements);
    for_each_channel([&](int at) { values[at] = combine(values[at], elements[0][at]); });
  }

  template <int kRows>
  __device__ __forceinline__ void load(const Input& tensor, const Site (&sites)[kRows],
                                       Values (&rows)[kRows]) const {
    visit_activation_type(tensor.dtype, [&]<typename Element>(Element) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Element* const first = tensor.at<Element>(sites[row]) + channel_ * tensor.channel_stride;
        if constexpr (kAccess == RunAccess::kWide) {
          const auto run = *reinterpret_cast<const Run<Element>*>(first);
          for_each_channel([&](int at) {
            const float2 pair = run.pairs[at / 2].widened();
            rows[row][at] = at % 2 == 0 ? pair.x : pair.y;
          });
        } else {
          rows[row][0] = static_cast<float>(*first);
        }
      }
    });
  }

  __device__ __forceinline__ void store(const Output& tensor, Site site, const Values& values) const {
    visit_activation_type(tensor.dtype, [&]<typename Element>(Element) {
      Element* const first = tensor.at<Element>(site) + channel_ * tensor.channel_stride;
      if constexpr (kAccess == RunAccess::kWide) {
        Run<Element> run;
#pragma unroll
        for (int pair = 0; pair < kRunChannels / 2; ++pair)
          run.pairs[pair] = ElementPair<Element>::rounded({values[2 * pair], values[2 * pair + 1]});
        *reinterpret_cast<Run<Element>*>(first) = run;
      } else {
        *first = Element(values[0]);
      }
    });
  }

  template <typename Visit>
  __device__ __forceinline__ static void for_each_channel(Visit visit) {
#pragma unroll
    for (int at = 0; at < kChannels; ++at) visit(at);
  }

  const BackwardParams& params_;
  const ModulationBackward& job_;
  const Modulation& forward_;
  int run_;
  int channel_;
  Values sums_[kTables] = {};
  std::int64_t slots_[kTables] = {-1, -1, -1, -1};  ///< Where each sum will go.
};

template <RunAccess kAccess>
__global__ void __launch_bounds__(kColumnThreads)
    column_kernel(const __grid_constant__ BackwardParams params) {
  follow_previous_kernel();
  const int channel =
      static_cast<int>(blockIdx.x * kColumnThreads + threadIdx.x) * Column<kAccess>::kChannels;
  if (channel < params.job.forward.extent.channels)
    Column<kAccess>(params, static_cast<int>(blockIdx.y), channel).run();
}

/// Enough to fill the GPU, unless the copies of an indexed table would then be larger than the rows.
int count_runs(const ModulationBackward& job, int blocks_across) {
  constexpr int kBlocksInAll = 768;
  constexpr int kRowsPerEntry = 8;
  constexpr std::int64_t kFreeFloats = 1 << 23;
  const Extent& extent = job.forward.extent;
  std::int64_t runs = kBlocksInAll / blocks_across;
  for (const TableGradient& table : job.tables) {
    if (table.kind != Entries::kByIndex || !table.is_summed()) continue;
    runs = std::min(
        runs, std::max(extent.positions() / kRowsPerEntry, kFreeFloats / extent.channels) / table.entries);
  }
  return static_cast<int>(std::max<std::int64_t>(runs, 1));
}

int count_copies(const TableGradient& table, const Extent& extent, int run_length) {
  if (table.kind == Entries::kByRow) return extent.samples;
  if (table.kind == Entries::kBySample) return ceil_div(extent.rows, run_length) + 1;
  return ceil_div(static_cast<int>(extent.positions()), run_length);
}

template <RunAccess kAccess>
void launch(const ModulationBackward& job, Queue& queue) {
  const Extent& extent = job.forward.extent;
  const int positions = static_cast<int>(extent.positions());
  const int blocks_across = ceil_div(extent.channels, kColumnThreads * Column<kAccess>::kChannels);
  BackwardParams params{.job = job,
                        .run_length = round_up(positions / count_runs(job, blocks_across) + 1, kRowsAtOnce)};

  std::vector<Summation> summations;
  for (int number = 0; number < kTables; ++number) {
    const TableGradient& table = job.tables[number];
    if (!table.is_summed()) continue;
    const int copies = count_copies(table, extent, params.run_length);
    if (const std::size_t floats = std::size_t{1} * copies * table.entries * extent.channels; floats > 0) {
      params.partials[number] = queue.allocate_array<float>(floats);
      queue.clear(params.partials[number], floats * sizeof(float));
    }
    Output target = table.rows;
    target.row_stride = target.offset_of(table.site_of(1));
    summations.push_back({params.partials[number], copies, table.entries, extent.channels, target});
  }

  const bool has_norm = !job.forward.norm.is_identity();
  if (positions > 0 && has_norm) {
    params.moments = queue.allocate_array<Moments>(positions);
    launch_early(row_kernel<kAccess>, {dim3(positions), dim3(warps_for_row(extent.channels) * kWarpSize)},
                 queue, params);
  }
  const auto is_wanted = [](const TableGradient& table) { return table.rows.present(); };
  if (positions > 0 && (!has_norm || std::ranges::any_of(job.tables, is_wanted))) {
    launch_early(column_kernel<kAccess>,
                 {dim3(blocks_across, ceil_div(positions, params.run_length)), kColumnThreads}, queue,
                 params);
  }
  add_up(summations, queue);
}

}  // namespace

void modulate_backward(const ModulationBackward& job, Queue& queue) {
  const Modulation& forward = job.forward;
  const bool wide = moves_wide(forward.extent.channels,
                               {forward.source, forward.norm.weight, forward.norm.bias, forward.factor.rows,
                                job.out_gradient, job.source_gradient.as_input(),
                                job.tables[kFactor].rows.as_input(), job.tables[kAddend].rows.as_input()});
  if (wide) return launch<RunAccess::kWide>(job, queue);
  return launch<RunAccess::kSingle>(job, queue);
}

}  // namespace braid::cuda
