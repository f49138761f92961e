// Attention on a back end of the caller's choice.
#pragma once

#include "braid/problem.h"
#include "common/backend.h"

namespace braid {

void attention_on(Backend& backend, const Problem& problem);

}  // namespace braid
