// The operations that treat each row alone. Each queues its kernels and returns.
#pragma once

#include <span>

#include "common/backward.h"
#include "common/parcel.h"
#include "common/query_terms.h"
#include "cuda/runtime.h"

namespace braid::cuda {

/// If the norm spans all heads, returns its moments at each position of `tensor`, in scratch memory.
/// Otherwise returns null.
const Moments* measure_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                                    Queue& queue);

/// The jobs share a dtype, and none is empty.
void rewrite(std::span<const Rewrite> jobs, Queue& queue);
void pack(std::span<const Parcel> parcels, Queue& queue);
void unpack(std::span<const Parcel> parcels, Queue& queue);

void merge(const Merge& job, Queue& queue);
void modulate(const Modulation& job, Queue& queue);

/// Starts the queries' sums at 0 in the first round, and returns their terms as [B,H,Sq] in scratch memory.
const QueryTerms* prepare_queries(const Backward& problem, Queue& queue);

void rewrite_backward(std::span<const RewriteBackward> jobs, Queue& queue);
void merge_backward(const MergeBackward& job, Queue& queue);
void modulate_backward(const ModulationBackward& job, Queue& queue);

/// Adds up partial sums of [copies][entries][channels], in a fixed order.
struct Summation {
  const float* partials = nullptr;
  int copies = 0;
  int entries = 0;
  int channels = 0;
  Output target{};  ///< Has a row for each entry.
};

void add_up(std::span<const Summation> jobs, Queue& queue);

}  // namespace braid::cuda
