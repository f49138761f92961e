// The consumer warps: two warpgroups, each with 64 of a tile's queries.
//
// Nearly all key blocks are uniform: every query sees all their keys, and those share a scale, as do their
// values. P for such a block is encoded by the fast path, overlapped with the previous block's P V. Any other
// block waits for that P V and takes the general path, outside the inner loop.
//
// P V is computed in two halves of the channels, since there are registers for only one. The warpgroups run
// in ping-pong, or they would drift into lockstep and both encode P while the tensor cores idle.
#pragma once

#include "cuda/attention/forward/epilogue.cuh"
#include "cuda/quant/softmax.cuh"
#include "cuda/sm90/eight_bit/shared.cuh"
#include "cuda/sm90/eight_bit/weights.cuh"
#include "cuda/sm90/forward/query_loader.cuh"
#include "cuda/sm90/forward/split_kv.cuh"

namespace braid::sm90::eight_bit {

template <typename Config>
class Mainloop {
 public:
  /// `warp` is the index among the consumer warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    forward::prepare_first_queries(params_, shared_, warp_);
    ping_pong().begin();
    for (; take_queries(); ++work_number_) {
      if (cuda::any_lane(work().shift_group == 0)) begin_tile();
      run_shift_group();
      if (cuda::any_lane(work().shift_group + 1 == params_.plan.shift_groups.size())) store_tile();
    }
    ping_pong().end();
  }

 private:
  static constexpr int kDepth = cuda::kFragmentDepth<std::int8_t>;
  static constexpr int kHalfChannels = kChannels / 2;
  static constexpr bool kIsWide = Config::kWidth > kHalfChannels;

  using Softmax = quant::Softmax<static_cast<int>(quant::kLargestE4m3)>;
  using LowHalf = cuda::Accumulator<cuda::kSwizzleRows + kHalfChannels>;  ///< Row sums come first.
  using HighHalf = cuda::Accumulator<kHalfChannels>;

  /// The factors for a step's row sums of P, and for its P V.
  struct StepFactors {
    cuda::RowFactors weights;
    cuda::RowFactors products;
  };

  __device__ __forceinline__ void run_shift_group() {
    shared_.pipeline.wait(state_);
    if (cuda::any_lane(info(state_).keys == 0)) return shared_.pipeline.release(state_);
    do {
      if (cuda::any_lane(is_uniform(state_))) {
        encode_uniform_block();
      } else {
        encode_general_block();
      }
      bool has_next =
          !ends_shift_group(state_) && cuda::any_lane(is_next_uniform(state_) && !has_row_scales());
      while (has_next) has_next = step();
    } while (drain());
  }

  __device__ __forceinline__ void encode_uniform_block() {
    Products products;
    start_products(products, state_);
    const float key_scale = stage(state_).block.common_key_scale;
    await<0>(products);
    weights_.encode(products, {products.row_max(0), products.row_max(1)}, key_scale, queries_.terms);
  }

  __device__ __forceinline__ void encode_general_block() {
    Products products;
    start_products(products, state_);
    const StepInfo& own = info(state_);
    const StepFlags flags{cuda::uniform(own.flags.bits)};
    await<0>(products);

    Block& keys = stage(state_).block;
    cuda::StepScores logits = products.logits(keys, queries_.terms);
    queries_.refine(logits, keys, shared_.query_residuals[warp_]);
    if (flags.has(StepFlags::kDense)) {
      const Input& mask = params_.plan.dense_mask;
      const auto block = cuda::DenseBlock::of(mask, work().tile, first_row(), own.first_key, own.keys);
      cuda::add_dense_mask(logits, mask, block, scratch().slab);
    }
    if (flags.has(StepFlags::kMasked)) cuda::hide_scores(logits, &shared_.masks[flags.mask()][first_row()]);
    if (cuda::any_lane(has_row_scales())) apply_row_scales(logits, keys.stored->row_scales);
    weights_.encode(logits);
  }

