// Orders the queries and the keys, one level of their trees at a time.
//
// One warp does all the work for a small node. A level of large nodes has too few to fill a GPU, so it takes
// three launches: for the directions, for the projections, and for the partitions.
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

Grid grid_of_warps(int warps) { return {dim3(ceil_div(warps, kBisectWarps)), kBisectThreads}; }

void bisect_large_nodes(Level level, int nodes, Queue& queue) {
  const Memory::Scope scope(queue);
  level.directions = queue.allocate_array<sparse::Descriptor>(nodes);
  launch_early(direction_kernel, grid_of_warps(nodes), queue, level);
  launch_early(project_kernel, grid_of_warps(nodes * level.chunks), queue, level);
  if (nodes <= queue.gpu().sms) {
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
