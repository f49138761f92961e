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

#ifndef XTURNS
#define XTURNS 0
#endif
namespace braid::sm90::eight_bit {

/// Starts product = left * transpose(the rows of 128 bytes from `rows` on), as one batch.
template <typename Sum, int kCount, typename Byte>
__device__ __forceinline__ void start_product(Sum (&product)[kCount], const cuda::Operand<Byte, 128>& left,
                                              const void* rows, bool never) {
  constexpr int kDepth = cuda::kFragmentDepth<Byte>;
  const ptx::MatrixDescriptor right(rows, 0);
  ptx::wgmma_fence();
#pragma unroll
  for (int depth = 0; depth < cuda::kBoxRowBytes; depth += kDepth)
    ptx::wgmma_bytes(product, left.fragments[depth / kDepth], right.advanced(depth), depth > 0 || never);
  ptx::wgmma_commit();
}

template <int kCount>
__device__ __forceinline__ void forget(float (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) r[i] = 0;
}
#define XFENCE asm volatile("pmevent 0;" ::: "memory")
#ifndef XORDER
#define XORDER 1
#endif
#ifndef XTIE
#define XTIE 7
#endif
#define XTAKE(n) if (XTURNS / 10 == n) Turns(warp_ / kGroupWarps).take()
#define XPASS(n) if (XTURNS % 10 == n) Turns(warp_ / kGroupWarps).pass()

template <typename Config>
class Mainloop {
 public:
  /// `warp` counts among the math warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    forward::prepare_first_queries(params_, shared_, warp_);
    if (XTURNS) Turns(warp_ / kGroupWarps).begin();
    for (; take_queries(); ++turn_) {
      if (cuda::any_lane(assignment().leg == 0)) begin_tile();
      run_leg();
      if (cuda::any_lane(assignment().leg + 1 == params_.plan.legs.size())) store_tile();
    }
  }

 private:
  static constexpr int kHalfSize = 64;  ///< Of the keys, or of the channels.
  static constexpr bool kTakesDenseMask = Config::kExtra == Extra::kLogits;

  __device__ __forceinline__ void run_leg() {
    shared_.ring.wait(cursor_);
    if (cuda::any_lane(note(cursor_).keys == 0)) return shared_.ring.release(cursor_);
    forget(scores_.all.values); forget(early_);
    first_scores();
    while (!flags_.has(StepFlags::kEndsLeg)) {
      if constexpr (kTakesDenseMask) {
        last_output();
        shared_.ring.wait(cursor_);
        forget(scores_.all.values);
        first_scores();
      } else {
        step();
      }
    }
    last_output();
  }

  __device__ __forceinline__ void first_scores() {
    start_scores<0>(cursor_);
    start_scores<1>(cursor_);
    ptx::wgmma_wait<0>();
    take_scores<0>(cursor_);
    take_scores<1>(cursor_);
    finish_scores(cursor_);
  }

  /// Turns the scores of one block into output, and makes those of the next.
  __device__ __forceinline__ void step() {
    const Cursor<kStages> next = cursor_.next();
    const Encoder encoder = make_encoder();
    encoder.encode<0>(scores_, weights_);
#if XORDER == 0
    shared_.ring.wait(next);
    XTAKE(1);
    start_scores<0>(next);
    XFENCE;
    encoder.encode<1>(scores_, weights_);
    XTAKE(2);
    start_scores<1>(next);
    start_output<0>();
    XPASS(1);
    admit();
    XFENCE;
    ptx::wgmma_wait<2>();
    take_scores<0>(next);
    XFENCE;
    ptx::wgmma_wait<0>();
    add_output<0>();
    start_output<1>();
    XPASS(2);
    XFENCE;
    take_scores<1>(next);
#elif XORDER == 1
    encoder.encode<1>(scores_, weights_);
    shared_.ring.wait(next);
    XTAKE(1);XTAKE(2);
    start_output<0>();
    start_scores<0>(next);
    start_scores<1>(next);
    XPASS(1);
    admit();
    XFENCE;
    ptx::wgmma_wait<2>();
    add_output<0>();
    start_output<1>();
    XPASS(2);
    XFENCE;
    ptx::wgmma_wait<2>();
    take_scores<0>(next);
    XFENCE;
    ptx::wgmma_wait<1>();
    take_scores<1>(next);
#elif XORDER == 2
    shared_.ring.wait(next);
    XTAKE(1);
    start_scores<0>(next);
    XFENCE;
    encoder.encode<1>(scores_, weights_);
    XTAKE(2);
    start_output<0>();
    start_scores<1>(next);
    XPASS(1);
    admit();
    XFENCE;
    ptx::wgmma_wait<2>();
    take_scores<0>(next);
    XFENCE;
    ptx::wgmma_wait<1>();
    add_output<0>();
    start_output<1>();
    XPASS(2);
    XFENCE;
    ptx::wgmma_wait<1>();
    take_scores<1>(next);
#elif XORDER == 3
    shared_.ring.wait(next);
    XTAKE(1);
    start_scores<0>(next);
    XFENCE;
    encoder.encode<1>(scores_, weights_);
    XTAKE(2);
    start_output<0>();
    XPASS(1);
    admit();
    XFENCE;
    ptx::wgmma_wait<1>();
    start_scores<1>(next);
    XFENCE;
    take_scores<0>(next);
    XFENCE;
    ptx::wgmma_wait<1>();
    add_output<0>();
    start_output<1>();
    XPASS(2);
    XFENCE;
    ptx::wgmma_wait<1>();
    take_scores<1>(next);
#endif
    finish_scores(next);
    ptx::wgmma_wait<0>();
    shared_.ring.release(cursor_);
    add_output<1>();
  }

