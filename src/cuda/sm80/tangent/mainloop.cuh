// The mainloop of the mma.sync tangent kernel: the forward pass in dual numbers. Each warp has 16 queries.
#pragma once

#include "cuda/attention/forward/logits.cuh"
#include "cuda/attention/tangent/epilogue.cuh"
#include "cuda/attention/tangent/partial.cuh"
#include "cuda/sm80/forward/tile_loader.cuh"
#include "cuda/sm80/tangent/params.h"
#include "cuda/sm80/tangent/products.cuh"

namespace braid::sm80::tangent {

using forward::Shared;

template <typename Config>
class Mainloop : forward::TileLoader<Config> {
 public:
  __device__ Mainloop(const Params& params, Shared<Config>& shared)
      : Loader(params, shared), tangents_(params.tangents) {}

  __device__ __forceinline__ void run() {
    if (!Loader::take_tile()) return;
    Loader::begin_shift_group(0);
    Loader::for_each_step([&] { store_chunk(); }, [&](int slot) { step(slot); });
    store_tile();
    if (Loader::has_earlier_chunks()) forward::release_slot(params_.chunk_slots, shared_.chunk_slot);
  }

 private:
  using Loader = forward::TileLoader<Config>;
  using Loader::params_, Loader::shared_, Loader::warp_, Loader::work, Loader::scratch;
  using Element = typename Config::Element;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kHeadDim = Config::kChannels / 2;  ///< Of a slice, without the tangents.
  using Scores = cuda::Dual<cuda::Accumulator<kStepKeys>>;
  static_assert(Config::kRowBlocks == 1 && Config::kChannelWarps == 1);

  __device__ __forceinline__ void step(int slot) {
    Scores scores{};
    Loader::for_each_slice(slot, [&] {
      multiply_add_duals<Element, kHeadDim>(
          scores, dual_operand<Side::kLeft, Depth::kChannels>(shared_.queries, first_row()),
          dual_operand<Side::kRight, Depth::kChannels>(shared_.keys));
    });
    Loader::await_values(slot);
    scale_and_cap(scores);
    apply_masks(scores, shared_.shared_iterator.step(slot));
    softmax_.rebase(scores, params_.scale, output_);
    const auto weights = softmax_.exponentiate(scores, params_.scale);
    multiply_add_duals<Element, kStepKeys>(output_, dual_operand(weights),
                                           dual_operand<Side::kRight, Depth::kRows>(shared_.values));
  }

  __device__ __forceinline__ void scale_and_cap(Scores& scores) const {
    const float scales[] = {params_.logit_scale, params_.logit_scale};
    scores.tangent.scale_rows(scales);
    if (params_.softcap.present()) {
      scores.tangent.for_each([&](float& tangent, int row, int index) {
        tangent *= params_.softcap.apply(scores.primal.at(row, index));
      });
    }
    if (params_.scales_first) scores.primal.scale_rows(scales);
    cuda::expose_overflow(scores.primal);
  }

  /// The mask's tangent applies to every step, even to one in which the mask is 0 and so not `is_dense`.
  __device__ __forceinline__ void apply_masks(Scores& scores, const Step& step) const {
    if (step.is_dense()) add_dense(scores.primal, params_.plan.dense_mask, step);
    if (tangents_.mask_tangent.present()) add_dense(scores.tangent, tangents_.mask_tangent, step);
    if (step.is_masked())
      cuda::hide_scores(scores.primal, shared_.shared_iterator.mask_of(step, first_row()));
    cuda::hide_tangents(scores);
  }

  __device__ __forceinline__ void add_dense(cuda::Accumulator<kStepKeys>& sums, const Input& mask,
                                            const Step& step) const {
    const int keys = min(step.remaining, kStepKeys);
    scratch().slab.add_to(sums, mask, cuda::DenseBlock::of(mask, work().tile, first_row(), step.first, keys));
  }

  /// Normalises the output, and merges in its earlier chunks.
  __device__ __forceinline__ cuda::TangentTotals finish() {
    cuda::TangentTotals totals = softmax_.finish(output_);
    if (Loader::has_earlier_chunks()) earlier_chunks().merge_into(output_, totals, params_.scale);
    return totals;
  }

  __device__ __forceinline__ void store_chunk() {
    cuda::TangentTotals totals = finish();
    earlier_chunks().store(output_, totals);
    output_ = {};
    softmax_ = {};
  }

  __device__ __forceinline__ void store_tile() {
    const cuda::TangentTotals totals = finish();
    if (Loader::first_channel() == 0) cuda::store_lse_tangent(tangents_, work(), first_row(), totals);
    cuda::tangent_epilogue<Element>(params_, work(), first_row(), Loader::own_channels(), output_, totals,
                                    scratch().staging);
  }

  [[nodiscard]] __device__ auto& earlier_chunks() const {
    return static_cast<cuda::TangentPartial<kHeadDim>*>(
        params_.chunk_slots.memory)[shared_.chunk_slot * Config::kWarps + warp_];
  }

  [[nodiscard]] __device__ int first_row() const { return warp_ * cuda::kWarpRows; }

  const cuda::TangentParams& tangents_;
  cuda::Dual<cuda::Accumulator<kHeadDim>> output_{};
  cuda::TangentSoftmax<Element> softmax_;
};

}  // namespace braid::sm80::tangent
