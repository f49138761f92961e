// The backward pass of attention. The pre-pass recomputes the transformed Q and K, the back end computes dQ,
// dK and dV, and dQ and dK are then backpropagated through RoPE and the norm.
#include <utility>
#include <vector>

#include "base/message.h"
#include "core/align_pieces.h"
#include "core/attention.h"
#include "core/lower.h"
#include "core/postpass.h"
#include "core/prepass.h"
#include "core/workspace.h"
#include "ir/backward.h"

namespace braid {
namespace {

class BackwardPass {
 public:
  BackwardPass(Backend& backend, const Problem& problem, const AttentionGradients& gradients,
               const Round& round)
      : backend_(backend), job_{.deterministic = gradients.deterministic} {
    const auto [forward, key_transforms, sparsity] = lower_problem(problem);
    job_.forward = forward;
    job_.forward.round = round;
    key_transforms_ = key_transforms;
    if (gradients.queries.size() != problem.queries.size() || gradients.keys.size() != problem.keys.size()) {
      throw InvalidArgument(message("gradients: has ", gradients.queries.size(), " query pieces and ",
                                    gradients.keys.size(), " key pieces; expected ", problem.queries.size(),
                                    " and ", problem.keys.size(), ", like the problem"));
    }
    for (int index = 0; index < std::ssize(problem.queries); ++index)
      lower_queries(index, problem.queries[index], gradients.queries[index]);
    for (int index = 0; index < std::ssize(problem.keys); ++index)
      lower_keys(index, problem.keys[index], gradients.keys[index]);
    if (const auto& mask = gradients.dense_mask) {
      job_.mask_gradient = lower_mask_gradient(*mask, problem, job_);
      mask_bytes_ = sizeof(float) * extent_of(*mask).elements();
    }
  }

  void run() {
    const Round& round = job_.forward.round;
    const Signature& signature = job_.forward.signature;
    const std::vector<ValueCheck> checks = value_checks(job_.forward);
    backend_.check_before(checks);
    job_.query_sums = reserve(DType::kFloat32, padded_channels(backend_, signature.head_dim), round.carry);
    if (job_.mask_gradient.present()) backend_.clear(job_.mask_gradient.data, mask_bytes_);
    Postpass postpass = divert_gradients();
    transform_inputs();

    // The forward pass may rotate Q instead, but here a tile holds keys, so the shift is applied to K.
    apply_shifts(backend_, job_.forward);
    if (job_.forward.is_additive() && job_.query_sums.present()) refine_lses();
    align_pieces(job_);
    if (signature.samples > 0 && signature.key_heads > 0) backend_.attend_backward(job_);
    if (!checks.empty()) backend_.check_after(checks, kernel_results());
    postpass.run();

    int first_row = 0;
    for (RewriteBackward& piece : queries_) {
      piece.target_gradient = job_.query_sums.as_input().from_row(first_row);
      first_row += piece.extent.rows;
    }
    std::vector<RewriteBackward> jobs;
    if (round.is_last) jobs = queries_;
    jobs.insert(jobs.end(), keys_.begin(), keys_.end());
    backend_.rewrite_backward(jobs);
  }

 private:
  void lower_queries(int index, const QueryPiece& piece, const QueryGradients& gradients) {
    const Owner owner{"stream", index};
    const QueryOperand& operand = job_.forward.queries[index];
    if (!piece.lse) throw InvalidArgument(message("lse of ", owner, ": is missing; its gradient needs it"));
    check_matches(gradients.out, {"gradient of out", owner}, piece.out);
    if (gradients.lse) check_lse(*gradients.lse, {"gradient of lse", owner}, operand.extent);
    job_.results.push_back({strided(gradients.out), gradients.lse ? strided_lse(*gradients.lse) : Input{}});
    queries_.push_back(lower_rewrite_backward(piece.q, piece.transform, operand.transform, gradients.q,
                                              gradients.norm, {"gradient of q", owner}));
    queries_.back().factor = job_.forward.scale;
  }

  void lower_keys(int index, const KeyPiece& piece, const std::optional<KeyGradients>& gradients) {
    KeyValueGradients& targets = job_.keys.emplace_back();
    if (!gradients) return;
    const Owner owner{"key piece", index};
    const KeyOperand& operand = job_.forward.keys[index];
    RewriteBackward back = lower_rewrite_backward(piece.k, piece.transform, key_transforms_[index],
                                                  gradients->k, gradients->norm, {"gradient of k", owner});
    check_matches(gradients->v, {"gradient of v", owner}, piece.v);
    targets = {strided(gradients->k), strided(gradients->v)};

    back.target_gradient = targets.k.as_input();
    if (!operand.shift.is_identity()) {
      keys_.push_back({.extent = back.extent,
                       .source = back.source,
                       .transform = operand.shift,
                       .target_gradient = back.target_gradient,
                       .source_gradient = targets.k});
    }
    if (!back.transform.is_identity()) keys_.push_back(back);
  }

