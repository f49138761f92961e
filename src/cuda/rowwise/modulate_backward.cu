// The gradients of modulate and gated_residual. The norm's gradient reduces over channels and a table's
// reduces over rows, so there is a row kernel and a column kernel. Often only one of them is needed. If
// both are, the row kernel also sums over tiles of rows, so that the column kernel need not read them again.
#include <algorithm>
#include <vector>

#include "cuda/rowwise/row_share.cuh"
#include "cuda/rowwise/rowwise.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/thread_group.cuh"
#include "plan/bits.h"

namespace braid::cuda {
namespace {

using enum ModulationBackward::Operand;
using Entries = TableGradient::Entries;

constexpr int kColumnThreads = 128;
constexpr int kColumnBlocksPerSm = 4;
constexpr int kRowsAtOnce = 4;
constexpr int kMaxTileWarps = 8;
constexpr int kTileWarpsPerSm = 16;

/// The sums over each tile of `rows` positions, as fp32 rows of C channels, where x is the normalised source.
struct TileSums {
  int rows = 0;        ///< 0 if there are no tiles.
  Output gradients{};  ///< sum(dy)
  Output products{};   ///< sum(dy * x)
};

/// A warp's part of them: for each of a thread's channels, sum(dy) and sum(dy * x).
struct WarpSums {
  float2 sums[kRuns * kRunChannels][kWarpSize];
};

struct ModulateBackwardParams {
  ModulationBackward job;
  Moments* moments;          ///< [B,S]. Null without a norm.
  float* partials[kTables];  ///< [copy][entry][C], of the tables that are summed. They start at 0.
  int run_length;            ///< A thread takes its channels through this many positions.
  int rows_ahead;
  TileSums tiles;
  bool tables_vary_by_row;
};

/// A thread block computes the norm's backward pass for one row. It calls `observe(dy, x)` on the way.
template <typename Config, typename Observe>
__device__ __forceinline__ void norm_backward(const ModulateBackwardParams& params, int position,
                                              Observe observe) {
  __shared__ float sums[2][kMaxRowWarps];
  const ModulationBackward& job = params.job;
  const Modulation& forward = job.forward;
  const Site site = forward.extent.site_at(position);
  const auto replace = [](float /*value*/, float element) { return element; };
  RowShare<Config> row(forward.extent.channels);
  RowShare<Config> gradient(forward.extent.channels);
  row.prefetch(forward.source, site, forward.extent.rows, params.rows_ahead);
  row.prefetch(job.out_gradient, site, forward.extent.rows, params.rows_ahead);
  if (job.bypass_gradient.present()) row.prefetch(job.bypass_gradient, site, forward.extent.rows, 0);
  row.take_in(forward.source, site, replace);
  if (job.source_gradient.present()) gradient.take_in(job.out_gradient, site, replace);
  NormSlope slope{row.normalize(forward.norm)};
  if (threadIdx.x == 0) params.moments[position] = slope.moments;
  if (!job.source_gradient.present()) return;
  observe(gradient, row);

  const TableIndex index = forward.index_at(site);
  const float offset = forward.factor_offset + index.zero_or_nan();
  if (forward.factor.rows.present()) {
    gradient.take_in(forward.factor.rows, forward.factor.site_for(site, index),
                     [&](float value, float factor) { return value * (offset + factor); });
  }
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
  gradient.take_in(row, [&](float value, float normalized) { return slope.backward(value, normalized); });
  if (job.bypass_gradient.present())
    gradient.take_in(job.bypass_gradient, site, [](float value, float bypass) { return value + bypass; });
  gradient.store(job.source_gradient, site);
}

template <typename Config>
__global__ void __launch_bounds__(kMaxRowWarps* kWarpSize)
    row_kernel(const __grid_constant__ ModulateBackwardParams params) {
  follow_previous_kernel();
  norm_backward<Config>(params, static_cast<int>(blockIdx.x), [](auto& /*dy*/, auto& /*x*/) {});
}

/// The same for a tile of rows, and its sums. Each thread reads only the shared memory that it wrote.
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, kTileWarpsPerSm / kMaxTileWarps)
    tile_kernel(const __grid_constant__ ModulateBackwardParams params) {
  using Config = RowConfig<RunAccess::kWide>;
  extern __shared__ WarpSums warp_sums[];
  follow_previous_kernel();
  auto& sums = warp_sums[threadIdx.x / kWarpSize].sums;
#pragma unroll
  for (auto& lanes : sums) lanes[lane_index()] = {0, 0};

  const Extent& extent = params.job.forward.extent;
  const Site tile{.row = static_cast<int>(blockIdx.x)};
  const int end = min((tile.row + 1) * params.tiles.rows, static_cast<int>(extent.positions()));
#pragma unroll 1
  for (int position = tile.row * params.tiles.rows; position < end; ++position) {
    norm_backward<Config>(params, position, [&](auto& gradient, auto& row) {
      gradient.take_in(row, [&, at = 0](float dy, float x) mutable {
        float2& sum = sums[at++][lane_index()];
        sum = {sum.x + dy, fmaf(dy, x, sum.y)};
        return dy;
      });
    });
  }

  RowShare<Config> row(extent.channels);
  row.take_in(row,
              [&, at = 0](float /*value*/, float /*same*/) mutable { return sums[at++][lane_index()].x; });
  row.store(params.tiles.gradients, tile);
  row.take_in(row,
              [&, at = 0](float /*value*/, float /*same*/) mutable { return sums[at++][lane_index()].y; });
  row.store(params.tiles.products, tile);
}

/// One channel, with the methods of a Run.
template <typename Element>
struct SingleChannel {
  Element element;

