// The operations that treat each row alone. Each queues its kernels and returns.
#pragma once

#include <span>

#include "common/backend.h"
#include "cuda/runtime.h"

namespace braid::cuda {

/// If the norm spans all heads, returns its moments at each position of `tensor`, in scratch memory.
/// Otherwise returns null.
const Moments* measure_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                                    Queue& queue);

/// The jobs share a dtype, and none is empty.
void rewrite(std::span<const Rewrite> jobs, Queue& queue);

void merge(const Merge& job, Queue& queue);
void modulate(const Modulation& job, Queue& queue);

}  // namespace braid::cuda
