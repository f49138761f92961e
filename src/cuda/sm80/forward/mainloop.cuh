// The mainloop of the mma.sync forward kernel. As in FlashAttention-2, the warps split a tile's query rows.
//
// K and V have one buffer each. A step's V is loaded during Q K^T, and the next K during the softmax and P V.
#pragma once

#include "cuda/attention/forward/epilogue.cuh"
#include "cuda/attention/forward/logits.cuh"
#include "cuda/attention/forward/partial.cuh"
#include "cuda/attention/forward/query_preparation.cuh"
#include "cuda/attention/forward/warp_scratch.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/sm80/fetch.cuh"
#include "cuda/sm80/forward/params.h"
#include "cuda/sm80/forward/slots.cuh"
#include "cuda/sm80/forward/two_level_accumulator.cuh"
#include "cuda/sm80/product.cuh"
#include "cuda/sm80/shared_iterator.cuh"

namespace braid::sm80::forward {

template <typename Config>
struct Shared {
  using Element = typename Config::Element;

  cuda::SwizzledTile<Element, Config::kTileRows, Config::kChannels> queries;
  cuda::SwizzledTile<Element, Config::kStepKeys, Config::kChannels> keys;
  cuda::SwizzledTile<Element, Config::kStepKeys, Config::kChannels> values;
  cuda::WarpScratch<Element> warp_scratch[Config::kWarps];
  SharedIterator<Element, plan::Side::kQueries, Config::kTileRows, Config::kStepKeys> shared_iterator;
  cuda::QueryWorkTile work;
  cuda::RowSource query_rows;
  int chunk_slot;  ///< Only in a tile with several chunks.
};

template <typename Config>
class Mainloop {
 public:
  __device__ Mainloop(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), warp_(cuda::warp_index()) {
    __builtin_assume(warp_ >= 0 && warp_ < kWarps);
  }

  __device__ __forceinline__ void run(int index) {
    if (warp_ == 0) take_tile(params_.plan.work(index));
    __syncthreads();
    if (!cuda::any_lane(work().live.any())) return;
#pragma unroll
    for (auto& softmax : softmaxes_) softmax.reset();
    for (int shift_group = 0; shift_group < params_.plan.shift_groups.size(); ++shift_group) {
      begin_shift_group(shift_group);
      for (int slot = 0; shared_.shared_iterator.step(slot).exists(); slot ^= 1) {
        if (steps_ % kChunkSteps == 0 && steps_ > 0) [[unlikely]]
          store_chunk();
        step(slot);
        ++steps_;
      }
      await_fetches();
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) store_block(block);
    if (steps_ > kChunkSteps) release_slot(params_.chunk_slots, shared_.chunk_slot);
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::kChannels;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kWarps = Config::kWarps;
  static constexpr int kBlocks = Config::kRowBlocks;
  static constexpr unsigned kChunkSteps = cuda::chunk_rows(cuda::kDTypeOf<Element>) / kStepKeys;
  static constexpr bool kHasTwoLevels = std::is_same_v<Element, float>;
  static_assert(!kHasTwoLevels || kBlocks == 1);
  using Scores = cuda::Accumulator<kStepKeys>[kBlocks];

  __device__ __forceinline__ void step(int slot) {
    const Step& step = shared_.shared_iterator.step(slot);
    await_fetches();
    fetch<kWarps>(shared_.values, step.sources[1], step.seen, {first_channel(), params_.value_dim});
    if (warp_ == 0) shared_.shared_iterator.post(slot ^ 1);
    Scores scores{};
    make_scores(scores, slot);

    await_fetches();
    fetch_keys(slot ^ 1, 0);
    apply_masks(scores, step);
    rebase_if_needed(scores, step);
    cuda::Operand<Element, kStepKeys> weights[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      typename cuda::Softmax<Element>::Sums sums;
      softmaxes_[block].template exponentiate<0, kStepKeys>(scores[block], params_.scale, weights[block],
                                                            sums);
      softmaxes_[block].add_sums(sums);
    }
    multiply_add<Element, kStepKeys>(output_, operand(weights),
                                     operand<Side::kRight, Depth::kRows>(shared_.values));
    if constexpr (kHasTwoLevels) two_level_.end_step(output_[0]);
  }

  __device__ __forceinline__ void make_scores(Scores& scores, int slot) {
#pragma unroll 1
    for (int slice = 1;; ++slice) {
      multiply_add<Element, kChannels>(scores,
                                       operand<Side::kLeft, Depth::kChannels>(shared_.queries, first_row(0)),
                                       operand<Side::kRight, Depth::kChannels>(shared_.keys));
      if (slice == depth_slices()) return;
      __syncthreads();
      fetch_queries(depth_slice(slot, slice));
      fetch_keys(slot, slice);
      await_fetches();
    }
  }

  __device__ __forceinline__ void apply_masks(Scores& scores, const Step& step) const {
    if (!cuda::any_lane(params_.changes_scores() || step.dense || step.mask != Step::kNoMask)) return;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      cuda::change_scores(scores[block], params_);
      if (step.is_dense()) {
        const Input& mask = params_.plan.dense_mask;
        cuda::expose_overflow(scores[block]);
        scratch().slab.add_to(scores[block], mask,
                              cuda::DenseBlock::of(mask, work().tile, first_row(block), step.first,
                                                   min(step.remaining, kStepKeys)));
      }
      if (step.is_masked())
        cuda::hide_scores(scores[block], shared_.shared_iterator.mask_of(step, first_row(block)));
    }
  }