  /// The weights take on their values' scales, so the row sums that come with P V are of no use,
  /// and this adds the true ones.
  __device__ __forceinline__ void apply_row_scales(cuda::StepScores& logits, const quant::RowScales& scales) {
    quant::for_each_score(logits, scales.logs,
                          [](float& logit, int /*row*/, int /*index*/, float log) { logit += log; });
    float peaks[] = {logits.row_max(0), logits.row_max(1)};
    for (float& peak : peaks) peak = cuda::lane_max<cuda::kQuadLanes>(peak);
    const cuda::RowFactors factors = softmax_.step_factors(peaks, output_);
    cuda::StepScores weights = logits;
    Softmax::Sums sums = Softmax::exponentiate(weights, peaks, scales.inverses);
    for (float& sum : sums.values) sum = cuda::lane_sum<cuda::kQuadLanes>(sum);
    softmax_.add_sums(sums, factors);
  }

  [[nodiscard]] __device__ bool has_row_scales() const { return stage(state_).block.common_value_scale == 0; }

  /// Waits for the key block after `at`, and returns whether it is uniform.
  [[nodiscard]] __device__ __forceinline__ bool is_next_uniform(PipelineState<kStages> at) const {
    at.advance();
    shared_.pipeline.wait(at);
    return is_uniform(at);
  }

  [[nodiscard]] __device__ __forceinline__ bool is_uniform(PipelineState<kStages> at) const {
    const bool is_altered = info(at).flags.has(StepFlags::kAltered);
    const bool shares_scales =
        fminf(stage(at).block.common_key_scale, stage(at).block.common_value_scale) > 0;
    return !is_altered && shares_scales;
  }

  /// Adds one key block's P V to O, and encodes P for the next, which must be uniform. Returns whether the
  /// one after that is uniform too.
  __device__ __forceinline__ bool step() {
    const PipelineState<kStages> next = state_.next();
    LowHalf low;
    HighHalf high;
    Products products;
    ping_pong().wait();
    start_output(low, 0);
    start_products(products, next);
    const StepFactors factors = step_factors(1, stage(state_).block.common_value_scale);
    const float key_scale = stage(next).block.common_key_scale;
    const bool is_last = ends_shift_group(next);

    await<1>(low);
    add_low(low, factors);
    start_high(high);
    ping_pong().signal();
    const bool has_next = !is_last && is_next_uniform(next);

    await<kIsWide ? 1 : 0>(products);
    int peaks[] = {products.row_max(0), products.row_max(1)};
    ptx::pin(peaks);
    finish_output(high, factors);
    weights_.encode(products, peaks, key_scale, queries_.terms);
    return cuda::any_lane(has_next);
  }

  /// Adds a key block's P V to O with no overlap. Returns whether the shift group has more blocks.
  __device__ __forceinline__ bool drain() {
    LowHalf low;
    HighHalf high;
    start_output(low, 0);
    const bool is_common = !has_row_scales();
    const StepFactors factors =
        step_factors(is_common ? 1 : 0, is_common ? stage(state_).block.common_value_scale : 1);
    const bool has_next = !ends_shift_group(state_);
    await<0>(low);
    add_low(low, factors);
    start_high(high);
    finish_output(high, factors);
    return has_next;
  }

  template <int kPending, typename Sums>
  __device__ static void await(Sums& sums) {
    ptx::keep_order();
    ptx::wgmma_wait<kPending>();
    ptx::pin(sums.values);
  }

  __device__ __forceinline__ void start_products(Products& products, PipelineState<kStages> at) const {
    const std::uint64_t offset = ptx::MatrixDescriptor(&shared_.largest_bytes, 0).repeated();
    const ptx::MatrixDescriptor keys(&stage(at).block.keys, 0);
    ptx::wgmma_fence();
    ptx::wgmma_bytes(products.values, offset, offset);
#pragma unroll
    for (int depth = 0; depth < Config::kWidth; depth += kDepth)
      ptx::wgmma_bytes(products.values, queries_.codes.fragments[depth / kDepth], keys.advanced(depth), true);
    ptx::wgmma_commit();
  }

