// The tensor-core products' error bounds. docs/cuda-kernels.md derives them. Each sum starts
// from bias - row_error * code_error and adds -a'.b', which gives a lower bound on the score. With
// the errors added instead, it gives an upper bound.
#pragma once

#include "cuda/search/metric.h"

namespace vqcore::cuda {

// Up to here tensor_sum_error is about 2^-7 at most. Two second-order terms are that share of the
// first-order ones, and the measured norms err by 2^-12, so a cushion of 2^-5 covers them all.
constexpr int64_t kMaxTensorDim = 1 << 16;
constexpr float kTensorCushion = 1 + 0x1p-5f;

// With |a| <= 2^40, a code with |b| > 2^50 has a score of at least |b|^2 / 2 - |a||b| > 2^98 if
// rows are centred, and the bounds of screened codes stay within 2^106.
constexpr float kMaxTensorRowSquare = 0x1p80f;
constexpr float kFarCodeScore = 0x1p98f;

// The bounds of codes that are always candidates, and of those that never are: padding, duplicates
// and non-finite codes. They and their difference are finite, so that they can take index bits.
constexpr float kUnscreenedCodeScore = -0x1p126f, kAbsentCodeScore = 0x1p126f;

// Error of a tensor-core sum, relative to the sum of its terms' sizes. An instruction adds 16
// products to a sum, and is assumed to err by 2^-19: 16 truncations of 2^-23. The starting value
// and the four index bits each get as much again.
VQ_INLINE float tensor_sum_error(int64_t dim) {
  return float(round_up(dim, kChunkWidth) / 16 + 2) * 0x1p-19f;
}

// Relative error of a measured |a|^2 or |b|^2. A square rounds at most 16 times in its strip, once
// for each later strip, twice in its team, four times for the centring and narrowing of its
// element, and twice on the way to its terms.
VQ_INLINE float tensor_square_error(int64_t dim) { return sum_error(dim / 32 + 24); }

// Relative error of a code's bias, |b|^2 / 2, by the end of the sum.
VQ_INLINE float tensor_bias_error(int64_t dim) {
  return (tensor_sum_error(dim) + tensor_square_error(dim)) * kTensorCushion;
}

// A row's typical error for each unit of its norm: float16 rounds by at most 2^-11, and by about
// half of that on average. Any value is sound; this one is tight.
VQ_INLINE float tensor_typical_error(int64_t dim) {
  return 0x1p-12f + tensor_sum_error(dim) + kScalingError;
}

// 2^16 squares lose at most 2^-133 to underflow, whose root is under 2^-60.
VQ_INLINE float measured_norm(float square) { return sqrtf(square) + 0x1p-60f; }

// The product of these two is at least product_error. They take the squares of the norms.
VQ_INLINE float tensor_row_error(float square, float residual_square, int64_t dim) {
  const float residual = measured_norm(residual_square), norm = measured_norm(square) + residual;
  return kTensorCushion * greater(residual + (tensor_sum_error(dim) + kScalingError) * norm,
                                  tensor_typical_error(dim) * norm);
}
VQ_INLINE float tensor_code_error(float square, float residual_square, int64_t dim) {
  return measured_norm(square) + measured_norm(residual_square) / tensor_typical_error(dim);
}

// An upper bound on a score from its lower bound, which took each error off once and may itself be
// low by as much. A code that is not screened has none.
VQ_DEVICE double tensor_upper_bound(float lower, RowTerms row, CodeTerms code, int64_t dim) {
  if (fabsf(lower) >= kFarCodeScore / 2) return INFINITY;
  return lower + 2 * (double(row.error) * code.error +
                      double(code.bias) * tensor_bias_error(dim) * kTensorCushion);
}

// No code whose lower bound is above this ties or beats one whose upper bound is `upper`. Where the
// bounds prove nothing, it lets in every code that is not absent.
VQ_DEVICE float tensor_threshold(const Search& search, int64_t problem, RowTerms row,
                                 double upper) {
  const Transform transform = *search.packed.transforms[problem];
  const double limit =
      upper + (search.real() == Dtype::kFloat64
                   ? metric_tie_slack<double>(search.question.metric, transform, row.square, upper)
                   : metric_tie_slack<float>(search.question.metric, transform, row.square, upper));
  return limit < kAbsentCodeScore / 2 ? rounded_up<float>(limit) : kAbsentCodeScore / 2;
}

}  // namespace vqcore::cuda
