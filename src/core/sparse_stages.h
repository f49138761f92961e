// Runs the stages of sparse attention, and the attention of dense queries.
#pragma once

#include "core/sparse_batches.h"
#include "core/sparse_problem.h"
#include "ir/backend.h"

namespace braid {

/// The kernels can address all operands of `problem`, and its keys have no shifts.
void run_sparse_stages(Backend& backend, const SparseProblem& problem, BatchShape batches);

}  // namespace braid
