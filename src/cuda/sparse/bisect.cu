// Orders the queries and the keys, one level of their trees at a time.
//
// One warp does all the work for a small node. A level of large nodes has too few to fill a GPU, so it takes
// three launches: for the directions, for the projections, and for the partitions. The few largest nodes
// are partitioned by several thread blocks each, which takes two launches more.
#include <algorithm>

#include "cuda/runtime/launch.cuh"
#include "cuda/sparse/descriptor_tile.cuh"
#include "cuda/sparse/sparse.h"
#include "cuda/tile/thread_group.cuh"

namespace braid::cuda {
namespace {

constexpr int kSamples = plan::PowerMethod::kSamples;
using FullTile = DescriptorTile<kSamples>;

constexpr int kSmallNode = 1024;

constexpr int kBisectWarps = 4;
constexpr int kBisectThreads = kBisectWarps * kWarpSize;

/// One level of the trees of the queries' and the keys' heads. Its nodes are numbered through both.
struct Level {
  sparse::Grouping sides[2];
  int depth;
  int query_nodes;  ///< 0 once the queries are in order.
  int chunks;       ///< No node has more runs of kSamples positions.
  sparse::Descriptor* directions;

  /// Beyond the last, it is not needed.
  [[nodiscard]] __device__ plan::Bisection node(int number) const {
    const bool of_keys = number >= query_nodes;
    if (of_keys) number -= query_nodes;
    return {sides[of_keys ? 1 : 0], number >> depth, depth, number % (1 << depth)};
  }
};

__device__ __forceinline__ int warp_in_grid() {
  return static_cast<int>(blockIdx.x) * kBisectWarps + warp_index();
}

template <typename Tile>
__device__ __forceinline__ Tile load_sample(const plan::Bisection& node) {
  return {node, min(node.size(), kSamples), [&](int index) { return sampled<kSamples>(index, node.size()); }};
}

__device__ __forceinline__ void project_chunk(const plan::Bisection& node, int first,
                                              const FullTile::Quarter& direction) {
  FullTile(node, min(node.size() - first, kSamples), [&](int index) {
    return first + index;
  }).project(direction, node, first);
}

/// A warp for each node. If kRows is less than kSamples, no node is larger.
template <int kRows>
__global__ void __launch_bounds__(kBisectThreads, kRows < kSamples ? 5 : 3)
    bisect_kernel(const __grid_constant__ Level level) {
  __shared__ plan::RadixSelect selects[kBisectWarps];
  follow_previous_kernel();
  const plan::Bisection node = level.node(warp_in_grid());
  if (!any_lane(node.is_needed())) return;
  const auto sample = load_sample<DescriptorTile<kRows>>(node);
  const auto direction = sample.find_direction();
  if (kRows < kSamples || any_lane(node.size() <= kSamples)) {
    sample.project(direction, node, 0);
  } else {
#pragma unroll 1
    for (int first = 0; first < uniform(node.size()); first += kSamples)
      project_chunk(node, first, direction);
  }
  node.partition<WholeWarp>(selects[warp_index()]);
}

/// A warp for each node.
__global__ void __launch_bounds__(kBisectThreads, 3) direction_kernel(const __grid_constant__ Level level) {
  follow_previous_kernel();
  const int number = warp_in_grid();
  const plan::Bisection node = level.node(number);
  if (!any_lane(node.is_needed())) return;
  const auto [x, y, z, w] = load_sample<FullTile>(node).find_direction().registers;
  if (lane_index() < kQuadLanes)
    reinterpret_cast<uint4*>(level.directions + number)[lane_index()] = {x, y, z, w};
}

/// A warp for each chunk of each node.
__global__ void __launch_bounds__(kBisectThreads, 5) project_kernel(const __grid_constant__ Level level) {
  follow_previous_kernel();
  const int number = warp_in_grid() / level.chunks;
  const int first = warp_in_grid() % level.chunks * kSamples;
  const plan::Bisection node = level.node(number);
  if (any_lane(node.is_needed() && first < node.size()))
    project_chunk(node, first, FullTile::quarter_of(level.directions[number]));
}

/// A thread block for each node.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    partition_kernel(const __grid_constant__ Level level) {
  __shared__ plan::RadixSelect select;
  follow_previous_kernel();
  const plan::Bisection node = level.node(static_cast<int>(blockIdx.x));
  if (node.is_needed()) node.partition<WholeBlock<kThreads>>(select);
}

/// A thread block partitions 1,400 rows in a microsecond, and a launch takes about four.
constexpr int kHugeNode = 16384;
constexpr int kMostHugeNodes = 32;
constexpr int kChunksPerNode = 32;
constexpr int kDigits = plan::RadixSelect::kDigits;

/// A chunk's counts of the high digits of its keys, and of the low digits of those with the pivot's high one.
struct Histograms {
  int high[kDigits];
  int low[kDigits];
};
static_assert(plan::Bisection::kKeyBits == 2 * plan::RadixSelect::kDigitBits);

struct HugeLevel {
  Level level;
  Histograms* histograms;  ///< [node][chunk]
};

enum class PartitionStep : std::uint8_t { kCountHigh, kCountLow, kScatter };

/// A thread block for each chunk of each node, with a thread for each digit. Each finds the pivot by itself.
template <PartitionStep kStep>
__global__ void __launch_bounds__(kDigits) partition_chunk_kernel(const __grid_constant__ HugeLevel params) {
  using Group = WholeBlock<kDigits>;
  __shared__ plan::RadixSelect select;
  follow_previous_kernel();
  const plan::Bisection node = params.level.node(static_cast<int>(blockIdx.y));
  if (!node.is_needed()) return;
  const int own = static_cast<int>(blockIdx.x);
  const int digit = Group::rank();
  const int chunk_size = ceil_div(node.size(), kChunksPerNode);
  plan::Bisection::Chunk chunk{.first = min(own * chunk_size, node.size())};
  chunk.size = min(chunk_size, node.size() - chunk.first);
  Histograms* const histograms = params.histograms + blockIdx.y * kChunksPerNode;

  plan::RadixSelect::Found pivot{0, 0};
  // Finds the pivot's next digit, and returns how often this thread's digit occurs in the earlier chunks.
  const auto extend_pivot = [&](auto counts) {
    int total = 0;
    int earlier = 0;
#pragma unroll
    for (int other = 0; other < kChunksPerNode; ++other) {
      const int count = (histograms[other].*counts)[digit];
      total += count;
      earlier += other < own ? count : 0;
    }
    select.count_of(digit) = total;
    pivot = select.extend<Group>(pivot, node.cut());
    return earlier;
  };
  const auto count_digits = [&](auto counts, int shift) {
    select.count_digits<Group>([&](int index) { return node.key_at(chunk.first + index) >> shift; },
                               chunk.size, pivot);
    (histograms[own].*counts)[digit] = select.count_of(digit);
  };

  if constexpr (kStep == PartitionStep::kCountHigh) {
    count_digits(&Histograms::high, plan::RadixSelect::kDigitBits);
  } else if constexpr (kStep == PartitionStep::kCountLow) {
    extend_pivot(&Histograms::high);
    count_digits(&Histograms::low, 0);
  } else {
    const int of_high = extend_pivot(&Histograms::high);
    const int of_low = extend_pivot(&Histograms::low);
    const auto high = static_cast<int>(pivot.key / kDigits);
    const auto low = static_cast<int>(pivot.key % kDigits);
    Group::scan((digit < high ? of_high : 0) + (digit < low ? of_low : 0), chunk.earlier_smaller,
                std::plus());
    Group::scan(digit == low ? of_low : 0, chunk.earlier_ties, std::plus());
    node.scatter<Group>(pivot, chunk);
  }
}

void partition_huge_nodes(const Level& level, int nodes, Queue& queue) {
  const HugeLevel params{level, queue.allocate_array<Histograms>(std::size_t{1} * nodes * kChunksPerNode)};
  const Grid grid{dim3(kChunksPerNode, nodes), kDigits};
  launch_early(partition_chunk_kernel<PartitionStep::kCountHigh>, grid, queue, params);
  launch_early(partition_chunk_kernel<PartitionStep::kCountLow>, grid, queue, params);
  launch_early(partition_chunk_kernel<PartitionStep::kScatter>, grid, queue, params);
}

Grid grid_of_warps(int warps) { return {dim3(ceil_div(warps, kBisectWarps)), kBisectThreads}; }

void bisect_large_nodes(Level level, int nodes, Queue& queue) {
  const Memory::Scope scope(queue);
  level.directions = queue.allocate_array<sparse::Descriptor>(nodes);
  launch_early(direction_kernel, grid_of_warps(nodes), queue, level);
  launch_early(project_kernel, grid_of_warps(nodes * level.chunks), queue, level);
  if (nodes <= kMostHugeNodes && level.chunks * kSamples > kHugeNode) {
    partition_huge_nodes(level, nodes, queue);
  } else if (nodes <= queue.gpu().sms) {
    launch_early(partition_kernel<1024>, {dim3(nodes), 1024}, queue, level);
  } else {
    launch_early(partition_kernel<256>, {dim3(nodes), 256}, queue, level);
  }
}

}  // namespace

void bisect_rows(const sparse::Sample& sample, Queue& queue) {
  for (int depth = 0;; ++depth) {
    int largest = 0;
    const auto count_nodes = [&](const sparse::Grouping& side) {
      const int size = plan::Node::largest(side.size, depth);
      if (size <= side.leaf_rows) return 0;
      largest = std::max(largest, size);
      return side.heads << depth;
    };
    const int query_nodes = count_nodes(sample.queries);
    const int nodes = query_nodes + count_nodes(sample.keys);
    if (nodes == 0) return;
    const Level level{
        {sample.queries, sample.keys}, depth, query_nodes, ceil_div(largest, kSamples), nullptr};
    if (largest > kSmallNode) {
      bisect_large_nodes(level, nodes, queue);
    } else {
      launch_early(largest > kSamples / 2 ? bisect_kernel<kSamples> : bisect_kernel<kSamples / 2>,
                   grid_of_warps(nodes), queue, level);
    }
  }
}

}  // namespace braid::cuda
