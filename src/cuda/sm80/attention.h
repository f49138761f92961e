// Attention on mma.sync and cp.async, which every GPU from sm_80 on has. It runs any problem.
#pragma once

#include "cuda/runtime/kernel_table.h"
#include "cuda/runtime/queue.h"
#include "ir/backward.h"

namespace braid::sm80 {

/// The most shared memory that a thread block can have on consumer GPUs.
inline constexpr std::size_t kMostSharedBytes = 99 * 1024;

/// With fewer warps on an SM than two for each scheduler, no warp's softmax overlaps another's GEMMs.
inline constexpr int kFullWarps = 8;

/// Two tensors whose rows are loaded together: K and V, or Q and dO.
struct RowPair {
  Input first{};
  Input second{};
};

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
void add_mask_gradient(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue);
}  // namespace backward

}  // namespace braid::sm80
