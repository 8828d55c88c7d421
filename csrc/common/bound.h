// The error bounds that make a low-precision screen exact. docs/exactness.md derives them.
// A metric turns a row and a code into vectors a and b, and ranks codes by the score bias - a.b.
#pragma once

#include <cmath>

#include "common/inline.h"

namespace vqcore {

constexpr float kFloatRounding = 0x1p-24f;

// An embedded vector whose squared norm passes this is not screened. Scores then stay under 2^102,
// far from overflow and from the special scores near 2^127.
constexpr float kMaxScreenedSquare = 0x1p100f;

// Covers all that underflows in a score: an element loses at most 2^-149, so a vector of 2^22 of
// them 2^-138, which the other vector's norm of at most 2^50 makes 2^-88. Squares lose 2^-127.
constexpr float kUnderflowSlack = 0x1p-70f;

// Limits on log2 of a transform's scale. In float32 it and its inverse stay normal. In float64 a
// screened distance, at most 2^(102 + 800), stays finite, and what underflows stays under the
// slack.
template <class Real>
constexpr int kMaxScaleExponent = sizeof(Real) == 8 ? 400 : 120;

// Covers, relative to |a||b|, the float32 roundings around a product. Each vector has four:
// centring, narrowing from float64, scaling to the format, and inverting that scale for its unit.
// The product has four: conversion, the two units and the bias. The other four are spare.
constexpr float kScalingError = 16 * kFloatRounding;

// Relative error of a float32 sum of non-negative terms, where none passes through more than
// `steps` roundings. Twice the first-order bound holds while steps <= 2^23 (Higham 2002,
// lemma 3.1).
VQ_INLINE float sum_error(int64_t steps) { return 2 * float(steps) * kFloatRounding; }

// Bound on |a.b - a'.b'|, where a' and b' are a and b as the screen rounds them. The residuals
// bound |a - a'| and |b - b'|, the norms |a| and |b|. `accumulation` is the error of the screen's
// own dot product relative to |a'||b'|: 0 for integers.
template <class Rows>  // a float, or a vector of them
VQ_INLINE Rows product_error(Rows row_norm, Rows row_residual, float code_norm, float code_residual,
                             float accumulation) {
  const Rows rounded_row_norm = row_norm + row_residual;
  const Rows error =
      row_residual * code_norm + rounded_row_norm * code_residual +
      (accumulation + kScalingError) * rounded_row_norm * (code_norm + code_residual);
  return error * (1 + sum_error(8));  // no term above passes through more roundings
}

// Relative error of a float64 sum of `dim` squared differences or products, in any order. A term
// passes through at most dim + 2 roundings of 2^-53, and this is over twice that.
VQ_INLINE double defining_error(int64_t dim) { return double(dim + 4) * 0x1p-52; }

// Relative error of the float32 sum of squared differences in common/distance.h. A term rounds
// three times in its difference and square, dim / 16 + 1 times in its lane, and four times as the
// lanes fold. One more covers underflow and the defining distance's own error.
VQ_INLINE double lane_sum_error(int64_t dim) { return sum_error(dim / 16 + 9); }

// A code whose reported Euclidean distance is above another's times this is farther by the defining
// distance too, and by the true one: each of the two may err, and in float64 so may the defining.
template <class Real>
VQ_INLINE double reported_margin(int64_t dim) {
  return 1 + (sizeof(Real) == 8 ? 4 * defining_error(dim) : 2 * lane_sum_error(dim));
}

}  // namespace vqcore
