// The cosine distance, 1 - x.c / (|x| |c|), which is 1 if either vector is zero. It is half the
// squared chord between the two unit vectors, so those are screened as Euclidean ones are.
#pragma once

#include "common/metrics/metric.h"

namespace vqcore {

template <class Real>
class Cosine {
 public:
  static constexpr const char* kName = "cosine";
  static constexpr Embedding kEmbedding{true, true, true};
  static constexpr bool kUsesNorms = true;

  VQ_INLINE explicit Cosine(const Transform& transform)
      : error_(2 * defining_error(transform.dim)),
        scale_(transform.scale),
        chord_error_(scale_ * (2 * (kUnitRounding + error_) + sqrt(2 * error_))) {}

  // Scaling by powers of two changes no bit, but keeps float64 squares from leaving their range.
  template <class Pair>
  static VQ_INLINE double distance(const Pair& given) {
    const Pair pair = given.rescaled();
    const double norms = pair.row_norm() * pair.code_norm();
    return norms == 0 ? 1 : 1 - pair.dot() / norms;
  }

  template <class Pair>
  VQ_INLINE Estimate estimate(const Pair& pair) const {
    const double rough = distance(pair);
    return {rough, rough - 2 * error_, rough + 2 * error_};
  }

  // Rounding can take the formula just out of its range. A NaN stays one.
  static VQ_INLINE double reported(double distance) {
    return distance < 0 ? 0 : distance > 2 ? 2 : distance;
  }

  VQ_INLINE double score_limit(const EmbeddedRow& row, double distance) const {
    const double chord = sqrt(2 * greater(distance, 0.0)) * scale_ + chord_error_;
    return (chord * chord - row.least_square) / 2 + kUnderflowSlack;
  }

  // The rival's chord is longer by at most both codes' errors.
  VQ_INLINE double tie_slack(const EmbeddedRow& row, double score) const {
    const double chord = sqrt(greater(row.most_square + 2 * score, 0.0));
    return 2 * chord_error_ * (chord + chord_error_) + kUnderflowSlack;
  }

 private:
  // The normalizer and its product round once each. A third covers second-order terms and
  // underflow.
  static constexpr double kUnitRounding = 3 * (sizeof(Real) == 8 ? 0x1p-53 : 0x1p-24);

  double error_;  // of the formula in float64, summed in any order: absolute
  double scale_;
  double chord_error_;  // between |a - b| and the root of twice the defining distance, scaled
};

}  // namespace vqcore
