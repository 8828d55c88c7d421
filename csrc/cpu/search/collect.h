// Runs the collector that a question needs, for one block of rows on one screen.
#pragma once

#include "common/backend.h"
#include "cpu/search/collectors.h"

namespace vqcore::cpu {

// The codes are searched in `parts` ranges, each by a thread of its own; the runner-up is bounded
// only in one. False if the search spent its budget: see Sweep.
template <class Real>
bool collect(const Screen<Real>& screen, const Question& question, Answer<Real>* answers, int count,
             int parts, int64_t budget, Upcoming upcoming, Runtime& runtime);

}  // namespace vqcore::cpu
