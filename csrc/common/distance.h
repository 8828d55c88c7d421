// The sums behind every distance, which all backends compute to the same bits.
// Build without floating-point contraction: a fused multiply-add would change them.
//
// A pair is a row and a code. It has squared_distance(), dot(), row_norm(), code_norm() and
// rescaled(), from which a metric makes its distance. Pairs are of two kinds:
//
// In order. Each sum is in float64, in index order. This gives the defining distance, which alone
// decides which code is nearer, and the reported distance of float64 operands.
//
// In lanes. This gives the reported distance of other operands: what ops return, and what seeding
// and Lloyd weigh rows by. Lane j of 16 adds the terms at j, j + 16, ... in order; then lane j
// takes in lane j + 8, j + 4, j + 2 and j + 1. Squared differences are summed in float32, or in
// order where that sum is not trusted. Products can cancel, so they are summed in float64, where
// they are exact and may be fused. A norm is the root of a vector's dot product with itself.
#pragma once

#include <cmath>

#include "common/inline.h"

namespace vqcore {

constexpr int kDistanceLanes = 16;

// False where the float32 sum may have overflowed, or lost squares to underflow: 2^22 of them lose
// at most 2^-127, far under one rounding of a sum this large.
VQ_INLINE bool is_trusted_distance(float lane_sum) {
  return lane_sum >= 0x1p-70f && lane_sum <= 0x1p127f;
}

// The power of two that takes a vector's largest magnitude to [1, 2), kept to a normal number.
VQ_INLINE double rescaling(double peak) {
  const int64_t exponent = int64_t(bit_cast<uint64_t>(peak) >> 52) - 1023;
  return bit_cast<double>(uint64_t(1023 - greater<int64_t>(-1022, lesser<int64_t>(exponent, 1022)))
                          << 52);
}

template <class Real>
struct InOrder {
  const Real *row, *code;
  int64_t dim;
  double row_scale = 1, code_scale = 1;  // of products and norms

  VQ_INLINE double squared_distance() const {
    double sum = 0;
    for (int64_t i = 0; i < dim; ++i) {
      const double difference = double(row[i]) - double(code[i]);
      sum += difference * difference;
    }
    return sum;
  }

  VQ_INLINE double dot() const { return dot(row, row_scale, code, code_scale); }
  VQ_INLINE double row_norm() const { return sqrt(dot(row, row_scale, row, row_scale)); }
  VQ_INLINE double code_norm() const { return sqrt(dot(code, code_scale, code, code_scale)); }

  // Each vector times its rescaling(). Float32 values are too small for that to change a cosine.
  VQ_INLINE InOrder rescaled() const {
    if (sizeof(Real) == 4) return *this;
    return {row, code, dim, rescaling(peak(row)), rescaling(peak(code))};
  }

 private:
  VQ_INLINE double dot(const Real* a, double a_scale, const Real* b, double b_scale) const {
    double sum = 0;
    for (int64_t i = 0; i < dim; ++i) sum += (a[i] * a_scale) * (b[i] * b_scale);
    return sum;
  }

  VQ_INLINE double peak(const Real* vector) const {
    double largest = 0;
    for (int64_t i = 0; i < dim; ++i) largest = greater(largest, fabs(double(vector[i])));
    return largest;
  }
};

template <class Real>
VQ_INLINE double defining_distance(const Real* x, const Real* code, int64_t dim) {
  return InOrder<Real>{x, code, dim}.squared_distance();
}

}  // namespace vqcore