  [[nodiscard]] __device__ float at(int /*channel*/) const { return static_cast<float>(element); }
  __device__ static SingleChannel rounded(const float (&values)[1]) { return {Element(values[0])}; }
};

/// Neighbouring channels of one row, as they lie in memory.
template <RunAccess kAccess, typename Element>
using ChannelRun = std::conditional_t<kAccess == RunAccess::kWide, Run<Element>, SingleChannel<Element>>;

/// A thread takes a few channels through a run of positions, one span at a time. A span is consecutive rows
/// that use the same entry of every table, so the tables' gradients need only sum(dy) and sum(dy * x) of it.
template <RunAccess kAccess>
class Column {
 public:
  static constexpr int kChannels = kAccess == RunAccess::kWide ? kRunChannels : 1;

  __device__ Column(const ModulateBackwardParams& params, int run, int channel)
      : params_(params), job_(params.job), forward_(params.job.forward), run_(run), channel_(channel) {}

  __device__ __forceinline__ void run() {
    int position = run_ * params_.run_length;
    const int end = min(position + params_.run_length, static_cast<int>(forward_.extent.positions()));
    while (position < end) {
      site_ = forward_.extent.site_at(position);
      index_ = forward_.index_at(site_);
      const int rows = measure_span(min(end - position, forward_.extent.rows - site_.row));
      if (channel_ < forward_.extent.channels) take_span(position, rows);
      position += rows;
    }
  }

 private:
  using Values = float[kChannels];

  /// The length of the span at `site_`, up to `most`. The warp scans the index 32 rows at a time.
  [[nodiscard]] __device__ int measure_span(int most) const {
    if (params_.tables_vary_by_row) return 1;
    for (int first = 0; forward_.index.values.present() && first < most; first += kWarpSize) {
      const int row = first + lane_index();
      const bool ends = row >= most || forward_.index_at({site_.sample, site_.row + row}) != index_;
      if (const std::uint32_t lanes = ballot(ends); lanes != 0) return first + plan::lowest_bit(lanes);
    }
    return most;
  }

  __device__ __forceinline__ void take_span(int position, int rows) {
    load(forward_.factor.rows, forward_.factor.site_for(site_, index_), factors_, 0);
    for_each_channel([&](int at) {
      factors_[at] += forward_.factor_offset + index_.zero_or_nan();
      gradients_[at] = products_[at] = index_.zero_or_nan();
    });
    for (int first = 0; first < rows;) {
      first += take_tiles(position + first, rows - first);
      const int end = first + rows_before_tile(position + first, rows - first);
      visit_activation_type(forward_.source.dtype, [&]<typename Source>(Source) {
        visit_activation_type(job_.out_gradient.dtype, [&]<typename Gradient>(Gradient) {
          for (int row = first; row < end; row += kRowsAtOnce)
            take_rows<Source, Gradient>(position, row, end - row);
        });
      });
      first = end;
    }

    Values weights;
    Values biases;
    load(forward_.norm.weight, {}, weights, 1);
    load(forward_.norm.bias, {}, biases, 0);
    add(kFactor, [&](int at) { return fmaf(weights[at], products_[at], biases[at] * gradients_[at]); });
    add(kAddend, [&](int at) { return gradients_[at]; });
    add(kWeight, [&](int at) { return factors_[at] * products_[at]; });
    add(kBias, [&](int at) { return factors_[at] * gradients_[at]; });
  }

  /// Adds the sums of the whole tiles with which these `rows` rows begin, and returns the rows of those.
  __device__ __forceinline__ int take_tiles(int position, int rows) {
    const TileSums& tiles = params_.tiles;
    if (tiles.rows == 0 || position % tiles.rows != 0) return 0;
    const int count = rows / tiles.rows;
    for (int tile = position / tiles.rows, end = tile + count; tile < end; ++tile) {
      const auto gradients = vector_at<float>(tiles.gradients, {.row = tile});
      const auto products = vector_at<float>(tiles.products, {.row = tile});
      for_each_channel([&](int at) {
        gradients_[at] += gradients.at(at);
        products_[at] += products.at(at);
      });
    }
    return count * tiles.rows;
  }

