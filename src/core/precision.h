// Which problems may ask for 8 bits, and which of those get them.
#pragma once

#include "core/lower.h"

namespace braid {

/// Throws Unsupported unless the problem may ask for its precision on this back end.
void check_precision(const Backend& backend, const Forward& forward);

/// Exact, unless 8 bits are asked for and would be faster. The choice does not depend on the batch.
Precision choose_precision(const Backend& backend, const LoweredProblem& problem);

}  // namespace braid
