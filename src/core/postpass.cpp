#include "core/postpass.h"

#include <cstddef>

#include "core/workspace.h"

namespace braid {

void Postpass::consider(Output& tensor, const Extent& extent) {
  if (!tensor.present() || extent.elements() == 0 || is_usable(backend_, tensor.as_input(), extent)) return;
  jobs_.push_back({.extent = extent, .target = tensor});
  tensors_.push_back(&tensor);
}

void Postpass::divert() {
  Workspace workspace(backend_);
  for (const Rewrite& job : jobs_) workspace.reserve(job.target.dtype, job.extent);
  workspace.allocate();
  for (std::size_t index = 0; index < jobs_.size(); ++index) {
    Rewrite& job = jobs_[index];
    *tensors_[index] = workspace.take(job.target.dtype, job.extent);
    job.source = tensors_[index]->as_input();
  }
}

void Postpass::run() {
  if (!jobs_.empty()) backend_.rewrite(jobs_);
}

}  // namespace braid
