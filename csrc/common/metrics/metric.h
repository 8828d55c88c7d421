// What a metric gives the search engine. docs/exactness.md proves each one's bounds.
//
// A metric is a class template on Real, made once a search from the codebook's Transform. It has:
//
//   kName         what Python calls it
//   kEmbedding    how a row x and a code c become the vectors a and b that are multiplied
//   kUsesNorms    whether its formula asks a pair for norms, which are then worth keeping
//   distance(pair)           its formula. On an InOrder pair that is the defining distance
//   estimate(pair)           the same on a pair that sums in lanes, with its error; float32 only
//   reported(d)              what a caller is told of that distance
//   score_limit(row, d)      no code whose defining distance is at most d has a lower bound above
//   tie_slack(row, s)        no code that ties or beats one whose true score is at most s has a
//                            lower bound above s plus this
//
// A limit that is NaN proves nothing. common/distance.h describes pairs.
#pragma once

#include "common/bound.h"
#include "common/distance.h"

namespace vqcore {

// Codes are ranked by their score, bias - a.b, where b = (c - centre) * scale.
struct Embedding {
  // The vector is first multiplied by normalizer() of its norm. A zero row is then equally far from
  // all codes, and a zero code is as far as one at right angles to the row.
  // Any other vector that has no normalizer is not screened.
  bool unit_rows, unit_codes;

  // If so, a = (x - centre) * scale and the bias is |b|^2 / 2, so that |a - b|^2 is |a|^2 plus
  // twice the score. If not, rows must be unit, a = x and the bias is 0.
  bool centres_rows;
};

// What is taken from every code, and what the rest is multiplied by. Any values give the right
// answer, and good ones give it fast.
struct Transform {
  int64_t dim;
  double scale;        // a power of two, within 2^kMaxScaleExponent of 1
  double centre_norm;  // needed only if rows are not centred
};

// What a metric's bounds need to know of a screened row.
struct EmbeddedRow {
  double least_square, most_square;  // bounds on |a|^2
  double normalizer = 1;
  double centre_dot = 0;  // x.centre, summed in float64; needed only if rows are not centred
};

// The reported distance, and an interval that holds the defining one.
struct Estimate {
  double distance, low, high;
};

// 1 / norm, or 0 where that or the squares behind the norm could have left Real's normal range.
template <class Real>
VQ_INLINE Real normalizer(double norm) {
  constexpr double kLimit = sizeof(Real) == 8 ? 0x1p400 : 0x1p120;
  const bool is_in_range = (norm >= 1 / kLimit) & (norm <= kLimit);
  return Real(bit_cast<double>(bit_cast<uint64_t>(1 / norm) & -uint64_t(is_in_range)));
}

// For float64 operands the reported distance is the defining one, and `pair` must be InOrder.
template <template <class> class Metric, class Real, class Pair>
VQ_INLINE Estimate estimate_distance(const Metric<Real>& metric, const Pair& pair) {
  if constexpr (sizeof(Real) == 8) {
    const double distance = metric.distance(pair);
    return {metric.reported(distance), distance, distance};
  } else {
    const Estimate estimate = metric.estimate(pair);
    return {metric.reported(estimate.distance), estimate.low, estimate.high};
  }
}

}  // namespace vqcore
