// The squared Euclidean distance, sum((x - c)^2).
#pragma once

#include "common/metrics/metric.h"

namespace vqcore {

template <class Real>
class Euclidean {
 public:
  static constexpr const char* kName = "euclidean";
  static constexpr Embedding kEmbedding{false, false, true};
  static constexpr bool kUsesNorms = false;

  VQ_INLINE explicit Euclidean(const Transform& transform)
      : lane_error_(lane_sum_error(transform.dim)),
        defining_error_(defining_error(transform.dim)),
        squared_scale_(transform.scale * transform.scale * (1 + 2 * defining_error_)) {}

  template <class Pair>
  static VQ_INLINE double distance(const Pair& pair) {
    return pair.squared_distance();
  }

  template <class Pair>
  VQ_INLINE Estimate estimate(const Pair& pair) const {
    const double sum = distance(pair);
    return {sum, sum * (1 - lane_error_), sum * (1 + lane_error_)};
  }

  static VQ_INLINE double reported(double distance) { return distance; }

  VQ_INLINE double score_limit(const EmbeddedRow& row, double distance) const {
    return (distance * squared_scale_ - row.least_square) / 2 + kUnderflowSlack;
  }

  // Each of the two defining distances is off by at most its error times |a|^2 + 2 score.
  VQ_INLINE double tie_slack(const EmbeddedRow& row, double score) const {
    return 2 * defining_error_ * (row.most_square + 2 * greater(score, 0.0)) + kUnderflowSlack;
  }

 private:
  double lane_error_, defining_error_;
  double squared_scale_;  // raised by the defining distance's error, and as much for roundings here
};

}  // namespace vqcore
