// The consumer warps: two warpgroups, each with 64 of a tile's queries.
//
// One loop runs over all steps of all the thread block's tiles. Iteration n issues S(n) = Q K(n)^T and O +=
// P(n-1) V(n-1). It then computes P(n) while the tensor cores finish that P V and run the other warpgroup's
// products. The end of a tile is only a flag on a step, so the pipeline never drains.
#pragma once

#include "cuda/attention/forward/epilogue.cuh"
#include "cuda/attention/forward/logits.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/sm90/forward/query_loader.cuh"
#include "cuda/sm90/forward/shared.cuh"
#include "cuda/sm90/forward/split_kv.cuh"

namespace braid::sm90::forward {

template <typename Config>
class Mainloop {
 public:
  /// `warp` is the index among the consumer warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    prepare_first_queries(params_, shared_, warp_);
    if (!take_queries()) return;
    ping_pong().begin();
    first_step();
    begin_tile();
    while (!flags_.has(StepFlags::kEndsShiftGroup) || take_queries()) steps();
    drain();
    ping_pong().end();
  }

 private:
  using Element = typename Config::Element;
  using Sums = typename cuda::Softmax<Element>::Sums;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kEarlyKeys = Config::kEarlyKeys;
  static constexpr unsigned kChunkSteps = cuda::chunk_rows(cuda::kDTypeOf<Element>) / kStepKeys;

  /// Only a thread block's last tile can have split-KV partials to merge, so that code is outside the loop.
  enum class Ending : std::uint8_t { kMidway, kLast };

  /// Runs steps until one ends its shift group or chunk, or must rescale O. A taken branch costs about 40
  /// cycles, so rare work is done either while the warps would wait anyway, or outside the loop.
  __device__ __forceinline__ void steps() {
    const bool new_tile = flags_.has(StepFlags::kEndsTile);
    const bool new_chunk = cuda::any_lane(new_tile || ends_chunk());
    const bool rebases = new_chunk || !softmax_.is_settled();
    cuda::RowFactors factors;  // Rescales the O accumulated so far.
    Sums sums;
    for (;;) {
      shared_.key_pipeline.wait(key_state_);
      ping_pong().wait();
      start_scores();
      start_output();
      ++steps_;

      await_scores<2>();
      ping_pong().signal();
      if (rebases || flags_.has(StepFlags::kAltered)) {
        apply_masks();
        if (new_chunk) factors = finish_softmax();
        if (rebases) rebase_into(factors, new_chunk);
      }
      shared_.key_pipeline.release(key_state_);
      const bool is_last = rebases || flags_.has(StepFlags::kEndsShiftGroup) || ends_chunk();
      exponentiate_under_output(sums);
      const bool may_retry = softmax_.may_be_out_of_range(sums);
      if (cuda::any_lane(is_last || may_retry)) break;
      softmax_.add_sums(sums);
    }

    const bool retries = !rebases && softmax_.is_out_of_range(sums);
    if (retries) {  // Every row has a reference, so this does not depend on the released stage's mask.
      factors = rebase();
      exponentiate<0, kStepKeys>(sums);
    }
    softmax_.add_sums(sums);
    if (rebases || retries) output_.scale_rows(factors.values);
    if (!new_chunk) return;
    store_chunk<Ending::kMidway>(steps_ - 1, new_tile);
    if (new_tile) begin_tile();
  }

  [[nodiscard]] __device__ bool ends_chunk() const { return steps_ % kChunkSteps == 0; }

  /// Overwrites P(n-1) with P(n) in two pieces, as each commit group of P(n-1) V(n-1) completes.
  __device__ void exponentiate_under_output(Sums& sums) {
    ptx::wgmma_wait<1>();
    exponentiate<0, kEarlyKeys>(sums);

    // The next iteration needs this V. ptxas hoists a wgmma wait to the top of its basic block. Waiting for V
    // here ends the basic block, so the early exponentials still overlap the second commit group.
    shared_.value_pipeline.wait(value_state_.next());
    await_output();
    exponentiate<kEarlyKeys, kStepKeys>(sums);
  }