  /// How many of these `rows` rows come before the next tile begins.
  [[nodiscard]] __device__ int rows_before_tile(int position, int rows) const {
    const int length = params_.tiles.rows;
    return length == 0 ? rows : min(rows, length - position % length);
  }

  /// Processes up to kRowsAtOnce rows of the span from `first` on, with all loads issued up front.
  template <typename Source, typename Gradient>
  __device__ __forceinline__ void take_rows(int position, int first, int count) {
    const bool has_norm = params_.moments != nullptr;
    const bool needs_source = job_.tables[kFactor].rows.present() || job_.tables[kWeight].rows.present();
    const auto site_of = [&](int row) { return Site{site_.sample, site_.row + first + row}; };
    ChannelRun<kAccess, Source> sources[kRowsAtOnce] = {};
    ChannelRun<kAccess, Gradient> gradients[kRowsAtOnce] = {};
    Moments moments[kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
      if (row < count) gradients[row] = vector_at<Gradient>(job_.out_gradient, site_of(row));
      if (row < count && needs_source) sources[row] = vector_at<Source>(forward_.source, site_of(row));
      if (row < count && has_norm) moments[row] = params_.moments[position + first + row];
    }
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
      Values source_gradient;
      for_each_channel([&](int at) {
        const float gradient = gradients[row].at(at);
        gradients_[at] += gradient;
        products_[at] = fmaf(gradient, moments[row].normalize(sources[row].at(at)), products_[at]);
        source_gradient[at] = gradient * factors_[at];
      });
      if (row < count && !has_norm && job_.source_gradient.present())
        vector_at<Source>(job_.source_gradient, site_of(row)) =
            ChannelRun<kAccess, Source>::rounded(source_gradient);
    }
  }

  /// No other thread adds to these partial sums, so no atomics are needed.
  template <typename Term>
  __device__ __forceinline__ void add(ModulationBackward::Operand operand, Term term) const {
    const TableGradient& table = job_.tables[operand];
    Values sums;
    if (table.is_summed()) {
      const std::int64_t slot = std::int64_t{copy_for(table)} * table.entries + table.entry_of(site_, index_);
      auto& partials = reinterpret_cast<ChannelRun<kAccess, float>&>(
          params_.partials[operand][slot * forward_.extent.channels + channel_]);
      const auto before = partials;
      for_each_channel([&](int at) { sums[at] = before.at(at) + term(at); });
      partials = ChannelRun<kAccess, float>::rounded(sums);
    } else if (table.rows.present()) {
      for_each_channel([&](int at) { sums[at] = term(at); });
      visit_activation_type(table.rows.dtype, [&]<typename Element>(Element) {
        vector_at<Element>(table.rows, site_) = ChannelRun<kAccess, Element>::rounded(sums);
      });
    }
  }

  /// Which copy of the table's partial sums this thread adds to. Must agree with `count_copies`.
  [[nodiscard]] __device__ int copy_for(const TableGradient& table) const {
    if (table.kind == Entries::kByRow) return site_.sample;
    return run_ -
           (table.kind == Entries::kBySample ? site_.sample * forward_.extent.rows / params_.run_length : 0);
  }

  __device__ __forceinline__ void load(const Input& table, Site site, Values& values, float absent) const {
    if (!table.present()) return for_each_channel([&](int at) { values[at] = absent; });
    visit_activation_type(table.dtype, [&]<typename Element>(Element) {
      const auto vector = vector_at<Element>(table, site);
      for_each_channel([&](int at) { values[at] = vector.at(at); });
    });
  }

  template <typename Element, typename Void>
  [[nodiscard]] __device__ auto& vector_at(const BasicStrided<Void>& tensor, Site site) const {
    using Pointee = std::conditional_t<std::is_const_v<Void>, const ChannelRun<kAccess, Element>,
                                       ChannelRun<kAccess, Element>>;
    return *reinterpret_cast<Pointee*>(tensor.template at<Element>(site) + channel_ * tensor.channel_stride);
  }

  template <typename Visit>
  __device__ __forceinline__ static void for_each_channel(Visit visit) {
#pragma unroll
    for (int at = 0; at < kChannels; ++at) visit(at);
  }

  const ModulateBackwardParams& params_;
  const ModulationBackward& job_;
  const Modulation& forward_;
  int run_;
  int channel_;

  // The current span.
  Site site_;
  TableIndex index_;
  Values factors_;
  Values gradients_;  ///< sum(dy)
  Values products_;   ///< sum(dy * x), where x is the normalised source.
};

