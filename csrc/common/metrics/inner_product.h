// The inner product as a distance, -x.c. Centring the codes changes all of a row's distances alike,
// and scaling the row keeps their order, so the screen multiplies a unit row by centred codes.
#pragma once

#include "common/metrics/metric.h"

namespace vqcore {

template <class Real>
class InnerProduct {
 public:
  static constexpr const char* kName = "inner_product";
  static constexpr Embedding kEmbedding{true, false, false};
  static constexpr bool kUsesNorms = true;

  VQ_INLINE explicit InnerProduct(const Transform& transform)
      : error_(defining_error(transform.dim)),
        scale_(transform.scale),
        slack_(2 * error_ * transform.centre_norm * scale_ + kUnderflowSlack) {}

  // Float64 products can overflow both ways. Such a code is as far as can be.
  template <class Pair>
  static VQ_INLINE double distance(const Pair& pair) {
    const double dot = pair.dot();
    return dot == dot ? 0 - dot : double(INFINITY);
  }

  template <class Pair>
  VQ_INLINE Estimate estimate(const Pair& pair) const {
    const double sum = distance(pair), error = 2 * error_ * pair.row_norm() * pair.code_norm();
    return {sum, sum - error, sum + error};
  }

  static VQ_INLINE double reported(double distance) { return distance; }

  VQ_INLINE double score_limit(const EmbeddedRow& row, double distance) const {
    return (distance + row.centre_dot) * row.normalizer * scale_ + slack_;
  }

  VQ_INLINE double tie_slack(const EmbeddedRow&, double) const { return slack_; }

 private:
  double error_;  // of a float64 dot product in any order, relative to |x| |c|
  double scale_;

  // |c| is at most |centre| + |c - centre|. This is the first part's share in the errors of two dot
  // products. The second's is within kScalingError.
  double slack_;
};

}  // namespace vqcore
