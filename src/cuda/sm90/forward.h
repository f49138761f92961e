// Attention on Hopper.
#pragma once

#include <string>

#include "common/backend.h"
#include "cuda/runtime.h"

namespace braid::sm90 {

void require_support(const Signature& signature);
std::string describe(const Signature& signature);
void attend(const Forward& problem, cuda::Queue& queue);

}  // namespace braid::sm90