  /// The prologue: the thread block's first step has no previous P V to overlap.
  __device__ __forceinline__ void first_step() {
    shared_.key_pipeline.wait(key_state_);
    ping_pong().wait();
    start_scores();

    await_scores<0>();
    ping_pong().signal();
    apply_masks();
    softmax_.reset();
    rebase();  // This reads the step's mask, which is only valid until its stage is released.
    shared_.key_pipeline.release(key_state_);
    Sums sums;
    exponentiate<0, kStepKeys>(sums);
    softmax_.add_sums(sums);
    shared_.value_pipeline.wait(value_state_);
  }

  /// Issues the last step's P V and stores the last tile.
  __device__ void drain() {
    start_output();

    const cuda::RowFactors normalizers = finish_softmax();
    await_output();
    output_.scale_rows(normalizers.values);
    store_chunk<Ending::kLast>(steps_, true);
  }

  /// Waits for the next work tile, and loads its Q into registers if it fits. Returns false if none is left.
  __device__ bool take_queries() {
    const std::uint32_t work_number = work_count_++;
    auto state = PipelineState<1>::after(work_number);
    if (auto last = PipelineState<1>::after(work_number - 1); !Config::kHoldsQueries && work_number > 0)
      shared_.query_pipeline.release(last);
    shared_.query_pipeline.wait(state);
    if (shared_.work(work_number).ends_work()) return false;
    if constexpr (Config::kHoldsQueries) {
      shared_.queries.load_rows(queries_, first_row());
      shared_.query_pipeline.release(state);
    }
    return true;
  }

  __device__ void start_scores() {
    const auto& keys = shared_.keys[key_state_.stage][list()];
    if constexpr (Config::kHoldsQueries) {
      keys.multiply_by_transpose(scores_, queries_);
    } else {
      ptx::pin(scores_.values);
      keys.multiply_by_transpose(scores_, shared_.queries, warp_ / kGroupWarps * kGroupRows);
    }
  }

  /// Issues O += P V. The caller must have waited for V.
  __device__ void start_output() {
    shared_.values[value_state_.stage][list()].template multiply<kEarlyKeys>(output_, weights_,
                                                                             output_begun_);
    output_begun_ = true;
  }

  template <int kPending>
  __device__ void await_scores() {
    flags_ = {cuda::uniform(shared_.step_infos[key_state_.stage].flags.bits)};
    await<kPending>(scores_);
  }

  __device__ void await_output() {
    await<0>(output_);
    shared_.value_pipeline.release(value_state_);
  }

  __device__ __forceinline__ void apply_masks() {
    if constexpr (Config::kChangesScores) {
      if (flags_.has(StepFlags::kKeyBiases))
        cuda::add_key_biases(scores_, params_.logit_scale, shared_.key_biases[key_state_.stage]);
      if (flags_.has(StepFlags::kChanged)) cuda::change_scores(scores_, params_);
      if (flags_.has(StepFlags::kDense)) add_dense_mask();
    }
    if (flags_.has(StepFlags::kMasked))
      cuda::hide_scores(scores_, &shared_.masks[flags_.mask()][first_row()]);
  }

  /// A wait for P V in this branch would make CUDA 12's ptxas serialise wgmma.
  __device__ __forceinline__ void add_dense_mask() {
    const plan::Tile& tile = shared_.work(work_count_ - 1).tile;
    const StepInfo& info = shared_.step_infos[key_state_.stage];
    const Input& mask = params_.plan.dense_mask;
    const auto block = cuda::DenseBlock::of(mask, tile, first_row(), info.first_key, info.keys);
    cuda::expose_overflow(scores_);
    cuda::add_dense_mask(scores_, mask, block, scratch().slab);
  }

  __device__ cuda::RowFactors rebase() {
    return softmax_.rebase(scores_, params_.scale, [&](int row) {
      if (Config::kChangesScores && flags_.has(StepFlags::kDense)) return false;
      return !flags_.has(StepFlags::kMasked) ||
             shared_.masks[flags_.mask()][first_row() + cuda::warp_row(row)].any();
    });
  }

  /// A new chunk has no O to rescale, and `factors` are then those that normalise the one before.
  __device__ __forceinline__ void rebase_into(cuda::RowFactors& factors, bool new_chunk) {
    const cuda::RowFactors rescale = rebase();
    if (!new_chunk) factors = rescale;
  }

