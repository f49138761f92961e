// The stages of sparse attention, for every GPU. ir/backend.h says what each does.
#pragma once

#include "cuda/runtime/queue.h"
#include "ir/sparse.h"

namespace braid::cuda {

void regroup(const sparse::Sample& sample, Queue& queue);
void weigh_blocks(const sparse::Sample& sample, const Queue& queue);
void find_threshold(const sparse::Sample& sample, const Queue& queue);
void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch, const Queue& queue);
void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch, const Queue& queue);
void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch, const Queue& queue);

// Steps of those.

/// Writes the descriptors of the queries and the keys.
void describe_rows(const sparse::Sample& sample, const Queue& queue);

/// Orders both by their descriptors.
void bisect_rows(const sparse::Sample& sample, Queue& queue);

/// Copies the batch's queries into their order.
void gather_queries(const sparse::Sample& sample, const sparse::QueryBatch& batch, const Queue& queue);

struct QueryBatchParams {
  sparse::Sample sample;
  sparse::QueryBatch batch;
};

}  // namespace braid::cuda
