// The quantisation kernel. Each thread block quantises the K or the V of one key block, in a single pass.
#include <algorithm>

#include "cuda/quant/key_run.cuh"
#include "cuda/quant/value_run.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/thread_group.cuh"

namespace braid::quant {
namespace {

constexpr int kQuantizeThreads = kRuns * cuda::kWarpSize;

/// Returns this warp's run. `where.row` is the index of a key block.
__device__ Run own_run(const PrepassParams& params, Site where) {
  const Piece* pieces = params.keys.pieces.data();
  const Piece& piece = pieces[last_where(params.keys.pieces.size(),
                                         [&](int at) { return pieces[at].first_block <= where.row; })];
  const int first_key = cuda::warp_index() * kRunKeys;
  const Site site{where.sample, (where.row - piece.first_block) * kBlockKeys + first_key, where.head};
  const int lane = cuda::lane_index();
  const bool sees = lane < kRunKeys && is_seen(params.keys, piece, {site.sample, site.row + lane, site.head});
  return {piece, site, first_key, cuda::ballot(sees)};
}

/// Neighbouring thread blocks take different heads of the same rows, so the RoPE angles are found in L2.
template <typename Element>
__global__ void __launch_bounds__(kQuantizeThreads, 4)
    quantize_kernel(const __grid_constant__ PrepassParams params) {
  using Keys = KeyRun<Element>;
  using Values = ValueRun<Element>;
  __shared__ __align__(1024)
      std::byte memory[std::max(sizeof(typename Keys::Shared), sizeof(typename Values::Shared))];
  cuda::follow_previous_kernel();
  const Quantized& target = params.target;
  const Extent blocks{.rows = target.block_count, .heads = target.key_heads};
  const Site where = blocks.head_at(static_cast<int>(blockIdx.x / 2));
  const Run run = own_run(params, where);
  StoredBlock& block = *target.block(where.sample, where.head, where.row);
  if (blockIdx.x % 2 == 0) {
    Keys(params, run, *reinterpret_cast<typename Keys::Shared*>(memory)).quantize(block);
  } else {
    Values(params, run, *reinterpret_cast<typename Values::Shared*>(memory)).quantize(block);
  }
}

}  // namespace

void launch_quantize(const PrepassParams& params, const cuda::Queue& queue) {
  const Signature& signature = params.signature;
  const auto kernel =
      signature.dtype == DType::kFloat16 ? quantize_kernel<__half> : quantize_kernel<__nv_bfloat16>;
  const int blocks = signature.samples * params.target.block_count * signature.key_heads;
  cuda::launch_early(kernel, {dim3(2 * blocks), kQuantizeThreads}, queue, params);
}

}  // namespace braid::quant