  /// All other gradients derive from these, so a NaN here reaches them too.
  [[nodiscard]] std::vector<CheckedResult> kernel_results() const {
    const Signature& signature = job_.forward.signature;
    const Extent queries{signature.samples, total_rows(job_.forward.queries), signature.heads,
                         signature.head_dim};
    std::vector<CheckedResult> results{{job_.query_sums, queries}};
    for (std::size_t index = 0; index < job_.keys.size(); ++index) {
      if (!job_.keys[index].k.present()) continue;
      const Extent& extent = job_.forward.keys[index].extent;
      results.push_back({job_.keys[index].k, extent});
      results.push_back({job_.keys[index].v, signature.of_values(extent)});
    }
    return results;
  }

  Postpass divert_gradients() {
    Postpass postpass(backend_);
    for (std::size_t index = 0; index < job_.keys.size(); ++index) {
      const Extent& extent = job_.forward.keys[index].extent;
      postpass.consider(job_.keys[index].k, extent);
      postpass.consider(job_.keys[index].v, job_.forward.signature.of_values(extent));
    }
    postpass.divert();
    return postpass;
  }

  /// Where possible, the transformed Q and K are stored in the buffers of dQ and dK, to save memory.
  void transform_inputs() {
    const Signature& signature = job_.forward.signature;
    Prepass prepass(backend_);
    for (std::size_t index = 0; index < queries_.size(); ++index) {
      QueryOperand& piece = job_.forward.queries[index];
      const Output& gradient = queries_[index].source_gradient;
      prepass.consider(piece.q, piece.extent, std::exchange(piece.transform, {}),
                       gradient.dtype == working_dtype() ? gradient : Output{.dtype = working_dtype()});
      prepass.consider(piece.out, signature.of_values(piece.extent));
      prepass.consider(job_.results[index].out, signature.of_values(piece.extent));
    }
    for (std::size_t index = 0; index < job_.keys.size(); ++index) {
      KeyOperand& piece = job_.forward.keys[index];
      const Output& gradient = job_.keys[index].k;
      const bool has_room = gradient.present() && !backend_.rereads_keys(signature);
      if (!lacks_only_shift(piece, key_transforms_[index])) {
        prepass.consider(piece.k, piece.extent, key_transforms_[index],
                         has_room ? gradient : Output{.dtype = piece.k.dtype});
      }
      prepass.consider(piece.v, signature.of_values(piece.extent));
    }
    prepass.run();
  }

  /// With a huge bias, as when all keys are masked with finfo.min, max + log(sum) rounds to max in fp32. So
  /// the forward pass runs again for the queries with a large LSE, and keeps its remainder. Its output is
  /// unused, and goes to the dQ accumulator if it fits.
  void refine_lses() {
    Forward again = job_.forward;
    again.keeps_remainders = true;
    const DType dtype = again.signature.dtype;
    const std::int64_t channels = padded_channels(backend_, again.signature.value_dim);
    const bool fits = channels * size_of(dtype) <= job_.query_sums.row_stride * size_of(DType::kFloat32);
    Output outs = reserve(dtype, channels, fits ? job_.query_sums.data : nullptr);
    Output lses = reserve(DType::kFloat32, 2);
    Output masks = reserve(DType::kBool, 1);
    for (std::size_t index = 0; index < again.queries.size(); ++index) {
      QueryOperand& piece = again.queries[index];
      const auto take = [&](Output& all) { return std::exchange(all, all.from_row(piece.extent.rows)); };
      const Output mask = take(masks);
      backend_.find_large_lses({piece.extent, piece.lse.as_input(), mask});
      piece.mask = mask.as_input();
      piece.out = take(outs);
      piece.lse = take(lses);
      job_.results[index].refined_lses = piece.lse.as_input();
    }
    backend_.attend(again);
  }

  /// A contiguous [B,H,S,channels] tensor over all queries, in `memory` or, if that is null, in new scratch
  /// memory. It is absent if it would be empty.
  Output reserve(DType dtype, std::int64_t channels, void* memory = nullptr) {
    const Signature& signature = job_.forward.signature;
    const std::int64_t head_stride = total_rows(job_.forward.queries) * channels;
    const std::size_t bytes = head_stride * signature.heads * signature.samples * size_of(dtype);
    if (bytes == 0) return {};
    if (memory == nullptr) memory = backend_.memory().allocate(bytes);
    return {memory, dtype, signature.heads * head_stride, channels, head_stride, 1};
  }

  [[nodiscard]] DType working_dtype() const { return backend_.working_dtype(job_.forward.signature.dtype); }

  Backend& backend_;
  Backward job_;
  std::size_t mask_bytes_ = 0;  ///< Of the mask's gradient.
  std::vector<RowTransform> key_transforms_;
  std::vector<RewriteBackward> queries_;
  std::vector<RewriteBackward> keys_;  ///< For each piece, its shift and then its transform, if it has them.
};

}  // namespace

void attention_backward_on(Backend& backend, const Problem& problem, const AttentionGradients& gradients,
                           const Round& round) {
  check_differentiable(problem);
  BackwardPass(backend, problem, gradients, round).run();
}

std::size_t query_sums_bytes(const Backend& backend, const Extent& queries) {
  return sizeof(float) * queries.positions() * queries.heads * padded_channels(backend, queries.channels);
}

}  // namespace braid
