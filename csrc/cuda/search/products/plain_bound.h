// The error bounds of the plain tile product. docs/cuda-kernels.md derives them.
#pragma once

#include "cuda/search/metric.h"

namespace vqcore::cuda {

// Each of 2^22 squares loses at most the least subnormal, 2^-149 or 2^-1074.
template <class Real>
constexpr double kPlainUnderflow = sizeof(Real) == 8 ? 0x1p-1000 : 0x1p-120;

// A sum under a limit above this could have overflowed.
template <class Real>
constexpr double kLargestPlainLimit = sizeof(Real) == 8 ? 0x1p1023 : 0x1p127;

// Relative error of a sum of `dim` terms in Real. A term rounds at most dim + 2 times, and this is
// twice the first-order bound, as in sum_error, with two more for the code's offset.
template <class Real>
VQ_INLINE double plain_sum_error(int64_t dim) {
  return 2 * double(dim + 4) * (sizeof(Real) == 8 ? 0x1p-53 : 0x1p-24);
}

// How far a sum of products can be from the score of a unit row and a code with this |b|^2.
template <class Real>
VQ_INLINE float plain_product_error(double code_square, int64_t dim) {
  return float((plain_sum_error<Real>(dim) + kScalingError) * sqrt(code_square));
}

// How far a code's upper bound is above its lower bound.
VQ_DEVICE double plain_bounds_gap(const Search& search, int64_t problem, int code) {
  if (!search.packed.summaries) return 0;
  const CodeSummary& summary = search.packed.summaries[problem][code];
  return double(summary.upper) - summary.lower;
}

// A sum of squared differences is twice the score under a transform that is centred on the row, and
// errs by a share of itself. The scale is free, and the one that takes the sum near 1 keeps the
// metric's allowance for underflow small beside it.
template <class Real>
VQ_DEVICE double differences_limit(const Search& search, double sum) {
  constexpr int kLimit = kMaxScaleExponent<Real>;
  const double margin = 1 + plain_sum_error<Real>(search.x.dim),
               upper = sum * margin + kPlainUnderflow<Real>;
  const int exponent = greater(-kLimit, lesser(-ilogb(upper) / 2, kLimit));
  const double slack =
      metric_tie_slack<Real>(search.question.metric, {search.x.dim, ldexp(1.0, exponent), 0}, 0,
                             ldexp(upper, 2 * exponent - 1));
  return (upper + ldexp(slack, 1 - 2 * exponent)) * margin + kPlainUnderflow<Real>;
}

// No code whose lower bound is above this ties or beats one whose upper bound is `upper`. It is
// infinite where the bounds prove nothing, which includes sums near overflow.
template <class Real>
VQ_DEVICE Real plain_threshold(const Search& search, int64_t problem, double upper) {
  constexpr double kUnitSquare = 1 + kScalingError;  // a rounded unit vector's is less
  if (!is_finite(upper)) return INFINITY;
  const double limit =
      search.embedding.centres_rows
          ? differences_limit<Real>(search, upper)
          : upper + metric_tie_slack<Real>(search.question.metric,
                                           *search.packed.transforms[problem], kUnitSquare, upper);
  return limit <= kLargestPlainLimit<Real> ? rounded_up<Real>(limit) : Real(INFINITY);
}

}  // namespace vqcore::cuda
