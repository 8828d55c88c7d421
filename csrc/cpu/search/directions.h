// The little linear algebra that finds a sample's principal directions.
#pragma once

#include <vector>

#include "common/backend.h"
#include "cpu/softmax/kernels.h"

namespace vqcore::cpu {

// Vectors of one length. They start as zeros.
class Matrix {
 public:
  Matrix(int64_t count, int64_t dim) : count_(count), dim_(dim), values_(count * dim) {}

  int64_t count() const { return count_; }
  int64_t dim() const { return dim_; }
  float* operator[](int64_t i) { return values_.data() + i * dim_; }
  const float* operator[](int64_t i) const { return values_.data() + i * dim_; }

  void keep_first(int64_t count) { count_ = count; }
  Matrix columns(int64_t begin, int64_t end) const;

 private:
  int64_t count_, dim_;
  std::vector<float> values_;
};

// Of each of a's vectors with each of b's.
Matrix dot_products(const Matrix& a, const Matrix& b);

// Returns its former norm. A vector that has no direction stays as it is.
double normalize(float* vector, int64_t dim);

// Orthonormal, and roughly in the order of the sample's variance along them. At most dim of them.
Matrix principal_directions(const Matrix& sample, int64_t count, int64_t iterations,
                            Runtime& runtime);

// Turns them within the space that they span, so that no element of a projection stands out and
// takes all the levels of a byte.
void spread_evenly(Matrix& directions);

// At least the spectral norm of D D^T - I.
double distance_from_orthonormal(const Matrix& directions);

}  // namespace vqcore::cpu
