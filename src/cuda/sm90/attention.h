// Attention on Hopper.
#pragma once

#include "cuda/runtime/kernel_table.h"
#include "cuda/runtime/queue.h"
#include "ir/backward.h"

namespace braid::sm90 {

namespace forward {
void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue);
}  // namespace forward

namespace tangent {
void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue);
}  // namespace tangent

namespace eight_bit {
void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue);
}  // namespace eight_bit

namespace backward {
void run(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue);
}  // namespace backward

namespace two_pass {
void run(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue);
}  // namespace two_pass

/// Whether the forward kernel reads a copy of keys or values that are not 32-byte aligned, and its width.
constexpr bool may_realign(int channels, int queries) {
  return channels > 64 && channels < 96 && queries >= 2048;
}
inline constexpr int kRealignedChannels = 128;

/// Makes a TMA tensor map with boxes of `box_rows` rows. An empty tensor is never loaded, so its map is
/// blank.
CUtensorMap make_map(const Input& tensor, const Extent& extent, int box_rows);

}  // namespace braid::sm90