  /// Rebases the softmax if needed. Checking first lets the exponentials interleave with the MMAs of P V.
  __device__ __forceinline__ void rebase_if_needed(Scores& scores, const Step& step) {
    typename cuda::Softmax<Element>::Sums bounds[kBlocks];
    bool may_move = false;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      bounds[block] = softmaxes_[block].bound_sums(scores[block], params_.scale);
      may_move |= softmaxes_[block].may_be_out_of_range(bounds[block]) ||
                  softmaxes_[block].lacks_reference(params_.scale);
    }
    if (!cuda::any_lane(may_move)) return;
    bool moves = false;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      moves |= softmaxes_[block].is_out_of_range(bounds[block]) ||
               softmaxes_[block].lacks_reference(params_.scale);
    if (!cuda::any_lane(moves)) return;
    if constexpr (kHasTwoLevels) two_level_.restore(output_[0]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto sees_a_key = [&](int row) {
        return !step.dense &&
               (step.mask == Step::kNoMask ||
                shared_.shared_iterator.mask_of(step, first_row(block) + cuda::warp_row(row))->any());
      };
      output_[block].scale_rows(softmaxes_[block].rebase(scores[block], params_.scale, sees_a_key).values);
    }
  }

  __device__ void take_tile(const plan::Tile& tile) {
    const QuerySource& source = params_.queries[tile.rows.piece];
    cuda::QueryWorkTile& taken = shared_.work;
    taken.describe<Element>(params_, source.info, tile, 0);
    if (ptx::elect_one()) {
      shared_.query_rows = cuda::RowSource::of<Element>(source.q, tile.first_site());
      taken.out.first += first_channel() * sizeof(Element);
      if (first_channel() > 0) taken.lse = nullptr;
    }
    __syncwarp();
    taken.hide_rows<Element, kChannels>(own_channels());
  }

  __device__ __forceinline__ void begin_shift_group(int shift_group) {
    fetch_queries(depth_slice(0, 0));
    if (warp_ == 0) {
      const plan::Tile& tile = work().tile;
      if (ptx::elect_one()) shared_.work.shift_group = shift_group;
      shared_.shared_iterator.begin({&params_.plan, params_.keys.data(), tile.sample, work().key_head}, tile,
                                    params_.plan.shift_groups[shift_group], work().live);
    }
    await_fetches();
    fetch_keys(0, 0);
    if (const cuda::QueryPreparation preparation(params_, work(), shared_.queries);
        preparation.changes_rows())
      preparation.template run<2>({static_cast<int>(ptx::fresh_thread_index() / cuda::kWarpSize), kWarps});
  }

