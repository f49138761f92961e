// Describes each row by its scores against the landmarks: one GEMM of [rows, D] x [D, 64], bound by memory.
#include "cuda/ptx/bytes.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sparse/sparse.h"
#include "cuda/sparse/tiles.cuh"
#include "plan/regroup.h"

namespace braid::cuda {
namespace {

/// A thread block loads its landmarks once for this many rows.
constexpr int kDescribedRows = 1024;

using LandmarkScores = Accumulator<sparse::kLandmarks>;

template <typename Element>
struct DescribeShared {
  SparseTile<Element, sparse::kLandmarks> landmarks;
  SparseTile<Element, kSparseTileRows> rows;
};

BRAID_HOST_DEVICE int describing_blocks(const sparse::Grouping& side) {
  return side.heads * ceil_div(side.size, kDescribedRows);
}

/// The order of a descriptor's entries is free, so each lane of a quad writes its own side by side.
__device__ __forceinline__ uint4 quantize_row(const LandmarkScores& scores, int row,
                                              const LandmarkScores& of_mean) {
  float own[LandmarkScores::kPerRow];
#pragma unroll
  for (int index = 0; index < LandmarkScores::kPerRow; ++index)
    own[index] = scores.at(row, index) - of_mean.at(0, index);
  const float factor = plan::center_scores(
      own, [](float x) { return lane_sum<kQuadLanes>(x); }, [](float x) { return lane_max<kQuadLanes>(x); });
  const auto word = [&](int first) {
    return ptx::pack_integers<std::int8_t>(
        {own[first] * factor, own[first + 1] * factor, own[first + 2] * factor, own[first + 3] * factor});
  };
  return {word(0), word(4), word(8), word(12)};
}

/// It takes the rows as they lie, dead ones too. Adjacent thread blocks take adjacent heads of the same rows.
template <typename Element>
__global__ void __launch_bounds__(kSparseThreads, sizeof(Element) == 2 ? 4 : 2)
    describe_kernel(const __grid_constant__ sparse::Sample sample) {
  auto& shared = dynamic_shared<DescribeShared<Element>, sm80::kMostSharedBytes>();
  follow_previous_kernel();
  const int of_keys = static_cast<int>(blockIdx.x) - describing_blocks(sample.queries);
  const int work = of_keys < 0 ? static_cast<int>(blockIdx.x) : of_keys;
  const sparse::Grouping& side = of_keys < 0 ? sample.queries : sample.keys;
  const sparse::Grouping& other = of_keys < 0 ? sample.keys : sample.queries;
  const int channels = sample.signature.head_dim;
  const int head = work % side.heads;
  const int begin = work / side.heads * kDescribedRows;
  const int end = min(begin + kDescribedRows, side.size);
  const auto fetch_rows = [&](int first) {
    const int row = first + Gather::own_row();
    Gather::start(shared.rows, row < end ? side.rows.at<Element>(row, head) : nullptr, channels);
  };

  const Element* landmark = nullptr;
  if (*other.live > 0 && Gather::own_row() < sparse::kLandmarks) {
    const Site site = plan::landmark_site(side, other, head, Gather::own_row());
    landmark = other.rows.at<Element>(site.row, site.head);
  }
  Gather::start(shared.landmarks, landmark, channels);

  // The scores of the head's mean, which centre those of its rows.
  static_assert(kSparseThreads == sparse::kMaxChannels);
  const auto mean = static_cast<Element>(side.mean(head)[threadIdx.x]);
  for (int row = 0; row < kWarpRows; ++row) shared.rows.at(row, threadIdx.x) = mean;
  sm80::await_fetches();
  LandmarkScores of_mean{};
  add_scores(of_mean, shared.rows, 0, shared.landmarks);
  __syncthreads();
  fetch_rows(begin);

  const int first_row = warp_index() * kWarpRows;
  sparse::Descriptor* const descriptors = side.descriptors + std::int64_t{head} * side.size;
  for (int first = begin; first < end; first += kSparseTileRows) {
    LandmarkScores scores{};
    sm80::await_fetches();
    add_scores(scores, shared.rows, first_row, shared.landmarks);
    __syncthreads();
    if (first + kSparseTileRows < end) fetch_rows(first + kSparseTileRows);
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      const uint4 entries = quantize_row(scores, index, of_mean);
      if (const int row = first + first_row + warp_row(index); row < end)
        reinterpret_cast<uint4*>(descriptors + row)[lane_index() % kQuadLanes] = entries;
    }
  }
}

}  // namespace

void describe_rows(const sparse::Sample& sample, const Queue& queue) {
  const int blocks = describing_blocks(sample.queries) + describing_blocks(sample.keys);
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    launch_with_shared<DescribeShared<Element>>(describe_kernel<Element>, blocks, kSparseThreads, queue,
                                                sample);
  });
}

}  // namespace braid::cuda
