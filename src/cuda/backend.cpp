#include "cuda/backend.h"

#include <cmath>
#include <sstream>

#include "base/message.h"
#include "cuda/attention/backward/params.h"
#include "cuda/attention/forward/params.h"
#include "cuda/norm_rope/norm_rope.h"
#include "cuda/quant/params.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/rowwise/verify.h"
#include "cuda/runtime/queue.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm90/attention.h"
#include "cuda/sparse/sparse.h"
#include "cuda/tile/tiling.h"
#include "plan/planner.h"

namespace braid::cuda {
namespace {

/// If false, the sm90 launchers are not linked in.
constexpr bool kBuiltForHopper = BRAID_HOPPER != 0;

Target target_of(const Gpu& gpu) {
  const ForcedKernels forced = forced_kernels();
  const bool has_wgmma = forced == ForcedKernels::kNone && kBuiltForHopper && gpu.capability == 90;
  return {has_wgmma ? Isa::kWgmma : Isa::kMma,
          forced == ForcedKernels::kGeforce ? kGeforceSharedKb : gpu.shared_kb};
}

Pass forward_pass(const Signature& signature) {
  return signature.precision == Precision::kEightBit ? Pass::kEightBit : Pass::kForward;
}

int features_of(const Forward& problem) {
  return (problem.has_bias() || scales_first(problem) ? kBias : 0) | (problem.softcap > 0 ? kSoftcap : 0) |
         (problem.round.is_only() ? 0 : kCarry) |
         (problem.blocks && problem.blocks->has_small_blocks() ? kSmallBlocks : 0) |
         (problem.has_tangents ? kTangents : 0);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Context& context) : queue_(context), target_(target_of(queue_.gpu())) {
    require_code(queue_.gpu(), context.device.index, BRAID_ARCHITECTURES);
  }

  [[nodiscard]] std::string describe(Pass pass, const Signature& signature) const override {
    const KernelSpec& kernel = choose(pass, signature);
    const bool is_backward = pass == Pass::kBackward;
    return message(kernel.isa == Isa::kWgmma ? "sm_90a wgmma" : "sm_80 mma.sync", ", tiles of ",
                   is_backward ? kernel.step_rows : kernel.tile_rows, " queries x ",
                   is_backward ? kernel.tile_rows : kernel.step_rows, " keys x ", kernel.channels,
                   " channels", kernel.warps > 0 ? message(", ", kernel.warps, " warps") : "");
  }

  /// Fitted on an H200, where narrower heads gain half as much on a pair, and on mma.sync little. Those of a
  /// GeForce card are estimated from its rates, since it runs 16 bits with fp32 sums at half speed.
  [[nodiscard]] std::optional<EightBitCosts> eight_bit_costs(const Signature& signature) const override {
    const bool is_wide = signature.widest_dim() > 96;
    const double factor = is_wide ? 1 : 2;
    if (target_.newest == Isa::kWgmma) return EightBitCosts{1.3e8 * factor, 1600 * factor, 1400 * factor};
    if (target_.shared_kb <= kGeforceSharedKb) return EightBitCosts{6e7 * factor, 600 * factor, 700 * factor};
    return EightBitCosts{is_wide ? 4e8 : HUGE_VAL, 5000, 5000};
  }

  [[nodiscard]] bool addresses_directly(const Input& tensor) const override { return is_aligned(tensor, 16); }
  [[nodiscard]] int channel_multiple() const override { return kChannelMultiple; }
  [[nodiscard]] bool prepares_queries(const Signature& signature) const override {
    return cuda::prepares_queries(signature);
  }
  [[nodiscard]] bool rereads_keys(const Signature& signature) const override {
    return signature.widest_dim() > choose(Pass::kBackward, signature).gradient_channels();
  }
  [[nodiscard]] DType working_dtype(DType dtype) const override { return dtype; }

  [[nodiscard]] std::size_t carry_bytes(const Signature& signature, int rows) const override {
    const KernelSpec& kernel = choose(forward_pass(signature), signature, kCarry);
    const std::size_t row_bytes =
        kernel.pass == Pass::kEightBit
            ? carried_row_bytes(kMaxEightBitHeadDim)
            : kernel.carried_bytes() * ceil_div(signature.value_dim, kernel.channels);
    return row_bytes * round_up(rows, kernel.tile_rows) * signature.heads * signature.samples;
  }

  [[nodiscard]] std::size_t key_copy_bytes(const Signature& signature, int queries) const override {
    if (signature.precision == Precision::kEightBit) return quant::kBlockBytes / quant::kBlockKeys;
    if (target_.newest != Isa::kWgmma) return 0;
    const int copies = int{sm90::may_realign(signature.head_dim, queries)} +
                       int{sm90::may_realign(signature.value_dim, queries)};
    return std::size_t{1} * copies * sm90::kRealignedChannels * size_of(signature.dtype);
  }