  __device__ __forceinline__ void last_output() {
    if constexpr (kTakesDenseMask) forget(early_);
    const Encoder encoder = make_encoder();
    encoder.encode<0>(scores_, weights_);
    encoder.encode<1>(scores_, weights_);
    start_output<0>();
    admit();
    ptx::wgmma_wait<0>();
    add_output<0>();
    start_output<1>();
    ptx::wgmma_wait<0>();
    shared_.ring.release(cursor_);
    add_output<1>();
  }

  template <int kHalf>
  __device__ __forceinline__ void start_scores(Cursor<kStages> at) {
#if XTIE & 1
#pragma unroll
    for (int i = 0; i < 32; ++i) products_[kHalf][i] = __float_as_int(scores_.all.values[kHalf * 32 + i]);
    ptx::pin(products_[kHalf]);
#endif
    start_product(products_[kHalf], queries_.codes, &stage(at).block.keys.at(kHalf * kHalfSize, 0), (XTIE & 1) && params_.value_dim < 0);
  }

  template <int kHalf>
  __device__ __forceinline__ void take_scores(Cursor<kStages> at) {
    ptx::pin(products_[kHalf]);
    scores_.take<kHalf>(products_[kHalf], stage(at).block);
  }

  __device__ __forceinline__ void finish_scores(Cursor<kStages> at) {
    flags_ = {cuda::uniform(note(at).flags.bits)};
    if constexpr (kTakesDenseMask) make_logits(note(at));
    if (flags_.has(StepFlags::kMasked)) {
      cuda::hide_scores(scores_.all, &shared_.masks[flags_.mask()][first_row()]);
#if XLANE
      scores_.find_peaks();
      scores_.peaks[0] *= scores_.lane_scale; scores_.peaks[1] *= scores_.lane_scale;
#else
      if constexpr (!kTakesDenseMask) scores_.find_peaks();
#endif
    }
    if constexpr (kTakesDenseMask) scores_.find_peaks();
    scores_.share_peaks();
  }

  __device__ __forceinline__ void make_logits(const StepNote& note) {
    const RowTerms& terms = queries_.terms;
    scores_.all.for_each([&](float& score, int row, int /*index*/) {
      score = fmaf(score, terms.factors[row], terms.biases[row]);
    });
    if (!flags_.has(StepFlags::kDense)) return;
    const Input& mask = params_.plan.dense_mask;
    const auto block = cuda::DenseBlock::of(mask, assignment().tile, first_row(), note.first_key, note.keys);
    cuda::add_dense_mask(scores_.all, mask, block, desk().slab);
  }

  /// Also notes the levels, since the next block's peaks come before they are needed.
  __device__ __forceinline__ Encoder make_encoder() {
    const RowTerms terms = kTakesDenseMask ? RowTerms{{1, 1}, {0, 0}} : queries_.terms;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row)
      levels_[row] = fmaf(scores_.peaks[row], terms.factors[row], terms.biases[row]);
    return {scores_, terms};
  }

  __device__ __forceinline__ void admit() {
    const float scale = stage(cursor_).block.value_scale;
    sizes_ = softmax_.admit(levels_, output_);
    factors_ = {sizes_.values[0] * scale, sizes_.values[1] * scale};
  }

  template <int kHalf>
  __device__ __forceinline__ void start_output() {
    if constexpr (kHalf == 0) start_product(early_, weights_, stage(cursor_).ones, (XTIE & 2) && params_.value_dim < 0);
    if constexpr (kHalf == 1) {
#if XTIE & 4
      start_product(early_, weights_, &stage(cursor_).block.values.at(kHalfSize - 8, 0), (XTIE & 2) && params_.value_dim < 0);
#else
#pragma unroll
      for (int i = 0; i < 32; ++i) late_[i] = early_[i];
      start_product(late_, weights_, &stage(cursor_).block.values.at(kHalfSize, 0), (XTIE & 2) && params_.value_dim < 0);
#endif
    }
  }

  template <int kHalf>
  __device__ __forceinline__ void add_output() {
    if constexpr (kHalf == 0) {
      ptx::pin(early_);
      softmax_.count({early_[0] * sizes_.values[0], early_[2] * sizes_.values[1]});
    } else {
#if XTIE & 4
      ptx::pin(early_);
#pragma unroll
      for (int i = 0; i < 32; ++i) late_[i] = early_[i + 4];
#else
      ptx::pin(late_);
#pragma unroll
      for (int i = 0; i < 32; ++i) early_[i] = late_[i];
#endif
    }
#pragma unroll
    for (int index = 0; index < 32; ++index) {
      float& sum = output_.values[kHalf * 32 + index];
      sum = fmaf(kHalf == 0 ? early_[4 + index] : late_[index], factors_.values[index / 2 % 2], sum);
    }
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
  [[nodiscard]] __device__ Stage& stage(Cursor<kStages> at) const { return shared_.stages[at.stage]; }
  [[nodiscard]] __device__ const StepNote& note(Cursor<kStages> at) const { return shared_.notes[at.stage]; }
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
  StepFlags flags_;
  Products products_[2];
  Scores scores_;
  Weights weights_;
  float levels_[2];
  cuda::RowFactors sizes_, factors_;
  float early_[36];
  float late_[32];
};

}  // namespace braid::sm90::eight_bit