  /// Normalises a 16-row block of O, and merges in its earlier chunks.
  __device__ __forceinline__ cuda::RowTotals finish_block(int block) {
    cuda::RowTotals totals = softmaxes_[block].finish();
    if constexpr (kHasTwoLevels) two_level_.restore(output_[block]);
    output_[block].scale_rows(totals.normalizers.values);
    if (steps_ > kChunkSteps)
      earlier_chunks(block).merge_into(output_[block], totals.row_stats, params_.scale);
    return totals;
  }

  __device__ __forceinline__ void store_chunk() {
    if (steps_ == kChunkSteps) acquire_slot<Config::kBlocksPerSm>(params_.chunk_slots, shared_.chunk_slot);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const cuda::RowTotals totals = finish_block(block);
      earlier_chunks(block).store(output_[block], totals.row_stats);
      output_[block] = {};
      softmaxes_[block].reset();
    }
  }

  [[nodiscard]] __device__ auto& earlier_chunks(int block) const {
    return static_cast<cuda::Partial<kChannels>*>(
        params_.chunk_slots.memory)[(shared_.chunk_slot * kWarps + warp_) * kBlocks + block];
  }

  __device__ __forceinline__ void store_block(int block) {
    cuda::RowTotals totals = finish_block(block);
    const std::int64_t tile = std::int64_t{params_.plan.index_of(work().tile)} * gridDim.y + blockIdx.y;
    const cuda::Carry<kChannels> carry(params_.round, (tile * kWarps + warp_) * kBlocks + block,
                                       scratch().shared_stats);
    carry.fetch_rows();
    cuda::epilogue<cuda::EpilogueConfig{}, Element>(
        params_, params_.scale, {work(), first_row(block), own_channels(), carry, scratch().staging},
        output_[block], totals.row_stats);
  }

  __device__ void fetch_queries(Slice slice) {
    fetch<kWarps>(shared_.queries, shared_.query_rows, work().live, slice);
  }

  /// After the last step, this fetches no row.
  __device__ void fetch_keys(int slot, int slice) {
    const Step& step = shared_.shared_iterator.step(slot);
    fetch<kWarps>(shared_.keys, step.sources[0], step.seen, depth_slice(slot, slice));
  }

  [[nodiscard]] __device__ int depth_slices() const {
    return Config::kSlices ? ceil_div(params_.head_dim, kChannels) : 1;
  }

  /// Steps visit the slices in alternating order, so each starts with the slice of Q that is already loaded.
  [[nodiscard]] __device__ Slice depth_slice(int slot, int slice) const {
    return {(slot == 0 ? slice : depth_slices() - 1 - slice) * kChannels, params_.head_dim};
  }

  // This thread block's slice of the output.
  [[nodiscard]] __device__ static int first_channel() {
    return Config::kSlices ? static_cast<int>(blockIdx.y) * kChannels : 0;
  }
  [[nodiscard]] __device__ int own_channels() const { return params_.value_dim - first_channel(); }

  [[nodiscard]] __device__ int first_row(int block) const {
    return (warp_ * kBlocks + block) * cuda::kWarpRows;
  }
  [[nodiscard]] __device__ const cuda::QueryWorkTile& work() const { return shared_.work; }
  [[nodiscard]] __device__ auto& scratch() const { return shared_.warp_scratch[warp_]; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  unsigned steps_ = 0;
  cuda::Accumulator<kChannels> output_[kBlocks]{};
  TwoLevelAccumulator<kChannels> two_level_;
  cuda::Softmax<Element> softmaxes_[kBlocks];
};

}  // namespace braid::sm80::forward
