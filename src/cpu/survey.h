// Completes a plan on the CPU.
#pragma once

#include "plan/survey.h"

namespace braid::cpu {

void run_survey(const plan::Survey& survey, int threads);

}  // namespace braid::cpu
