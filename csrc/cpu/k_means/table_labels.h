// Each row's nearest centroid, for rows long enough to pay for a bound on every distance.
//
// As in Elkan (2003), a centroid's move lowers its own bounds alone, and a row is compared only
// with the centroids whose bounds have fallen to its best distance. But a row that has many such
// rivals gets all its bounds anew from the screen, which is much cheaper than as many distances.
// Bounds are 16-bit counts of a fixed step, so they are lowered with no rounding.
#pragma once

#include "cpu/search/index.h"

namespace vqcore::cpu {

// Gives the same labels as Labels<float>.
class TableLabels {
 public:
  // Whether it is the quicker of the two, and well under the size of the rows.
  static bool suits(int64_t dim, int64_t element_bytes, int64_t k);

  TableLabels(const AssignParams& params, Runtime& runtime);

  void update();

 private:
  class Task;

  Steps steps_above(double distance) const;
  Steps steps_below(double distance) const;

  const Rows x_;
  const float *centroids_, *previous_;
  const int64_t k_, padded_k_;
  Runtime& runtime_;
  const double margin_, steps_per_length_;
  int64_t* labels_;
  double* distances_;
  std::vector<Steps> moves_, no_moves_;  // (padded_k_)
  Steps* bounds_;                        // (rows, padded_k_): under each distance, the own one too
};

}  // namespace vqcore::cpu
