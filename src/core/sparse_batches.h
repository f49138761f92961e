// Sparse attention copies rows into their new order. To bound its memory, it takes them in batches.
#pragma once

#include <cstddef>

#include "ir/backend.h"

namespace braid {

struct BatchShape {
  int key_heads;
  int query_blocks;  ///< All of them, unless one head of keys alone is too large.
};

/// The largest even batches that fit in `room` bytes, with what the attention kernels allocate for them, and
/// have at most `most_probes` blocks of queries.
BatchShape choose_batch_shape(const Backend& backend, const sparse::Sample& sample, int most_probes,
                              std::size_t room);

sparse::KeyBatch allocate_key_batch(Backend& backend, const sparse::Sample& sample, int first_head,
                                    int heads);
sparse::QueryBatch allocate_query_batch(Backend& backend, const sparse::Sample& sample,
                                        const sparse::KeyBatch& keys, int first_block, int blocks);

}  // namespace braid
