// The mainloop of the kernel for an additive mask's gradient, which is dS = P * (dP - delta) itself.
//
// It makes only S and dP, so the other gradients can come from the fastest kernel that fits the problem.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/sm80/backward/tile_loader.cuh"

namespace braid::sm80::backward {

template <typename Config>
class MaskGradientMainloop : TileLoader<Config> {
 public:
  __device__ MaskGradientMainloop(const MaskGradientParams& params, Shared<Config>& shared)
      : Loader(params, shared), target_(params.mask_gradient) {}

  __device__ __forceinline__ void run() {
    for (; Loader::take_tile(); __syncthreads()) {
      if (cuda::any_lane(work().live.any())) Loader::for_each_head([&](int head) { run_steps(head); });
    }
  }

 private:
  using Loader = TileLoader<Config>;
  using Loader::params_, Loader::shared_, Loader::work;
  using typename Loader::Scores, typename Loader::SoftmaxBackward;

  __device__ __forceinline__ void run_steps(int head) {
    for (int slot = 0; shared_.shared_iterator.step(slot).exists(); slot ^= 1) step(slot, head);
  }

  __device__ __forceinline__ void step(int slot, int head) {
    const Step& step = shared_.shared_iterator.step(slot);
    await_fetches();
    if (Loader::warp() == 0) shared_.shared_iterator.post(slot ^ 1);

    Scores scores{};
    Scores gradients{};
    Loader::sum_over_slices(scores, gradients, slot);

    // The mask is added after the cap, so the cap's derivative is no factor of its gradient.
    if (params_.softcap.present())
      scores.for_each([&](float& score, int /*row*/, int /*index*/) { params_.softcap.apply(score); });
    SoftmaxBackward::differentiate(gradients, Loader::compute_weights(scores, slot, head),
                                   Loader::terms(slot));
    clear_hidden(gradients, scores, step);

    __syncthreads();
    Loader::fetch_step(slot ^ 1, Loader::first_slice());
    const QueryTerms terms = Loader::read_terms(slot ^ 1, head);
    add_to_target(gradients, {work().tile.sample, step.first, head});
    Loader::post_terms(terms, slot ^ 1);
  }

  /// A hidden pair has no gradient, even if its dP is NaN. That includes those beyond the tile and the step.
  __device__ __forceinline__ void clear_hidden(Scores& gradients, const Scores& weights,
                                               const Step& step) const {
    const std::uint64_t queries =
        (std::uint64_t{step.seen.words[1]} << plan::kWordBits | step.seen.words[0]) >> Scores::first_column();
    const bool live[] = {work().live.has(own_key(0)), work().live.has(own_key(1))};
    gradients.for_each([&](float& gradient, int row, int index) {
      const bool is_seen = (queries >> Scores::column_offset(index) & 1) != 0;
      if (!live[row] || !is_seen || weights.at(row, index) == 0) gradient = 0;
    });
  }

  /// Under a mask that all queries share, a key's sum always comes from the same thread, so its order is
  /// fixed.
  __device__ __forceinline__ void add_to_target(const Scores& gradients, Site first_query) const {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      float* const first = target_.at<float>(first_query) + Scores::first_column() * target_.row_stride +
                           (work().tile.first_query + own_key(row)) * target_.channel_stride;
      if (target_.row_stride == 0) {
        float sum = 0;
#pragma unroll
        for (int index = 0; index < Scores::kPerRow; ++index) sum += gradients.at(row, index);
        sum = cuda::lane_sum<cuda::kQuadLanes>(sum);
        if (Scores::first_column() == 0) add_unless_zero(first, sum);
        continue;
      }
#pragma unroll
      for (int index = 0; index < Scores::kPerRow; ++index)
        add_unless_zero(first + Scores::column_offset(index) * target_.row_stride, gradients.at(row, index));
    }
  }

  /// This keeps the additions within the tensor, as `clear_hidden` has zeroed all others.
  __device__ static void add_unless_zero(float* sum, float more) {
    if (more != 0) ptx::add_to_global(sum, more);
  }

  [[nodiscard]] __device__ int own_key(int row) const { return Loader::first_row() + cuda::warp_row(row); }

  const Output& target_;
};

}  // namespace braid::sm80::backward
