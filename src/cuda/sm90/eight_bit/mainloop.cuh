// The warps that do the math: two warpgroups, each with 64 of a tile's queries.
//
// Both of a step's products pass through the ALUs, and there are registers for only one. So a warpgroup does
// one thing after another, and the tensor cores serve the other meanwhile. Each product is made in two
// halves, so that the first is taken in under the second.
#pragma once

#include "cuda/forward/epilogue.cuh"
#include "cuda/sm90/eight_bit/shared.cuh"
#include "cuda/sm90/eight_bit/softmax.cuh"
#include "cuda/sm90/forward/query_loader.cuh"

namespace braid::sm90::eight_bit {

/// Starts product = left * transpose(the rows of 128 bytes from `rows` on), as one batch.
template <typename Sum, int kCount, typename Byte>
__device__ __forceinline__ void start_product(Sum (&product)[kCount], const cuda::Operand<Byte, 128>& left,
                                              const void* rows) {
  constexpr int kDepth = cuda::kFragmentDepth<Byte>;
  const ptx::MatrixDescriptor right(rows, 0);
  ptx::wgmma_fence();
#pragma unroll
  for (int depth = 0; depth < cuda::kBoxRowBytes; depth += kDepth)
    ptx::wgmma_bytes(product, left.fragments[depth / kDepth], right.advanced(depth), depth > 0);
  ptx::wgmma_commit();
}

template <int kPending, typename Sum, int kCount>
__device__ __forceinline__ void await_product(Sum (&product)[kCount]) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(product);
}

