// The public entry points. Each forward operation first throws any pending device error.
#include "braid/braid.h"

#include "base/message.h"
#include "core/attention.h"
#include "core/device.h"
#include "core/lower.h"
#include "core/precision.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace braid {
namespace {

void run_chain(std::initializer_list<Modulation> chain, const Context& context) {
  throw_device_error();
  if (chain.begin()->extent.elements() == 0) return;
  const auto backend = open_backend(context);
  for (const Modulation& job : chain) backend->check_before({&job.index, 1});
  backend->modulate(chain);
}

void run(const Activate& job, const Context& context) {
  if (job.extent.elements() > 0) open_backend(context)->activate(job);
}

void run(const ModulationBackward& job, const Context& context) {
  if (job.forward.extent.channels == 0) return;
  const auto backend = open_backend(context);
  backend->check_before({&job.forward.index, 1});
  backend->modulate_backward(job);
}

}  // namespace

void attention(const Problem& problem, const Context& context) {
  throw_device_error();
  attention_on(*open_backend(context), problem);
}

void attention_jvp(const Problem& problem, const AttentionTangents& tangents, const Context& context) {
  throw_device_error();
  attention_jvp_on(*open_backend(context), problem, tangents);
}

void norm_rope(const TensorView& x, const Transform& transform, const MutableView& out,
               const Context& context) {
  throw_device_error();
  const Extent extent = check_activations(x, {"x"});
  check_like(out, {"out"}, x.dtype, extent);
  const Rewrite job{.extent = extent,
                    .source = strided(x),
                    .transform = lower_transform(transform, extent, "norm", {"x"}),
                    .target = strided(out)};
  if (extent.elements() > 0) open_backend(context)->rewrite({&job, 1});
}

void merge(std::span<const Partial> parts, const MutableView& out, const MutableView& lse,
           const Context& context) {
  throw_device_error();
  const Merge job = lower_merge(parts, out, lse);
  if (job.extent.positions() * job.extent.heads > 0) open_backend(context)->merge(job);
}

void modulate(const TensorView& x, const std::optional<TensorView>& shift,
              const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
              const std::optional<Norm>& norm, const MutableView& out, const Context& context) {
  run_chain({lower_modulate(x, shift, scale, index, norm, out)}, context);
}

void gated_residual(const TensorView& residual, const TensorView& update, const TensorView& gate,
                    const std::optional<TensorView>& index, const MutableView& out, const Context& context) {
  residual_modulate(residual, {.rows = update, .gate = gate}, index, out, std::nullopt, context);
}

void residual_modulate(const TensorView& residual, const Update& update,
                       const std::optional<TensorView>& index, const MutableView& sum,
                       const std::optional<NextNorm>& next, const Context& context) {
  const Modulation first = lower_residual(residual, update, index, sum);
  if (!next) return run_chain({first}, context);
  run_chain({first, lower_modulate(sum, next->shift, next->scale, index, next->norm, next->out)}, context);
}

void activate(Activation function, const TensorView& x, const std::optional<TensorView>& factor,
              const MutableView& out, const Context& context) {
  throw_device_error();
  run(lower_activate(function, x, factor, out), context);
}

void attention_backward(const Problem& problem, const AttentionGradients& gradients, const Context& context) {
  attention_backward_on(*open_backend(context), problem, gradients);
}

void norm_rope_backward(const TensorView& x, const Transform& transform, const TensorView& out_gradient,
                        const MutableView& x_gradient, const NormGradients& norm_gradients,
                        const Context& context) {
  const Extent extent = check_activations(x, {"x"});
  check_like(out_gradient, {"gradient of out"}, x.dtype, extent);
  RewriteBackward job =
      lower_rewrite_backward(x, transform, lower_transform(transform, extent, "norm", {"x"}), x_gradient,
                             norm_gradients, {"gradient of x"});
  job.target_gradient = strided(out_gradient);
  open_backend(context)->rewrite_backward({&job, 1});
}

void merge_backward(std::span<const Partial> parts, const Partial& result_gradients,
                    std::span<const PartialGradients> part_gradients, const Context& context) {
  const MergeBackward job = lower_merge_backward(parts, result_gradients, part_gradients);
  if (job.extent.positions() * job.extent.heads > 0) open_backend(context)->merge_backward(job);
}

void modulate_backward(const TensorView& x, const std::optional<TensorView>& shift,
                       const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
                       const std::optional<Norm>& norm, const ModulateGradients& gradients,
                       const Context& context) {
  run(lower_modulate_backward(x, shift, scale, index, norm, gradients), context);
}

void gated_residual_backward(const TensorView& update, const TensorView& gate,
                             const std::optional<TensorView>& index, const GatedResidualGradients& gradients,
                             const Context& context) {
  update_backward({.rows = update, .gate = gate}, index, gradients, context);
}

void update_backward(const Update& update, const std::optional<TensorView>& index,
                     const GatedResidualGradients& gradients, const Context& context) {
  run(lower_update_backward(update, index, gradients), context);
}

void activate_backward(Activation function, const TensorView& x, const std::optional<TensorView>& factor,
                       const ActivateGradients& gradients, const Context& context) {
  for (const Activate& job : lower_activate_backward(function, x, factor, gradients)) run(job, context);
}

std::string describe_kernel(Device device, DType dtype, int head_dim, Pass pass) {
  if (!is_floating(dtype) || dtype == DType::kFloat64 || head_dim < 1 || head_dim > kMaxHeadDim) {
    throw Unsupported(message("no kernel runs ", dtype, " with head dim ", head_dim));
  }
  const Context context{.device = device};
  const Signature signature{.dtype = dtype,
                            .head_dim = head_dim,
                            .value_dim = head_dim,
                            .precision = pass == Pass::kEightBit ? Precision::kEightBit : Precision::kExact};
  const auto backend = open_backend(context);
  check_precision(*backend, {.signature = signature});
  if (pass == Pass::kEightBit && !backend->eight_bit_costs(signature)) return "none; such calls run exactly";
  return backend->describe(pass, signature);
}

BuildInfo build_info() {
  BuildInfo info;
  info.version = BRAID_VERSION;
  info.compiler = BRAID_COMPILER;
  for (const cpu::PanelKernel& kernel : cpu::built_kernels())
    info.cpu_instruction_sets.emplace_back(kernel.isa);
#ifdef BRAID_HIGHWAY
  info.highway_version = BRAID_HIGHWAY;
#endif
#ifdef BRAID_CUDA_VERSION
  info.cuda_version = BRAID_CUDA_VERSION;
  info.gpu_architectures = cuda::built_architectures();
#endif
  return info;
}

}  // namespace braid
