#include <vector>

#include "cuda/norm_rope/norm_rope.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/forward/params.h"
#include "cuda/sm90/reserve_sms.h"

namespace braid::sm90::forward {
namespace {

/// At head dim 72 or 88, rows are not 32-byte aligned, so TMA loads become the bottleneck. If enough queries
/// read the tensor, this adds a copy with 128-byte aligned rows to `copies`, and returns that copy.
Input aligned(const Forward& problem, const Input& tensor, const Extent& extent, std::vector<Rewrite>& copies,
              cuda::Queue& queue) {
  constexpr int kSectorBytes = 32;
  constexpr int kPitch = kRealignedChannels;
  const bool is_slow =
      may_realign(extent.channels, total_rows(problem.queries)) && !is_aligned(tensor, kSectorBytes);
  if (!is_slow || problem.segments || extent.elements() == 0) return tensor;
  const std::int64_t row = std::int64_t{extent.heads} * kPitch;
  void* const memory = queue.allocate(extent.positions() * row * size_of(tensor.dtype));
  const Output copy{memory, tensor.dtype, extent.rows * row, row, kPitch, 1};
  copies.push_back({.extent = extent, .source = tensor, .target = copy});
  return copy.as_input();
}

}  // namespace

decltype(Params::keys) key_table(const Forward& problem, int step, cuda::Queue& queue) {
  std::vector<Rewrite> copies;
  const auto map_of = [&](const Input& tensor, const Extent& extent) {
    return make_map(aligned(problem, tensor, extent, copies, queue), extent, step);
  };
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys)
    sources.push_back(
        {map_of(piece.k, piece.extent), map_of(piece.v, problem.signature.of_values(piece.extent))});
  cuda::rewrite(copies, queue);
  return {sources, queue};
}

void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue) {
  const auto [query_params, blocks] =
      make_schedule(problem, {kernel.step_rows, kernel.channels, lists_of(kernel)}, queue);
  Params params{query_params, key_table(problem, kernel.step_rows, queue)};
  if (cuda::exceeds_chunk(problem.keys, kernel.step_rows, problem.signature.dtype))
    params.chunks = queue.allocate(blocks * partial_tile_bytes(kernel.channels));
  params.is_self_contained =
      params.plan.is_self_contained() && !params.queries.is_uploaded() && !params.keys.is_uploaded();
  reserve_sms(problem.round.spare_sms, queue);
  if (problem.signature.dtype == DType::kFloat16)
    return launch_kernel<DType::kFloat16>(kernel, params, blocks, queue);
  launch_kernel<DType::kBFloat16>(kernel, params, blocks, queue);
}

}  // namespace braid::sm90::forward
