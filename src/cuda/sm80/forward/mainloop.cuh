// The mainloop of the mma.sync forward kernel. As in FlashAttention-2, the warps split a tile's query rows.
// A wide head leaves room for too few rows, so there the warps split its channels too.
#pragma once

#include "cuda/attention/forward/epilogue.cuh"
#include "cuda/attention/forward/logits.cuh"
#include "cuda/attention/forward/partial.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/sm80/forward/tile_loader.cuh"
#include "cuda/sm80/forward/two_level_accumulator.cuh"
#include "cuda/sm80/product.cuh"

namespace braid::sm80::forward {

template <typename Config>
class Mainloop : TileLoader<Config> {
 public:
  __device__ Mainloop(const Params& params, Shared<Config>& shared) : Loader(params, shared) {}

  __device__ __forceinline__ void run() {
    if (!Loader::take_tile()) return;
#pragma unroll
    for (auto& softmax : softmaxes_) softmax.reset();
    for (int shift_group = 0; shift_group < params_.plan.shift_groups.size(); ++shift_group) {
      Loader::begin_shift_group(shift_group);
      if constexpr (Config::kHoldsQueries) hold_queries();
      Loader::for_each_step([&] { store_chunk(); }, [&](int slot) { step(slot); });
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) store_block(block);
    if (Loader::has_earlier_chunks()) release_slot(params_.chunk_slots, shared_.chunk_slot);
  }

 private:
  using Loader = TileLoader<Config>;
  using Loader::params_, Loader::shared_, Loader::warp_, Loader::work, Loader::scratch;
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::kWarpChannels;
  static constexpr int kChannelWarps = Config::kChannelWarps;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kWarps = Config::kWarps;
  static constexpr int kBlocks = Config::kRowBlocks;
  static constexpr bool kHasTwoLevels = std::is_same_v<Element, float>;
  static_assert(!kHasTwoLevels || kBlocks == 1);
  using Scores = cuda::Accumulator<kStepKeys>[kBlocks];

  __device__ __forceinline__ void step(int slot) {
    const Step& step = shared_.shared_iterator.step(slot);
    Scores scores{};
    Loader::for_each_slice(slot, [&] {
      multiply_add<Exact<Element>, kChannels>(
          scores, queries(), operand<Side::kRight, Depth::kChannels>(shared_.keys, 0, warp_channel()));
    });
    if constexpr (kChannelWarps > 1) shared_.partial_scores[warp_].store(scores[0]);
    Loader::await_values(slot);
    if constexpr (kChannelWarps > 1) add_up_scores(scores[0], step);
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
    multiply_add<Fast<Element>, kStepKeys>(
        output_, operand(weights), operand<Side::kRight, Depth::kRows>(shared_.values, 0, warp_channel()));
    if constexpr (kHasTwoLevels) two_level_.end_step(output_[0]);
  }

  __device__ __forceinline__ void hold_queries() {
    __syncthreads();
    const auto rows = operand<Side::kLeft, Depth::kChannels>(shared_.queries, first_row(0));
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += cuda::kFragmentDepth<Element>)
      queries_.fragments[channel / cuda::kFragmentDepth<Element>] = rows(0, channel);
  }

  [[nodiscard]] __device__ auto queries() const {
    if constexpr (Config::kHoldsQueries) {
      return operand(&queries_);
    } else {
      return operand<Side::kLeft, Depth::kChannels>(shared_.queries, first_row(0), warp_channel());
    }
  }

  /// A dense mask passes through the warp scratch, so all warps must first have read the scores there.
  __device__ __forceinline__ void add_up_scores(PartialScores::Scores& scores, const Step& step) const {
    scores =
        PartialScores::sum_of<kChannelWarps>(&shared_.partial_scores[warp_ / kChannelWarps * kChannelWarps]);
    if (step.is_dense()) __syncthreads();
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

  /// Normalises a 16-row block of O, and merges in its earlier chunks.
  __device__ __forceinline__ cuda::RowTotals finish_block(int block) {
    cuda::RowTotals totals = softmaxes_[block].finish();
    if constexpr (kHasTwoLevels) two_level_.restore(output_[block]);
    output_[block].scale_rows(totals.normalizers.values);
    if (Loader::has_earlier_chunks())
      earlier_chunks(block).merge_into(output_[block], totals.row_stats, params_.scale);
    return totals;
  }

  __device__ __forceinline__ void store_chunk() {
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
        params_, params_.scale,
        {work(), first_row(block), Loader::own_channels(), carry, scratch().staging, warp_channel()},
        output_[block], totals.row_stats);
  }

  [[nodiscard]] __device__ int first_row(int block) const {
    return (warp_ / kChannelWarps * kBlocks + block) * cuda::kWarpRows;
  }

  /// This warp's first channel within a slice.
  [[nodiscard]] __device__ int warp_channel() const { return warp_ % kChannelWarps * kChannels; }

  cuda::Operand<Element, kChannels> queries_;
  cuda::Accumulator<kChannels> output_[kBlocks]{};
  TwoLevelAccumulator<kChannels> two_level_;
  cuda::Softmax<Element> softmaxes_[kBlocks];
};

}  // namespace braid::sm80::forward