template <typename Config>
class Mainloop {
 public:
  /// `warp` counts among the math warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    forward::prepare_first_queries(params_, shared_, warp_);
#ifdef XTURNS
    Turns(warp_ / kGroupWarps).begin();
#endif
    for (; take_queries(); ++turn_) {
      if (cuda::any_lane(assignment().leg == 0)) begin_tile();
      run_leg();
      if (cuda::any_lane(assignment().leg + 1 == params_.plan.legs.size())) store_tile();
    }
  }

 private:
  static constexpr int kHalf = 64;  ///< Of the keys, or of the channels.
  static constexpr bool kTakesDenseMask = Config::kExtra == Extra::kLogits;

  __device__ __forceinline__ void run_leg() {
    shared_.ring.wait(cursor_);
    if (cuda::any_lane(note().keys == 0)) return shared_.ring.release(cursor_);
    for (;; shared_.ring.wait(cursor_)) {
      const StepFlags flags{cuda::uniform(note().flags.bits)};
      Scores scores = make_scores();
      apply_masks(scores, flags);
      const RowTerms terms = kTakesDenseMask ? RowTerms{{1, 1}, {0, 0}} : queries_.terms;
      add_output(softmax_.weigh(scores, terms, output_));
      if (flags.has(StepFlags::kEndsLeg)) return;
    }
  }

  __device__ __forceinline__ Scores make_scores() const {
    Block& block = stage().block;
    int first[32];
    int second[32];
#ifdef XTURNS
    Turns(warp_ / kGroupWarps).take();
#endif
    start_product(first, queries_.codes, &block.keys.at(0, 0));
    start_product(second, queries_.codes, &block.keys.at(kHalf, 0));

    Scores scores;
    await_product<1>(first);
    scores.scale<0>(first, block);
    end_basic_block();
    await_product<0>(second);
#ifdef XTURNS
    Turns(warp_ / kGroupWarps).pass();
#endif
    scores.scale<1>(second, block);
    return scores;
  }

  /// ptxas hoists a wait for wgmma to the top of its basic block. This other wait is already over.
  __device__ void end_basic_block() const {
#ifndef XNOSPLIT
    shared_.ring.wait(cursor_);
#endif
  }

  __device__ __forceinline__ void apply_masks(Scores& scores, StepFlags flags) {
    if constexpr (kTakesDenseMask) make_logits(scores.all, flags);
    if (!kTakesDenseMask && !flags.has(StepFlags::kMasked)) return;
    if (flags.has(StepFlags::kMasked))
      cuda::hide_scores(scores.all, &shared_.masks[flags.mask()][first_row()]);
    scores.find_peaks();
  }

  __device__ __forceinline__ void make_logits(cuda::StepScores& scores, StepFlags flags) {
    const RowTerms& terms = queries_.terms;
    scores.for_each([&](float& score, int row, int /*index*/) {
      score = fmaf(score, terms.factors[row], terms.biases[row]);
    });
    if (!flags.has(StepFlags::kDense)) return;
    const Input& mask = params_.plan.dense_mask;
    const auto block =
        cuda::DenseBlock::of(mask, assignment().tile, first_row(), note().first_key, note().keys);
    cuda::add_dense_mask(scores, mask, block, desk().slab);
  }

  /// Ends the step.
  __device__ __forceinline__ void add_output(const Weights& weights) {
    float first[36];  // It begins with the sums of the weights.
    float second[32];
    start_product(first, weights.codes, stage().ones);
    start_product(second, weights.codes, &stage().block.values.at(kHalf, 0));
    const float scale = stage().block.value_scale;
    const float factors[] = {weights.sizes[0] * scale, weights.sizes[1] * scale};
    const auto add_half = [&](int half, const float* product) {
#pragma unroll
      for (int index = 0; index < 32; ++index) {
        float& sum = output_.values[half * 32 + index];
        sum = fmaf(product[index], factors[index / 2 % 2], sum);
      }
    };

    await_product<1>(first);
    softmax_.count({first[0] * weights.sizes[0], first[2] * weights.sizes[1]});
    add_half(0, first + 4);
    end_basic_block();
    await_product<0>(second);
    shared_.ring.release(cursor_);
    add_half(1, second);
  }

  /// Returns false if the block has no more.
  __device__ __forceinline__ bool take_queries() {
    Cursor<1> cursor = forward::query_cursor(turn_);
    shared_.query_ring.wait(cursor);
    if (assignment().ends_work()) return false;
    queries_.take(shared_.queries, first_row(), profile(),
                  params_.scales_first ? params_.logit_scale : params_.scale.natural);
    shared_.query_ring.release(cursor);
    if constexpr (!kTakesDenseMask) {
      for (float& factor : queries_.terms.factors) factor = fmaxf(factor, FLT_MIN);
    }
    return true;
  }

  __device__ __forceinline__ void begin_tile() {
    output_ = {};
    softmax_.reset();
    if (!params_.round.is_only()) carry().fetch_rows();
  }

  __device__ __forceinline__ void store_tile() {
    restore_values();
    const cuda::Tally tallies[] = {softmax_.tally(0), softmax_.tally(1)};
    constexpr SoftmaxScale kScale = Softmax::kScale;
    float lse[] = {tallies[0].lse(kScale), tallies[1].lse(kScale)};
    if (!params_.round.is_only()) {
      desk().ledger.enter(tallies);
      carry().settle(output_, lse, kScale);
      if (!params_.round.is_last) return;
    }
    cuda::store_lse(assignment(), first_row(), 0, lse);
    cuda::store_output(assignment(), first_row(), params_.value_dim, output_, desk().outbox);
  }

  /// Turns the sums into means, in the caller's units. Rounding may not carry one beyond the range of floats.
  __device__ __forceinline__ void restore_values() {
    const Profile& head = profile();
    const float normalizers[] = {softmax_.normalizer(0), softmax_.normalizer(1)};
    const int first = Output::first_column();
    output_.for_each([&](float& sum, int row, int index) {
      const int channel = first + Output::column_offset(index);
      const float half = fmaf(sum * normalizers[row], head.value_units[channel], head.value_centres[channel]);
      sum = normalizers[row] == 0 ? 0 : ptx::max_or_nan(ptx::min_or_nan(2 * half, FLT_MAX), -FLT_MAX);
    });
  }

  [[nodiscard]] __device__ cuda::Carry<kChannels> carry() const {
    return {params_.round, std::int64_t{params_.plan.index_of(assignment().tile)} * kMathWarps + warp_,
            desk().ledger};
  }

  [[nodiscard]] __device__ const Profile& profile() const {
    return params_.keys.profile(assignment().tile.sample, assignment().key_head);
  }

  [[nodiscard]] __device__ const Assignment& assignment() const { return shared_.assignment(turn_); }
  [[nodiscard]] __device__ Stage& stage() const { return shared_.stages[cursor_.stage]; }
  [[nodiscard]] __device__ const StepNote& note() const { return shared_.notes[cursor_.stage]; }
  [[nodiscard]] __device__ auto& desk() const { return shared_.desks[warp_]; }
  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  std::uint32_t turn_ = 0;
  Cursor<kStages> cursor_;

  Queries queries_;
  Output output_;
  Softmax softmax_;
};

}  // namespace braid::sm90::eight_bit
