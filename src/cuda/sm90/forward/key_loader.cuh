// The producer warp for K and V. It iterates over the plan, and sends each step to the consumer warps.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/forward/shared.cuh"

namespace braid::sm90::forward {

/// `Params` is QueryParams with a table of `keys`.
template <typename Config, typename Params = Params>
class KeyLoader {
 public:
  __device__ KeyLoader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    if (params_.keys.is_uploaded()) acquire_maps();
    prefetch_maps(0);
    for_each_work_tile(params_, shared_, [&](const WorkTile& work, auto iterator) {
      if constexpr (Config::kLists > 1) {
        send_both_lists(work, iterator);
      } else {
        if (iterator.done()) send_empty_step(work);
        while (!iterator.done()) send_run(work, iterator);
      }
    });
  }

 private:
  static constexpr int kStepKeys = Config::kStepKeys;

  [[nodiscard]] __device__ bool has_key_biases() const {
    return Config::kChangesScores && params_.has_key_biases();
  }

  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.keys.size(); ++piece) {
      ptx::acquire_tensor_map(params_.keys[piece].k);
      ptx::acquire_tensor_map(params_.keys[piece].v);
    }
  }

  __device__ void prefetch_maps(int piece) const {
    ptx::prefetch_tensor_map(params_.keys[cuda::uniform(piece)].k);
    ptx::prefetch_tensor_map(params_.keys[cuda::uniform(piece)].v);
  }

  /// Masks and the next run of steps are computed before a stage is free, in otherwise idle time.
  template <typename Iterator>
  __device__ void send_run(const WorkTile& work, Iterator& iterator) {
    const plan::StepRun run = iterator.run();
    StepInfo info{.flags = {params_.changes_scores() ? StepFlags::kChanged : 0U},
                  .first_key = run.first_key,
                  .keys = min(run.keys.size(), kStepKeys)};
    if (run.dense) info.flags.bits |= StepFlags::kDense;
    if (has_key_biases()) info.flags = {StepFlags::kKeyBiases};
    plan::Bits unseen{};
    if (cuda::any_lane(run.hides || info.keys < kStepKeys))
      unseen = plan::Bits::first(info.keys) - iterator.build_masks(take_mask(info));
    __syncwarp();
    cuda::follow_previous_kernel();

    if (params_.keys.is_uploaded()) prefetch_maps(min(run.keys.piece + 1, params_.keys.size() - 1));

    // This loop sends nearly all steps. Each instruction in it takes an issue slot from the consumer warps.
    const KeySource& source = params_.keys[cuda::uniform(run.keys.piece)];
    Site site{cuda::uniform(work.tile.sample), cuda::uniform(run.keys.begin), cuda::uniform(work.key_head)};
#pragma unroll 1
    for (const int last = cuda::uniform(run.keys.end - kStepKeys); site.row < last; site.row += kStepKeys) {
      fetch_keys(work, source, site, info);
      fetch_values(source, site, shared_.value_pipeline.acquire(value_state_));
      value_state_.advance();
    }

    iterator.move_past(run);
    if (iterator.done()) info.flags.bits |= end_flags(work);

    // 0 * NaN is NaN, so rows of V that no query sees are zeroed before the consumer warps read them. TMA
    // itself zero-fills rows beyond the end of the piece.
    const bool clears = cuda::any_lane(unseen.any());
    fetch_keys(work, source, site, info);
    ptx::Barrier& values_full = shared_.value_pipeline.acquire(value_state_);
    fetch_values(source, site, clears ? shared_.values_landed : values_full);
    if (clears) {
      await_landed_values();
      shared_.values[value_state_.stage][0].clear_rows(unseen);
      arrive_as_warp(values_full);
    }
    value_state_.advance();
  }

  /// Each half of the warp has the iterator of one consumer warpgroup. A list that has ended gets fully
  /// masked steps that lie outside the tensor, which TMA fills with zeros.
  __device__ void send_both_lists(const WorkTile& work, BlockIterator<Config>& iterator) {
    for (bool is_last = false; !is_last;) {
      plan::StepRun step{.keys = {iterator.state().piece, -kStepKeys, -kStepKeys}};
      if (!iterator.done()) step = iterator.run();
      step.keys.end = min(step.keys.end, step.keys.begin + kStepKeys);

      StepInfo info{};
      plan::Bits unseen{};
      if (cuda::any_lane(step.hides || step.keys.size() < kStepKeys)) {
        plan::Bits* const rows = take_mask(info) + HalfWarp::list() * kGroupRows;
        unseen = plan::Bits::first(step.keys.size()) - iterator.build_masks(rows);
      }
      if (!iterator.done()) iterator.move_past(step);
      __syncwarp();
      is_last = !cuda::any_lane(!iterator.done());
      if (is_last) info.flags.bits |= end_flags(work);
      send_both_steps(work, step.keys, info, unseen);
    }
  }

  /// `keys` and `unseen` differ between the halves of the warp.
  __device__ void send_both_steps(const WorkTile& work, const plan::Span& keys, const StepInfo& info,
                                  const plan::Bits& unseen) {
    const auto fetch_both = [&](auto& tiles, CUtensorMap KeySource::* map, ptx::Barrier& landed) {
      if (ptx::elect_one()) landed.arrive_expecting(sizeof(tiles));
#pragma unroll
      for (int list = 0; list < Config::kLists; ++list) {
        const KeySource& source = params_.keys[HalfWarp::from(list, keys.piece)];
        const Site site{work.tile.sample, HalfWarp::from(list, keys.begin), work.key_head};
        if (ptx::elect_one()) tiles[list].fetch(source.*map, site, landed);
      }
    };
    ptx::Barrier& keys_full = shared_.key_pipeline.acquire(key_state_);
    if (ptx::elect_one()) shared_.step_infos[key_state_.stage] = info;
    fetch_both(shared_.keys[key_state_.stage], &KeySource::k, keys_full);
    key_state_.advance();

    auto& values = shared_.values[value_state_.stage];
    const bool clears = cuda::any_lane(unseen.any());
    ptx::Barrier& values_full = shared_.value_pipeline.acquire(value_state_);
    fetch_both(values, &KeySource::v, clears ? shared_.values_landed : values_full);
    if (clears) {
      await_landed_values();
#pragma unroll 1
      for (int list = 0; list < Config::kLists; ++list)
        values[list].clear_rows(
            {{HalfWarp::from(list, unseen.words[0]), HalfWarp::from(list, unseen.words[1])}});
      arrive_as_warp(values_full);
    }
    value_state_.advance();
  }

  __device__ void await_landed_values() {
    shared_.values_landed.wait(landed_phase_);
    landed_phase_ ^= 1;
  }

  __device__ void fetch_keys(const WorkTile& work, const KeySource& source, Site site, const StepInfo& info) {
    ptx::Barrier& full = shared_.key_pipeline.acquire(key_state_);
    if (ptx::elect_one()) {
      shared_.step_infos[key_state_.stage] = info;
      if (has_key_biases()) {
        const Input& mask = params_.plan.dense_mask;
        const float* const biases = mask.at<float>({site.sample, 0, work.tile.head});
        const int bytes = info.keys * int{sizeof(float)};
        full.expect(bytes);
        ptx::tma_load(shared_.key_biases[key_state_.stage], biases + site.row, bytes, full);
      }
      load_tile<Config>(shared_.keys[key_state_.stage][0], source.k, site, full, params_);
    }
    key_state_.advance();
  }

  __device__ void fetch_values(const KeySource& source, Site site, ptx::Barrier& landed) {
    if (ptx::elect_one())
      load_tile<Config>(shared_.values[value_state_.stage][0], source.v, site, landed, params_);
  }

  /// A shift group with no keys gets one fully masked step, so that a tile with no keys yields O = 0 and
  /// LSE = -inf like any empty row. The stale K in the stage is harmless, as its scores are replaced.
  __device__ void send_empty_step(const WorkTile& work) {
    StepInfo info{.flags = {end_flags(work)}};
    auto& rows = take_mask(info);
    for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize) rows[row] = {};
    ptx::Barrier& values_full = shared_.value_pipeline.acquire(value_state_);
    ptx::Barrier& keys_full = shared_.key_pipeline.acquire(key_state_);
    if (ptx::elect_one()) shared_.step_infos[key_state_.stage] = info;
    shared_.values[value_state_.stage][0].clear_rows(plan::Bits::first(kStepKeys));
    arrive_as_warp(keys_full);
    arrive_as_warp(values_full);
    key_state_.advance();
    value_state_.advance();
  }

  /// Takes the next mask buffer. There is one more than K has stages, so the consumers are done with it.
  __device__ auto& take_mask(StepInfo& info) {
    info.flags.bits |= StepFlags::kMasked | mask_state_.stage << StepFlags::kMaskShift;
    mask_state_.advance();
    return shared_.masks[info.flags.mask()];
  }

  [[nodiscard]] __device__ std::uint32_t end_flags(const WorkTile& work) const {
    return StepFlags::kEndsShiftGroup |
           (work.shift_group + 1 == params_.plan.shift_groups.size() ? StepFlags::kEndsTile : 0U);
  }

  const Params& params_;
  Shared<Config>& shared_;
  PipelineState<Config::kKeyStages> key_state_;
  PipelineState<Config::kValueStages> value_state_;
  PipelineState<Shared<Config>::kMasks> mask_state_;
  std::uint32_t landed_phase_ = 0;
};

}  // namespace braid::sm90::forward
