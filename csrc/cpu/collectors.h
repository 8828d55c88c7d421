// What each collector in isa/collectors is given, and gives back.
#pragma once

#include "cpu/engine.h"

namespace vqcore::cpu {

// A code, and how far it is from a row.
struct Neighbour : Estimate {
  int64_t index;
};

// A row, and the nearest code found so far.
template <class Real>
struct Query {
  const Real* row;

  // Euclidean only. Codes beyond this reported distance may be missed. A search lowers it to the
  // nearest code's distance, or the runner-up's if that is wanted: no other code is nearer.
  double radius;

  Neighbour best{{kNoLimit, kNoLimit, kNoLimit}, -1};
  bool is_ambiguous = false;  // the screen could not rule out all codes but one
};

// One step of greedy k-means++: which codes would a few trial rows bring closer, and by how much?
template <class Real>
struct Trials {
  const Real* const* rows;  // (count), at most 32
  int count;
  const double* masses;   // (codes)
  const double* closest;  // (codes): the distance to beat
  const float* radii;     // (padded codes): screen_radius of that distance
  uint32_t* improved_by;  // out (codes): a bit for each trial that beats it
};

// A distance in cpu/table_labels.h.
using Steps = uint16_t;
constexpr Steps kMaxSteps = 0xffff;

template <class Real>
struct TableRow {
  const Real* row;
  Steps* bounds;      // out (padded codes): at most the distance to each
  int64_t likeliest;  // out: the code with the lowest score
};

template <class Real>
struct Collectors {
  // Gives up, with false, once it has refined `budget` codes more than it must.
  using Search = bool (*)(const Sweep<Real>&, Query<Real>* queries, int64_t budget);

  Search best[kMetricCount];

  // The rest are Euclidean.
  Search best_and_runner_up;

  // Adds to each trial's gain the fall in mass * distance.
  void (*try_rows)(const Sweep<Real>&, const Trials<Real>&, double* gains);

  // An embedded length of 1 is `steps_per_unit` steps.
  void (*bound_rows)(const Sweep<Real>&, TableRow<Real>* rows, float steps_per_unit);
};

}  // namespace vqcore::cpu