  Memory& memory() override { return queue_; }
  void clear(void* memory, std::size_t bytes) override { queue_.clear(memory, bytes); }

  void attend(const Forward& problem) override {
    const KernelSpec& kernel =
        choose(forward_pass(problem.signature), problem.signature, features_of(problem));
    const bool is_exact = kernel.pass == Pass::kForward;
    if constexpr (kBuiltForHopper) {
      if (kernel.isa == Isa::kWgmma && problem.has_tangents)
        return sm90::tangent::run(kernel, problem, queue_);
      if (kernel.isa == Isa::kWgmma)
        return (is_exact ? sm90::forward::run : sm90::eight_bit::run)(kernel, problem, queue_);
    }
    if (problem.has_tangents) return sm80::tangent::run(kernel, problem, queue_);
    (is_exact ? sm80::forward::run : sm80::eight_bit::run)(kernel, problem, queue_);
  }

  void find_large_lses(const LargeLseScan& job) override { cuda::find_large_lses(job, queue_); }

  void attend_backward(const Backward& problem) override {
    const Signature& signature = problem.forward.signature;
    const int features = features_of(problem.forward);

    // This goes first, since dK may overwrite K.
    if (problem.mask_gradient.present())
      sm80::backward::add_mask_gradient(choose(Pass::kBackward, signature, features | kMaskGradient), problem,
                                        queue_);

    const KernelSpec& kernel = choose(Pass::kBackward, signature, features);
    if constexpr (kBuiltForHopper) {
      if (const KernelSpec* const pair = choose_two_passes(problem))
        return sm90::two_pass::run(*pair, problem, queue_);
      if (kernel.isa == Isa::kWgmma) return sm90::backward::run(kernel, problem, queue_);
    }
    sm80::backward::run(kernel, problem, queue_);
  }

  void regroup(const sparse::Sample& sample) override { cuda::regroup(sample, queue_); }
  void weigh_blocks(const sparse::Sample& sample) override { cuda::weigh_blocks(sample, queue_); }
  void find_threshold(const sparse::Sample& sample) override { cuda::find_threshold(sample, queue_); }
  void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch) override {
    cuda::summarize(sample, batch, queue_);
  }
  void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch) override {
    cuda::fit_summaries(sample, batch, queue_);
  }
  void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch) override {
    cuda::combine(sample, batch, queue_);
  }

  void check_before(std::span<const ValueCheck> /*checks*/) override {}
  void check_after(std::span<const ValueCheck> checks, std::span<const CheckedResult> results) override {
    check_values(checks, results, queue_);
  }

  void digest(std::span<const Digest> jobs) override { cuda::digest(jobs, queue_); }
  void rewrite(std::span<const Rewrite> jobs) override { cuda::rewrite(jobs, queue_); }
  void merge(const Merge& job) override { cuda::merge(job, queue_); }
  void modulate(std::span<const Modulation> chain) override { cuda::modulate(chain, queue_); }
  void activate(const Activate& job) override { cuda::activate(job, queue_); }

  void pack(std::span<const PackJob> jobs) override { cuda::pack(jobs, queue_); }
  void unpack(std::span<const PackJob> jobs) override { cuda::unpack(jobs, queue_); }

  void rewrite_backward(std::span<const RewriteBackward> jobs) override {
    cuda::rewrite_backward(jobs, queue_);
  }
  void merge_backward(const MergeBackward& job) override { cuda::merge_backward(job, queue_); }
  void modulate_backward(const ModulationBackward& job) override { cuda::modulate_backward(job, queue_); }

 private:
  /// A kernel always exists, since the core has already refused any 8-bit problem that has none.
  [[nodiscard]] const KernelSpec& choose(Pass pass, const Signature& signature,
                                         int features = kNoFeatures) const {
    return *choose_kernel(target_, pass, signature, features);
  }

  /// Null if one pass is to run. In a fixed order and under an uneven mask, its tiles would wait so long
  /// for their turns to add to dQ that it is faster to compute the scores twice.
  [[nodiscard]] const KernelSpec* choose_two_passes(const Backward& problem) const {
    const Forward& forward = problem.forward;
    if (!problem.deterministic || !plan::is_uneven(forward)) return nullptr;
    return choose_kernel(target_, Pass::kBackward, forward.signature, features_of(forward) | kTwoPasses);
  }

  Queue queue_;
  Target target_;
};

}  // namespace

std::vector<std::string> built_architectures() {
  std::vector<std::string> names;
  std::istringstream list(BRAID_ARCHITECTURES);
  for (std::string name; std::getline(list, name, ',');)
    names.push_back(name == "ptx" ? name : message("sm_", name, name == "90" ? "a" : ""));
  return names;
}

std::unique_ptr<Backend> open_backend(const Context& context) {
  return std::make_unique<CudaBackend>(context);
}

}  // namespace braid::cuda