  template <int kBegin, int kEnd>
  __device__ void exponentiate(Sums& sums) {
    softmax_.template exponentiate<kBegin, kEnd>(scores_, params_.scale, weights_, sums);
  }

  /// Saves the finished chunk's row statistics in the warp scratch, and returns 1 / sum for each row of O.
  __device__ cuda::RowFactors finish_softmax() {
    const cuda::RowTotals totals = softmax_.finish();
    softmax_.reset();
    scratch().shared_stats.store(totals.row_stats);
    return totals.normalizers;
  }

  /// `steps` is the number of the tile's steps up to the end of this chunk.
  template <Ending kEnding>
  __device__ __forceinline__ void store_chunk(unsigned steps, bool ends_tile) {
    output_begun_ = false;
    cuda::RowStats row_stats[cuda::kLaneRows];
    scratch().shared_stats.load(row_stats);
    const auto earlier = [&]() -> auto& {
      return partial_in<Config::kChannels>(params_.chunks, static_cast<int>(blockIdx.x), warp_);
    };
    if (cuda::any_lane(steps > kChunkSteps)) earlier().merge_into(output_, row_stats, params_.scale);
    if (!ends_tile) return earlier().store(output_, row_stats);
    store_tile<kEnding>(row_stats);
  }

  template <Ending kEnding>
  __device__ __forceinline__ void store_tile(cuda::RowStats (&row_stats)[cuda::kLaneRows]) {
    const WorkTile& tile = finished_tile();
    if constexpr (Config::kSplitsKeys) {
      if (send_partial(params_, tile, warp_, output_, row_stats)) return;
      if (kEnding == Ending::kLast) merge_partials(params_, tile, warp_, output_, row_stats, params_.scale);
    }
    constexpr cuda::EpilogueConfig kEpilogue{.may_have_rounds = Config::kIsForRounds,
                                             .may_keep_remainders = Config::kChangesScores};
    cuda::epilogue<kEpilogue, Element>(
        params_, params_.scale, {tile, first_row(), params_.value_dim, carry_of(tile), scratch().staging},
        output_, row_stats);
  }

  /// Must come after the previous tile's epilogue, which uses the same warp scratch.
  __device__ void begin_tile() {
    steps_ = 1;
    if constexpr (Config::kIsForRounds) carry_of(shared_.work(work_count_ - 1)).fetch_rows();
  }

  [[nodiscard]] __device__ cuda::Carry<Config::kChannels> carry_of(const WorkTile& work) const {
    return {params_.round, std::int64_t{params_.plan.index_of(work.tile)} * kMathWarps + warp_,
            scratch().shared_stats};
  }

  [[nodiscard]] __device__ int list() const { return Config::kLists > 1 ? warp_ / kGroupWarps : 0; }
  [[nodiscard]] __device__ PingPong ping_pong() const { return PingPong(warp_ / kGroupWarps); }
  [[nodiscard]] __device__ auto& scratch() const { return shared_.warp_scratch[warp_]; }

  /// A tile is stored only after the next work tile, or the end marker, has been taken.
  [[nodiscard]] __device__ const WorkTile& finished_tile() const { return shared_.work(work_count_ - 2); }

  /// At head dim 256, `fresh` keeps the compiler from hoisting addresses derived from this, which would
  /// spill.
  [[nodiscard]] __device__ int first_row() const {
    return (Config::kHoldsQueries ? warp_ : ptx::fresh(warp_)) * kWarpRows;
  }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  PipelineState<Config::kKeyStages> key_state_;
  PipelineState<Config::kValueStages> value_state_;
  StepFlags flags_;  ///< Of the latest step.
  std::uint32_t work_count_ = 0;
  unsigned steps_ = 0;         ///< Counts the current tile's steps, including the latest.
  bool output_begun_ = false;  ///< If not, the next product overwrites `output_`.

  cuda::Operand<Element, Config::kChannels> queries_;
  cuda::Accumulator<kStepKeys> scores_;
  cuda::Operand<Element, kStepKeys> weights_;
  cuda::Accumulator<Config::kChannels> output_{};  ///< If uninitialised, CUDA 12's ptxas serialises wgmma.
  cuda::Softmax<Element> softmax_;
};

}  // namespace braid::sm90::forward
