// Runs the collector that a question needs, for one block of rows on one screen.
#pragma once

#include "common/backend.h"
#include "cpu/search/collectors.h"

namespace vqcore::cpu {

struct Wanted {
  int64_t k = 1;
  bool runner_up = false;  // see Query::radius; only with one part
  int parts = 1;           // ranges of codes, each searched by a thread of its own
};

// False if the search spent its budget: see Request.
template <class Real>
bool collect(const Screen<Real>& screen, Query<Real>* queries, int count, Wanted wanted,
             int64_t budget, Upcoming upcoming, Runtime& runtime);

}  // namespace vqcore::cpu
