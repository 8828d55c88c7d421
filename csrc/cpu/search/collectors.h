// What each collector in isa/collectors is given, and gives back.
#pragma once

#include "cpu/search/neighbours.h"

namespace vqcore::cpu {

// What a row has of the answer to its question: the nearest codes found so far.
template <class Real>
struct Answer {
  const Real* row;

  // Euclidean only. Codes beyond this distance may be missed. A search for one code lowers it to
  // that code's reported distance, or the runner-up's if that is asked: no other is nearer.
  double radius;

  // The k nearest, in order, if k is above 1.
  Neighbour* neighbours = nullptr;
  int64_t found = 0;

  Neighbour best{{kNoLimit, kNoLimit, kNoLimit}, -1};  // if k is 1
  bool is_ambiguous = false;  // the screen could not rule out all codes but one
};

// Room in a row's list of candidates: a chunk, after what pruning leaves. That is up to 4 k with
// bytes at d = 768, and a list that outgrows this is only refined early.
VQ_INLINE int64_t candidate_capacity(int64_t k, int64_t codes) {
  return round_up(lesser(6 * k + 256, codes), kDimPadding) + kChunkCodes + kDimPadding;
}

// About half of an L2 cache.
constexpr int64_t kRefinedBytes = 512 << 10;

// All of them, if the codes outgrow the cache and the rows have many candidates in common.
template <class Real>
VQ_INLINE int rows_refined_together(const Sweep<Real>& sweep, int64_t k) {
  const int64_t codes = sweep.end - sweep.begin;
  const bool is_large = codes * sweep.screen.codes.dim * int64_t(sizeof(Real)) > kRefinedBytes;
  return is_large && 2 * k * sweep.rows > codes ? sweep.rows : 1;
}

// Two bounds and a code for each row's candidates; a place and a neighbour for those being refined;
// and a neighbour for those being sorted.
template <class Real>
VQ_INLINE int64_t candidate_bytes(const Sweep<Real>& sweep, int64_t k) {
  const int64_t each = sweep.rows * 3 * sizeof(float) + sizeof(Neighbour) +
                       rows_refined_together(sweep, k) * (sizeof(int32_t) + sizeof(Neighbour));
  return each * candidate_capacity(k, sweep.end - sweep.begin);
}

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

// A distance in cpu/k_means/table_labels.h.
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
  // There is an answer for each row of the sweep. False if it spent the sweep's budget.
  using Collector = bool (*)(const Sweep<Real>&, const Question&, Answer<Real>* answers);

  Collector best[kMetricCount], best_k[kMetricCount];

  // The rest are Euclidean.
  Collector best_and_runner_up;

  // Adds to each trial's gain the fall in mass * distance.
  void (*try_rows)(const Sweep<Real>&, const Trials<Real>&, double* gains);

  // An embedded length of 1 is `steps_per_unit` steps.
  void (*bound_rows)(const Sweep<Real>&, TableRow<Real>* rows, float steps_per_unit);
};

}  // namespace vqcore::cpu
