// Row-wise operations. Each queues its kernels and returns.
#pragma once

#include <span>

#include "cuda/runtime/queue.h"
#include "ir/activation.h"
#include "ir/backward.h"

namespace braid::cuda {

void merge(const Merge& job, Queue& queue);
void modulate(std::span<const Modulation> chain, Queue& queue);
void activate(const Activate& job, Queue& queue);

void merge_backward(const MergeBackward& job, Queue& queue);
void modulate_backward(const ModulationBackward& job, Queue& queue);

/// A deterministic reduction of partial sums [copies][entries][channels] over the copies.
struct Summation {
  const float* partials = nullptr;
  int copies = 0;
  int entries = 0;
  int channels = 0;
  Output target{};  ///< Has a row for each entry.
};

void add_up(std::span<const Summation> jobs, Queue& queue);

}  // namespace braid::cuda
