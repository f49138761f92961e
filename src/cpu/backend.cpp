#include "cpu/backend.h"

#include <omp.h>

#include <cstdlib>
#include <cstring>

#include "base/message.h"
#include "cpu/attention.h"
#include "cpu/plan_prepass.h"
#include "cpu/rowwise.h"
#include "cpu/sparse.h"
#include "cpu/tile.h"
#include "cpu/verify.h"
#include "plan/planner.h"

namespace braid::cpu {
namespace {

class HostMemory final : public Memory {
 public:
  explicit HostMemory(const Context& context) : context_(context) {}

  const void* upload(const void* source, std::size_t bytes) override {
    return std::memcpy(allocate(bytes), source, bytes);
  }

 protected:
  void* obtain(std::size_t bytes) override {
    if (context_.allocate) return context_.allocate(bytes);
    return owned_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  }

 private:
  const Context& context_;
  std::vector<std::unique_ptr<std::byte[]>> owned_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Context& context, const PanelKernel& kernel)
      : memory_(context),
        kernel_(kernel),
        threads_(context.threads > 0 ? context.threads : omp_get_max_threads()) {}

  [[nodiscard]] std::string describe(Pass pass, const Signature& /*signature*/) const override {
    return message("cpu ", kernel_.isa, ", panels of ", kernel_.width,
                   pass == Pass::kBackward ? " keys" : " queries");
  }

  [[nodiscard]] bool addresses_directly(const Input& /*tensor*/) const override { return true; }
  [[nodiscard]] int channel_multiple() const override { return 1; }
  [[nodiscard]] bool prepares_queries(const Signature& /*signature*/) const override { return true; }
  [[nodiscard]] bool rereads_keys(const Signature& /*signature*/) const override { return false; }
  [[nodiscard]] DType working_dtype(DType /*dtype*/) const override { return DType::kFloat32; }

  [[nodiscard]] std::size_t carry_bytes(const Signature& signature, int rows) const override {
    return cpu::carry_bytes({signature.samples, rows, signature.heads, signature.value_dim});
  }

  Memory& memory() override { return memory_; }
  void clear(void* memory, std::size_t bytes) override { std::memset(memory, 0, bytes); }

  void check_before(std::span<const ValueCheck> checks) override { throw_if_failed(checks); }

  void check_after(std::span<const ValueCheck> checks, std::span<const CheckedResult> results) override {
    fill_nan_if_failed(checks, results);
  }

  void digest(std::span<const Digest> jobs) override {
    for (const Digest& job : jobs) cpu::digest(job, threads_);
  }

  void rewrite(std::span<const Rewrite> jobs) override {
    for (const Rewrite& job : jobs) cpu::rewrite(job, threads_);
  }

  void attend(const Forward& problem) override {
    const plan::PlanPrepass prepass = plan::make_plan(problem, {kTileRows}, threads_, memory_);
    run_plan_prepass(prepass, threads_);
    (problem.has_tangents ? run_jvp : run_forward)(problem, prepass.plan, kernel_, threads_);
  }

  void regroup(const sparse::Sample& sample) override { cpu::regroup(sample, kernel_, threads_); }
  void weigh_blocks(const sparse::Sample& sample) override { cpu::weigh_blocks(sample, kernel_, threads_); }
  void find_threshold(const sparse::Sample& sample) override { cpu::find_threshold(sample); }

  void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch) override {
    cpu::summarize(sample, batch, threads_);
  }

  void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch) override {
    gather_queries(sample, batch, threads_);
    cpu::fit_summaries(sample, batch, kernel_, threads_);
  }

  void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch) override {
    cpu::combine(sample, batch, threads_);
  }

  void merge(const Merge& job) override { cpu::merge(job, threads_); }
  void modulate(std::span<const Modulation> chain) override { cpu::modulate(chain, threads_); }
  void activate(const Activate& job) override { cpu::activate(job, threads_); }

  void pack(std::span<const PackJob> jobs) override {
    for (const PackJob& job : jobs) cpu::pack(job, threads_);
  }

  void unpack(std::span<const PackJob> jobs) override {
    for (const PackJob& job : jobs) cpu::unpack(job, threads_);
  }

  void find_large_lses(const LargeLseScan& job) override {
    for_each_position(job.extent, threads_, [&](Site query) { job.run(query); });
  }

  void attend_backward(const Backward& problem) override {
    const plan::KeyPlan plan =
        plan::make_key_plan(problem.forward, kTileRows, threads_, plan::SumOrder::kFixed, memory_);
    complete(plan, threads_);
    run_backward(problem, plan, kernel_, threads_);
  }

  void rewrite_backward(std::span<const RewriteBackward> jobs) override {
    for (const RewriteBackward& job : jobs) cpu::rewrite_backward(job, threads_);
  }

  void merge_backward(const MergeBackward& job) override { cpu::merge_backward(job, threads_); }
  void modulate_backward(const ModulationBackward& job) override { cpu::modulate_backward(job, threads_); }

 private:
  HostMemory memory_;
  PanelKernel kernel_;
  int threads_;
};

}  // namespace

const std::vector<PanelKernel>& usable_kernels() {
  static const std::vector<PanelKernel> kUsable = supported_kernels();
  return kUsable;
}

const PanelKernel& kernel_named(std::string_view isa) {
  if (isa.empty() || isa == "auto") return usable_kernels().front();
  std::string names = "auto";
  for (const PanelKernel& kernel : usable_kernels()) {
    if (isa == kernel.isa) return kernel;
    names += message(", ", kernel.isa);
  }
  throw InvalidArgument(message("BRAID_CPU_ISA: is '", isa, "'; on this processor, expected one of ", names));
}

const PanelKernel& chosen_kernel() {
  static const PanelKernel kChosen = [] {
    const char* const setting = std::getenv("BRAID_CPU_ISA");
    return kernel_named(setting == nullptr ? "" : setting);
  }();
  return kChosen;
}

std::unique_ptr<Backend> open_backend(const Context& context, const PanelKernel& kernel) {
  return std::make_unique<CpuBackend>(context, kernel);
}

}  // namespace braid::cpu
