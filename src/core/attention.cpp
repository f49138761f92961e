#include "core/attention.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "common/message.h"
#include "core/lower.h"

namespace braid {
namespace {

/// Rewrites the tensors that the attention kernel cannot use as they are: keys that need a norm or RoPE, and
/// anything in a layout that the back end cannot address. Those that are not kept share one workspace.
class Prepass {
 public:
  explicit Prepass(Backend& backend) : backend_(backend) {}

  /// If `tensor` has to be rewritten, `run` points it at the result.
  void consider(Input& tensor, const Extent& extent, const RowTransform& transform = {}) {
    if (!transform.is_identity() || !backend_.addresses_directly(tensor)) add(tensor, extent, transform, {});
  }

  /// Rewrites `tensor` in any case: to `target`, or if that is absent, to the workspace.
  void add(Input& tensor, const Extent& extent, const RowTransform& transform, const Output& target) {
    if (extent.elements() == 0) return;
    jobs_.push_back({extent, tensor, transform, target});
    tensors_.push_back(&tensor);
  }

  void run() {
    if (jobs_.empty()) return;
    std::size_t total = 0;
    for (const Rewrite& job : jobs_) total += workspace_bytes(job);
    auto* next = static_cast<std::byte*>(total > 0 ? backend_.allocate(total) : nullptr);
    for (std::size_t index = 0; index < jobs_.size(); ++index) {
      Rewrite& job = jobs_[index];
      if (const std::size_t bytes = workspace_bytes(job); bytes > 0) {
        const auto [samples, rows, heads, channels] = job.extent;
        job.target =
            strided(MutableView::contiguous(next, job.source.dtype, {samples, rows, heads, channels}));
        next += bytes;
      }
      *tensors_[index] = job.target.as_input();
    }
    backend_.rewrite(jobs_);
  }

 private:
  static std::size_t workspace_bytes(const Rewrite& job) {
    return job.target.present() ? 0 : job.extent.elements() * size_of(job.source.dtype);
  }

  Backend& backend_;
  std::vector<Rewrite> jobs_;
  std::vector<Input*> tensors_;
};

void check_outputs(const Backend& backend, const Problem& problem) {
  const auto check = [&](const TensorView& out, const Argument& argument) {
    if (extent_of(out).elements() > 0 && !backend.addresses_directly(strided(out))) {
      throw InvalidArgument(
          message(argument, ": needs unit stride in D and 16-byte alignment on this device"));
    }
  };
  for (int index = 0; index < std::ssize(problem.queries); ++index) {
    check(problem.queries[index].out, {"out", {"stream", index}});
  }
  for (int index = 0; index < std::ssize(problem.keys); ++index) {
    if (const auto& kept = problem.keys[index].kept) {
      check(kept->k, {"kept k", {"key piece", index}});
      check(kept->v, {"kept v", {"key piece", index}});
    }
  }
}

}  // namespace

void attention_on(Backend& backend, const Problem& problem) {
  auto [forward, key_transforms] = lower_problem(problem);
  backend.require_support(forward.signature);
  check_outputs(backend, problem);
  const bool has_queries = std::ranges::any_of(
      forward.queries, [](const QueryOperand& piece) { return piece.extent.elements() > 0; });

  Prepass prepass(backend);
  for (QueryOperand& piece : forward.queries) prepass.consider(piece.q, piece.extent);
  for (std::size_t index = 0; index < forward.keys.size(); ++index) {
    KeyOperand& piece = forward.keys[index];
    if (const auto& kept = problem.keys[index].kept) {
      prepass.add(piece.k, piece.extent, key_transforms[index], strided(kept->k));
      prepass.add(piece.v, piece.extent, {}, strided(kept->v));
    } else if (has_queries) {
      prepass.consider(piece.k, piece.extent, key_transforms[index]);
      prepass.consider(piece.v, piece.extent);
    }
  }
  prepass.run();
  if (has_queries) backend.attend(forward);
}

}  // namespace braid
