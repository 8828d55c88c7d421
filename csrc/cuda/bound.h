// The error bounds of the GPU's tile products. docs/cuda.md derives them.
#pragma once

#include "common/bound.h"

namespace vqcore {

// The tensor-core screen starts each sum from floor - row_error * code_error and adds -a'.b', which
// gives a lower bound on the score.

// Within these limits no sum overflows, and kTensorCushion covers every second-order term.
constexpr int64_t kMaxTensorDim = 1 << 16;
constexpr float kMaxTensorRowSquare = 0x1p80f;
constexpr float kTensorCushion = 1 + 0x1p-5f;

// Error of a tensor-core sum, relative to the sum of its terms' sizes. Tensor cores truncate: 2^-19
// for each instruction, and as much again for the starting value and for the tag in the low bits.
VQ_INLINE float tensor_sum_error(int64_t dim) {
  return float(round_up(dim, 32) / 16 + 2) * 0x1p-19f;
}

// A code's floor is its measured |b|^2 / 2, less this share.
VQ_INLINE float tensor_floor_error(int64_t dim) {
  return (tensor_sum_error(dim) + sum_error(dim / 32 + 24)) * kTensorCushion;
}

// A row's typical error for each unit of its norm. Any value is sound; this one is tight.
VQ_INLINE float tensor_typical_error(int64_t dim) {
  return 0x1p-12f + tensor_sum_error(dim) + kScalingError;
}

// Allows for squares that were lost to underflow.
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

// How far a score can lie above the screen's lower bound.
VQ_INLINE double tensor_score_width(float row_error, float code_error, float floor, int64_t dim) {
  return 2 * (double(row_error) * code_error +
              double(floor) * tensor_floor_error(dim) * kTensorCushion);
}

// Distances summed from differences in Real, in any order: a code whose sum is above this cannot
// be nearer than one whose sum is `best`. Infinite where the sums prove nothing.
template <class Real>
VQ_INLINE Real plain_limit(Real best, int64_t dim) {
  constexpr bool kDouble = sizeof(Real) == 8;
  const Real spread = 4 * Real(dim + 4) * Real(kDouble ? 0x1p-52 : 0x1p-24);
  const Real limit = best * (1 + spread) + Real(kDouble ? 0x1p-1000 : 0x1p-120);
  return spread <= Real(0.5) && limit <= Real(kDouble ? 0x1p1023 : 0x1p127) ? limit : INFINITY;
}

}  // namespace vqcore
