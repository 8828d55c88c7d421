// One problem's rows with their weights.
#pragma once

#include "common/params.h"

namespace vqcore::cpu {

struct WeightedRows : Rows {
  WeightedRows(const Rows& all, const double* all_weights, int64_t index)
      : Rows(all.problem(index)), weights(all_weights ? all_weights + index * count : nullptr) {}

  double weight(int64_t row) const { return weights ? weights[row] : 1; }

  const double* weights;
};

}  // namespace vqcore::cpu
