// Writes each probe's list, and scores it against the summaries to fit their biases.
#include "cuda/runtime/launch.cuh"
#include "cuda/sparse/sparse.h"
#include "cuda/sparse/tiles.cuh"
#include "cuda/tile/thread_group.cuh"
#include "plan/choose.h"

namespace braid::cuda {
namespace {

constexpr int kFittedParts = 64;
constexpr int kFittedBlocks = kFittedParts / sparse::kBlockParts;

using FitWork = ProbeWork<kSparseTileRows, kFittedBlocks>;

template <typename Element>
struct FitShared {
  SparseTile<Element, kSparseTileRows> probes;
  SparseTile<Element, kFittedParts> summaries;
};

/// The summaries are permuted, so that each lane gets whole blocks, and its quad four adjacent ones.
template <typename Element>
__global__ void __launch_bounds__(kSparseThreads, sizeof(Element) == 2 ? 5 : 2)
    fit_summaries_kernel(const __grid_constant__ QueryBatchParams params) {
  auto& shared = dynamic_shared<FitShared<Element>, sm80::kMostSharedBytes>();
  follow_previous_kernel();
  const auto& [sample, batch] = params;
  const int channels = sample.signature.head_dim;
  const FitWork work = FitWork::of_thread_block(0, 0);
  const int head = batch.first_head + work.head;
  const int own_part =
      work.first_key_block * sparse::kBlockParts + key_in_column<sparse::kBlockParts>(Gather::own_row());
  Gather::start(shared.probes, sample.probes,
                {.row = batch.first_block + work.first_probe + Gather::own_row(), .head = head},
                batch.first_block + batch.blocks, channels);
  Gather::start(shared.summaries, batch.keys.summary_k,
                {.row = own_part, .head = work.head / sample.group_heads()}, sample.parts(), channels);
  const int first_row = warp_index() * kWarpRows;
  Accumulator<kFittedParts> scores{};
  sm80::await_fetches();
  add_scores(scores, shared.probes, first_row, shared.summaries);

  constexpr int kOwnBlocks = kFittedBlocks / kQuadLanes;
  const auto key_block = [&](int own) {
    return work.first_key_block + own * kQuadLanes + lane_index() % kQuadLanes;
  };
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int block = work.first_probe + first_row + warp_row(row);
    if (block >= batch.blocks) return;
    const plan::Choices choices(sample, head, batch.first_block + block);
    sparse::BlockWeights weights[kOwnBlocks];
#pragma unroll
    for (int own = 0; own < kOwnBlocks; ++own) weights[own] = choices.weights(key_block(own));
    auto* const biases =
        reinterpret_cast<float4*>(batch.biases + batch.list_index(work.head, block) * sample.parts());
#pragma unroll
    for (int own = 0; own < kOwnBlocks; ++own) {
      float four[sparse::kBlockParts];
#pragma unroll
      for (int part = 0; part < sparse::kBlockParts; ++part)
        four[part] = scores.at(row, own * sparse::kBlockParts + part) * sample.scale;
      choices.fit(key_block(own), weights[own], four);
      if (key_block(own) < sample.keys.blocks())
        biases[key_block(own)] = {four[0], four[1], four[2], four[3]};
    }
  }
}

/// A warp for each list.
__global__ void __launch_bounds__(kSparseThreads, 8)
    write_lists_kernel(const __grid_constant__ QueryBatchParams params) {
  follow_previous_kernel();
  const int list = static_cast<int>(blockIdx.x) * kSparseWarps + warp_index();
  if (list < params.batch.lists()) plan::write_list<WholeWarp>(params.sample, params.batch, list);
}

}  // namespace

void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch, const Queue& queue) {
  const QueryBatchParams params{sample, batch};
  gather_queries(sample, batch, queue);
  launch_early(write_lists_kernel, {dim3(ceil_div(batch.lists(), kSparseWarps)), kSparseThreads}, queue,
               params);
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    launch_early(fit_summaries_kernel<Element>,
                 FitWork::grid<FitShared<Element>>(batch.heads, batch.blocks, sample.keys.blocks()), queue,
                 params);
  });
}

}  // namespace braid::cuda
