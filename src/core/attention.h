// Attention on a back end of the caller's choice.
#pragma once

#include <cstddef>

#include "braid/gradients.h"
#include "braid/problem.h"
#include "braid/tangents.h"
#include "ir/backend.h"

namespace braid {

void attention_on(Backend& backend, const Problem& problem, const Round& round = {});
void attention_backward_on(Backend& backend, const Problem& problem, const AttentionGradients& gradients,
                           const Round& round = {});
void attention_jvp_on(Backend& backend, const Problem& problem, const AttentionTangents& tangents);

/// The size of the carry between the backward rounds of these queries.
std::size_t query_sums_bytes(const Backend& backend, const Extent& queries);

}  // namespace braid
