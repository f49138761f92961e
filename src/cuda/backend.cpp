#include "cuda/backend.h"

#include "common/message.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/runtime.h"
#include "cuda/sm90/attention.h"

namespace braid::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Context& context) : queue_(context) {
    const int major = queue_.attribute(cudaDevAttrComputeCapabilityMajor);
    const int minor = queue_.attribute(cudaDevAttrComputeCapabilityMinor);
    if (major != 9 || minor != 0) {
      throw Unsupported(message("device: GPU ", context.device.index, " is sm_", major, minor,
                                "; Braid runs on sm_90 (H100, H200) and on the CPU"));
    }
  }

  void require_support(const Signature& signature) const override { sm90::require_support(signature); }

  [[nodiscard]] std::string describe(const Signature& signature) const override {
    return sm90::forward::describe(signature);
  }

  [[nodiscard]] bool addresses_directly(const Input& tensor) const override { return is_aligned(tensor, 16); }
  [[nodiscard]] DType working_dtype(DType dtype) const override { return dtype; }

  [[nodiscard]] std::size_t carry_bytes(const Signature& signature, int rows) const override {
    return sm90::forward::carry_bytes({signature.samples, rows, signature.heads, signature.value_dim});
  }

  void* allocate(std::size_t bytes) override { return queue_.allocate(bytes); }

  void rewrite(std::span<const Rewrite> jobs) override { cuda::rewrite(jobs, queue_); }
  void attend(const Forward& problem) override { sm90::forward::run(problem, queue_); }
  void merge(const Merge& job) override { cuda::merge(job, queue_); }
  void modulate(const Modulation& job) override { cuda::modulate(job, queue_); }

  void pack(std::span<const Parcel> parcels) override { cuda::pack(parcels, queue_); }
  void unpack(std::span<const Parcel> parcels) override { cuda::unpack(parcels, queue_); }

  void attend_backward(const Backward& problem) override { sm90::backward::run(problem, queue_); }
  void rewrite_backward(std::span<const RewriteBackward> jobs) override {
    cuda::rewrite_backward(jobs, queue_);
  }
  void merge_backward(const MergeBackward& job) override { cuda::merge_backward(job, queue_); }
  void modulate_backward(const ModulationBackward& job) override { cuda::modulate_backward(job, queue_); }

 private:
  Queue queue_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const Context& context) {
  return std::make_unique<CudaBackend>(context);
}

}  // namespace braid::cuda
