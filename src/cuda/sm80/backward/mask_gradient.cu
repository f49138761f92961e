// The kernels for an additive mask's gradient.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/backward/mask_gradient.cuh"

namespace braid::sm80::backward {
namespace {

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1)
    mask_gradient_kernel(const __grid_constant__ MaskGradientParams params) {
  MaskGradientMainloop<Config>(params, cuda::dynamic_shared<Shared<Config>, kMostSharedBytes>()).run();
}

/// A warp takes a head of a sample, and sums in a fixed order.
__global__ void __launch_bounds__(cuda::kWarpSize)
    row_bias_gradient_kernel(const __grid_constant__ RowBiasParams params) {
  const int batch_head = static_cast<int>(blockIdx.x);
  Site site{batch_head / params.extent.heads, cuda::lane_index(), batch_head % params.extent.heads};
  const bool is_shared = params.mask_gradient.row_stride == 0;
  float sum = 0;
  for (; site.row < params.extent.rows; site.row += cuda::kWarpSize) {
    if (*params.lse.at<float>(site) == -cuda::kInfinity) continue;
    const float gradient = *params.lse_gradient.at<float>(site);
    sum += gradient;
    if (!is_shared) ptx::add_to_global(params.mask_gradient.at<float>(site), gradient);
  }
  sum = cuda::lane_sum<cuda::kWarpSize>(sum);
  if (is_shared && cuda::lane_index() == 0) ptx::add_to_global(params.mask_gradient.at<float>(site), sum);
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const MaskGradientParams& params, DType dtype, int blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kBackward, cuda::Isa::kMma, cuda::kMaskGradient>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = Config<Element, kKernel>;
        cuda::launch(mask_gradient_kernel<Chosen>, {dim3(blocks), kThreads, sizeof(Shared<Chosen>)}, queue,
                     params);
      });
}

void launch_kernel(const RowBiasParams& params, const cuda::Queue& queue) {
  cuda::launch(row_bias_gradient_kernel, {dim3(params.extent.samples * params.extent.heads), cuda::kWarpSize},
               queue, params);
}

}  // namespace braid::sm80::backward
