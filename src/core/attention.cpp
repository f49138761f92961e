#include "core/attention.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "common/message.h"
#include "core/lower.h"

namespace braid {
namespace {

/// Gathers the tensors that the attention kernel cannot use as they are, and rewrites them into one
/// workspace: keys that need a norm or RoPE, and anything in a layout that the back end cannot address.
class Prepass {
 public:
  explicit Prepass(Backend& backend) : backend_(backend) {}

  /// If `tensor` has to be rewritten, `run` points it at the result.
  void consider(Input& tensor, const Extent& extent, const RowTransform& transform = {}) {
    if (extent.elements() == 0 || (transform.is_identity() && backend_.addresses_directly(tensor))) return;
    jobs_.push_back({.extent = extent, .source = tensor, .transform = transform});
    tensors_.push_back(&tensor);
  }

  void run() {
    if (jobs_.empty()) return;
    std::size_t total = 0;
    for (const Rewrite& job : jobs_) total += bytes_of(job);
    auto* next = static_cast<std::byte*>(backend_.allocate(total));
    for (std::size_t index = 0; index < jobs_.size(); ++index) {
      Rewrite& job = jobs_[index];
      const auto [samples, rows, heads, channels] = job.extent;
      const auto packed = MutableView::contiguous(next, job.source.dtype, {samples, rows, heads, channels});
      job.target = strided(packed);
      *tensors_[index] = strided(TensorView(packed));
      next += bytes_of(job);
    }
    backend_.rewrite(jobs_);
  }

 private:
  static std::size_t bytes_of(const Rewrite& job) {
    return job.extent.elements() * size_of(job.source.dtype);
  }

  Backend& backend_;
  std::vector<Rewrite> jobs_;
  std::vector<Input*> tensors_;
};

void check_outputs(const Backend& backend, const Problem& problem) {
  for (int index = 0; index < std::ssize(problem.queries); ++index) {
    const TensorView out = problem.queries[index].out;
    if (extent_of(out).elements() > 0 && !backend.addresses_directly(strided(out))) {
      throw InvalidArgument(
          message("out of stream ", index, ": needs unit stride in D and 16-byte alignment on this device"));
    }
  }
}

}  // namespace

void attention_on(Backend& backend, const Problem& problem) {
  auto [forward, key_transforms] = lower_problem(problem);
  backend.require_support(forward.signature);
  check_outputs(backend, problem);
  const auto is_empty = [](const QueryOperand& piece) { return piece.extent.elements() == 0; };
  if (std::ranges::all_of(forward.queries, is_empty)) return;

  Prepass prepass(backend);
  for (QueryOperand& piece : forward.queries) prepass.consider(piece.q, piece.extent);
  for (std::size_t index = 0; index < forward.keys.size(); ++index) {
    KeyOperand& piece = forward.keys[index];
    prepass.consider(piece.k, piece.extent, key_transforms[index]);
    prepass.consider(piece.v, piece.extent);
  }
  prepass.run();
  backend.attend(forward);
}

}  // namespace braid