  /// Issues one half of P V. `first_row` indexes the B operand: eight rows of ones, and then V^T.
  template <typename Half>
  __device__ __forceinline__ void start_output(Half& half, int first_row) const {
    const ptx::MatrixDescriptor rows(&stage(state_).ones, 0);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < kBlockKeys; key += kDepth) {
      ptx::wgmma_bytes(half.values, weights_.codes.fragments[key / kDepth],
                       rows.advanced(first_row * kBlockKeys + key), key > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void start_high(HighHalf& high) const {
    if constexpr (kIsWide) start_output(high, cuda::kSwizzleRows + kHalfChannels);
  }

  __device__ __forceinline__ StepFactors step_factors(float for_weights, float for_products) {
    const auto [upper, lower] = softmax_.step_factors(weights_.maxima, output_).values;
    return {{upper * for_weights, lower * for_weights}, {upper * for_products, lower * for_products}};
  }

  /// Adds the low half to O, which frees its registers for the high half.
  __device__ __forceinline__ void add_low(const LowHalf& low, const StepFactors& factors) {
    softmax_.add_sums({low.at(0, 0), low.at(1, 0)}, factors.weights);
    add_half(low, 0, factors.products);
    ptx::pin(output_.values);
    ptx::keep_order();
  }

  __device__ __forceinline__ void finish_output(HighHalf& high, const StepFactors& factors) {
    if constexpr (kIsWide) await<0>(high);
    shared_.pipeline.release(state_);
    if constexpr (kIsWide) add_half(high, HighHalf::kPerRow, factors.products);
  }

  /// Adds the last columns of `half` to those of the output from `first` on.
  template <typename Half>
  __device__ __forceinline__ void add_half(const Half& half, int first, const cuda::RowFactors& factors) {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
#pragma unroll
      for (int index = 0; index < HighHalf::kPerRow; ++index) {
        float& sum = output_.at(row, first + index);
        sum = fmaf(half.at(row, Half::kPerRow - HighHalf::kPerRow + index), factors.values[row], sum);
      }
    }
  }

  [[nodiscard]] __device__ bool ends_shift_group(PipelineState<kStages> at) const {
    return cuda::any_lane(info(at).flags.has(StepFlags::kEndsShiftGroup));
  }

  [[nodiscard]] __device__ PingPong ping_pong() const { return PingPong(warp_ / kGroupWarps); }

  /// Waits for the next work tile and quantises its Q. Returns false if none is left.
  __device__ __forceinline__ bool take_queries() {
    auto state = PipelineState<1>::after(work_number_);
    shared_.query_pipeline.wait(state);
    if (work().ends_work()) return false;
    const quant::QueryCodes residuals =
        queries_.take(shared_.queries, first_row(), calibration(),
                      params_.scales_first ? params_.logit_scale : params_.scale.natural);
    shared_.query_pipeline.release(state);
    shared_.query_residuals[warp_].store(residuals);
    return true;
  }

  __device__ __forceinline__ void begin_tile() {
    output_ = {};
    softmax_.reset();
    if (!params_.round.is_only()) carry().fetch_rows();
  }

  __device__ __forceinline__ void store_tile() {
    constexpr cuda::SoftmaxScale kScale = Softmax::kScale;
    cuda::RowStats row_stats[] = {softmax_.stats(0), softmax_.stats(1)};
    output_.scale_rows({softmax_.normalizer(0), softmax_.normalizer(1)});
    if (forward::send_partial(params_, work(), warp_, output_, row_stats)) return;
    forward::merge_partials(params_, work(), warp_, output_, row_stats, kScale);
    quant::restore_values(output_, row_stats, calibration());
    constexpr cuda::EpilogueConfig kEpilogue{.precision = Precision::kEightBit, .may_keep_remainders = false};
    cuda::epilogue<kEpilogue, typename Config::Element>(
        params_, kScale, {work(), first_row(), params_.value_dim, carry(), scratch().staging}, output_,
        row_stats);
  }

  [[nodiscard]] __device__ cuda::Carry<kChannels> carry() const {
    return {params_.round, std::int64_t{params_.plan.index_of(work().tile)} * kMathWarps + warp_,
            scratch().shared_stats};
  }

  [[nodiscard]] __device__ const Calibration& calibration() const {
    return params_.keys.calibration(work().tile.sample, work().key_head);
  }

  [[nodiscard]] __device__ const WorkTile& work() const { return shared_.work(work_number_); }
  [[nodiscard]] __device__ Stage& stage(PipelineState<kStages> at) const { return shared_.stages[at.stage]; }
  [[nodiscard]] __device__ const StepInfo& info(PipelineState<kStages> at) const {
    return shared_.step_infos[at.stage];
  }
  [[nodiscard]] __device__ auto& scratch() const { return shared_.warp_scratch[warp_]; }
  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  std::uint32_t work_number_ = 0;
  PipelineState<kStages> state_;

  quant::Queries queries_;
  Weights weights_;
  Softmax softmax_;
  quant::Output output_;
};

}  // namespace braid::sm90::eight_bit
