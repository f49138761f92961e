// Sparse attention copies rows into their new order. To bound its memory, it takes them in batches.
#pragma once

#include <cstddef>

#include "core/sparse_problem.h"
#include "ir/backend.h"

namespace braid {

struct BatchShape {
  int key_heads;
  int query_blocks;  ///< All of them, unless one head of keys alone is too large.
};

/// One sample of a problem, with no tensors yet.
sparse::Sample sizes_of(const SparseProblem& problem);

inline std::size_t probe_weight_bytes(const sparse::Sample& sample) {
  return sample.keys.blocks() * sizeof(sparse::BlockWeights);
}

/// The memory that holds the descriptors, and then the weights of as many probes as fit.
std::size_t weight_bytes(const sparse::Sample& sample);

/// All that lasts for a sample, with those weights.
std::size_t sample_bytes(const Backend& backend, const sparse::Sample& sample);

/// The smallest batch that keeps a GPU busy, with what the attention kernels allocate for it.
std::size_t least_batch_bytes(const Backend& backend, const sparse::Sample& sample);

/// The largest even batches that fit in `room` bytes, and whose weights fit in `weight_bytes`.
BatchShape choose_batch_shape(const Backend& backend, const sparse::Sample& sample, std::size_t room);

sparse::KeyBatch allocate_key_batch(Backend& backend, const sparse::Sample& sample, int first_head,
                                    int heads);
sparse::QueryBatch allocate_query_batch(Backend& backend, const sparse::Sample& sample,
                                        const sparse::KeyBatch& keys, int first_block, int blocks);

}  // namespace braid
