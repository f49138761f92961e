#include "core/prepass.h"

#include <cstddef>

#include "common/message.h"

namespace braid {
namespace {

std::size_t workspace_bytes(const Rewrite& job) {
  return job.target.present() ? 0 : job.extent.elements() * size_of(job.target.dtype);
}

}  // namespace

void Prepass::consider(Input& tensor, const Extent& extent, const RowTransform& transform,
                       const Output& target) {
  if (!transform.is_identity() || !backend_.addresses_directly(tensor))
    add(tensor, extent, transform, target);
}

void Prepass::add(Input& tensor, const Extent& extent, const RowTransform& transform, const Output& target) {
  if (extent.elements() == 0) return;
  jobs_.push_back({extent, tensor, transform, target});
  tensors_.push_back(&tensor);
}

void Prepass::run() {
  if (jobs_.empty()) return;
  std::size_t total = 0;
  for (const Rewrite& job : jobs_) total += workspace_bytes(job);
  auto* next = static_cast<std::byte*>(total > 0 ? backend_.allocate(total) : nullptr);
  for (std::size_t index = 0; index < jobs_.size(); ++index) {
    Rewrite& job = jobs_[index];
    if (const std::size_t bytes = workspace_bytes(job); bytes > 0) {
      const auto [samples, rows, heads, channels] = job.extent;
      job.target = strided(MutableView::contiguous(next, job.target.dtype, {samples, rows, heads, channels}));
      next += bytes;
    }
    *tensors_[index] = job.target.as_input();
  }
  backend_.rewrite(jobs_);
}

void require_addressable(const Backend& backend, const TensorView& out, const Argument& argument) {
  if (extent_of(out).elements() > 0 && !backend.addresses_directly(strided(out))) {
    throw InvalidArgument(message(argument, ": needs unit stride in D and 16-byte alignment on this device"));
  }
}

}  // namespace braid