template <RunAccess kAccess>
__global__ void __launch_bounds__(kColumnThreads, kColumnBlocksPerSm)
    column_kernel(const __grid_constant__ ModulateBackwardParams params) {
  follow_previous_kernel();
  const int channel =
      static_cast<int>(blockIdx.x * kColumnThreads + threadIdx.x) * Column<kAccess>::kChannels;
  Column<kAccess>(params, static_cast<int>(blockIdx.y), channel).run();
}

/// Enough to fill the GPU, unless the copies of an indexed table would then be larger than the rows.
int count_runs(const ModulationBackward& job, int blocks_across, int sms) {
  constexpr int kRowsPerEntry = 8;
  constexpr std::int64_t kFreeFloats = 1 << 23;
  const Extent& extent = job.forward.extent;
  std::int64_t runs = kColumnBlocksPerSm * sms / blocks_across;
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

/// The rows of a tile, such that the tiles fill whole waves; or 0 if tiles would save nothing.
int choose_tile_rows(const ModulateBackwardParams& params, int sms) {
  constexpr int kFewestRows = 8;
  constexpr int kMostRows = 32;
  const ModulationBackward& job = params.job;
  const Modulation& forward = job.forward;
  const int warps = warps_for_row(forward.extent.channels);
  const int positions = static_cast<int>(forward.extent.positions());
  if (forward.norm.is_identity() || !job.source_gradient.present() || params.tables_vary_by_row ||
      std::ranges::none_of(job.tables, &TableGradient::is_summed) || warps > kMaxTileWarps || positions == 0)
    return 0;
  const int wave = sms * (kTileWarpsPerSm / warps);
  const int rows = ceil_div(positions, wave * ceil_div(positions, wave * kMostRows));
  return rows < kFewestRows ? 0 : rows;
}

void launch_tiles(ModulateBackwardParams& params, Queue& queue) {
  const Extent& extent = params.job.forward.extent;
  const int tiles = ceil_div(static_cast<int>(extent.positions()), params.tiles.rows);
  const int warps = warps_for_row(extent.channels);
  for (Output* sums : {&params.tiles.gradients, &params.tiles.products}) {
    *sums = {.data = queue.allocate_array<float>(std::size_t{1} * tiles * extent.channels),
             .row_stride = extent.channels,
             .channel_stride = 1};
  }
  params.rows_ahead = 1;
  reserve_shared_memory(reinterpret_cast<const void*>(tile_kernel), kMaxTileWarps * sizeof(WarpSums));
  launch_early(tile_kernel, {dim3(tiles), dim3(warps * kWarpSize), warps * sizeof(WarpSums)}, queue, params);
}

void launch_rows(ModulateBackwardParams& params, Queue& queue) {
  const ModulationBackward& job = params.job;
  const Modulation& forward = job.forward;
  params.rows_ahead = rows_ahead(forward) / 2;
  const auto operands = {forward.source,      job.out_gradient,    job.source_gradient.as_input(),
                         job.bypass_gradient, forward.factor.rows, forward.norm.weight};
  visit_row_config(forward.extent.channels, operands, [&]<typename Config>(Config) {
    launch_early(row_kernel<Config>, row_grid(forward.extent, kMaxRowWarps), queue, params);
  });
}

template <RunAccess kAccess>
void launch(const ModulationBackward& job, Queue& queue) {
  const Extent& extent = job.forward.extent;
  const int positions = static_cast<int>(extent.positions());
  const int blocks_across = ceil_div(extent.channels, kColumnThreads * Column<kAccess>::kChannels);
  const int runs = count_runs(job, blocks_across, queue.gpu().sms);
  ModulateBackwardParams params{.job = job, .run_length = std::max(ceil_div(positions, runs), 1)};

  params.tables_vary_by_row =
      job.forward.factor.varies_by_row() || std::ranges::any_of(job.tables, [](const TableGradient& table) {
        return table.kind == Entries::kByRow || table.kind == Entries::kByPosition;
      });
  if (kAccess == RunAccess::kWide) params.tiles.rows = choose_tile_rows(params, queue.gpu().sms);
  if (params.tiles.rows > 0) params.run_length = round_up(params.run_length, params.tiles.rows);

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
    if (params.tiles.rows > 0) {
      launch_tiles(params, queue);
    } else {
      launch_rows(params, queue);
    }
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
                                job.out_gradient, job.source_gradient.as_input(), job.bypass_gradient,
                                job.tables[kFactor].rows.as_input(), job.tables[kAddend].rows.as_input()});
  if (wide) return launch<RunAccess::kWide>(job, queue);
  return launch<RunAccess::kSingle>(job, queue);
}

}  // namespace braid::cuda
