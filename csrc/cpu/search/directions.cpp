#include "cpu/search/directions.h"

#include <algorithm>
#include <cmath>

#include "common/bound.h"
#include "common/philox.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/parallel.h"

namespace vqcore::cpu {
namespace {

std::vector<const float*> pointers(const Matrix& matrix) {
  std::vector<const float*> all(matrix.count());
  for (int64_t i = 0; i < matrix.count(); ++i) all[i] = matrix[i];
  return all;
}

// Adds to out[i] the sum over j of weights[i][j] * terms[j].
void add_weighted(const Matrix& weights, RowList<float> terms, Matrix& out, int64_t first) {
  std::vector<float*> rows(weights.count());
  for (int64_t i = 0; i < weights.count(); ++i) rows[i] = out[first + i];
  // A few terms at a time, so that they stay in the cache.
  for (int64_t j = 0; j < terms.count; j += 64) {
    kernels<float>().softmax.weighted_sums(
        {weights[0] + j, weights.dim(), 1}, {terms.rows + j, lesser<int64_t>(64, terms.count - j)},
        out.dim(), rows.data(), weights.count(), Output::kAdd, {});
  }
}

Matrix dot_products(RowList<float> a, RowList<float> b, int64_t dim) {
  Matrix products(a.count, b.count);
  kernels<float>().softmax.dot_products(a, b, dim, products[0], b.count, {});
  return products;
}

void fill_at_random(float* vector, int64_t dim, uint64_t stream) {
  uint64_t state = uint64_t(philox_uniform(1, stream, 0) * 0x1p53);
  for (int64_t j = 0; j < dim; ++j) {
    state = state * 6364136223846793005 + 1442695040888963407;
    vector[j] = float(int32_t(state >> 32)) * 0x1p-31f;
  }
}

// Gram-Schmidt, again where a vector lost most of its length. One that loses all is replaced.
void orthonormalize(Matrix& vectors) {
  const std::vector<const float*> all = pointers(vectors);
  const int64_t dim = vectors.dim();
  for (int64_t i = 0; i < vectors.count(); ++i) {
    double left = normalize(vectors[i], dim);
    for (int attempt = 0; attempt < 6; ++attempt) {
      if (!(left > 1e-5) && (attempt > 0 || !(left > 0))) {
        fill_at_random(vectors[i], dim, i * 6 + attempt);
        normalize(vectors[i], dim);
      }
      Matrix shares = dot_products({&all[i], 1}, {all.data(), i}, dim);
      for (int64_t j = 0; j < i; ++j) shares[0][j] = -shares[0][j];
      add_weighted(shares, {all.data(), i}, vectors, i);
      if ((left = normalize(vectors[i], dim)) > 0.1) break;
    }
  }
}

}  // namespace

Matrix Matrix::columns(int64_t begin, int64_t end) const {
  Matrix part(count_, end - begin);
  for (int64_t i = 0; i < count_; ++i) std::copy_n((*this)[i] + begin, end - begin, part[i]);
  return part;
}

Matrix dot_products(const Matrix& a, const Matrix& b) {
  return dot_products({pointers(a).data(), a.count()}, {pointers(b).data(), b.count()}, a.dim());
}

double normalize(float* vector, int64_t dim) {
  const double norm = kernels<float>().norm(vector, dim);
  if (!(norm > 0x1p-100)) return 0;
  const float factor = float(1 / norm);
  for (int64_t j = 0; j < dim; ++j) vector[j] *= factor;
  return norm;
}

// Orthogonal iteration, from the sample's own vectors.
Matrix principal_directions(const Matrix& sample, int64_t count, int64_t iterations,
                            Runtime& runtime) {
  const int64_t dim = sample.dim();
  const std::vector<const float*> vectors = pointers(sample);
  Matrix directions(count, dim);
  for (int64_t i = 0; i < count && sample.count() > 0; ++i)
    std::copy_n(sample[i * sample.count() / count], dim, directions[i]);
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    Matrix next(count, dim);
    const std::vector<const float*> current = pointers(directions);
    for_each_range(runtime, count, 24, [&](int64_t begin, int64_t end) {
      const RowList<float> all{vectors.data(), sample.count()};
      add_weighted(dot_products({&current[begin], end - begin}, all, dim), all, next, begin);
    });
    orthonormalize(directions = std::move(next));
  }
  return directions;
}

void spread_evenly(Matrix& directions) {
  const int64_t count = directions.count();
  Matrix turn(count, count), turned(count, directions.dim());
  for (int64_t i = 0; i < count; ++i) fill_at_random(turn[i], count, uint64_t(1) << 32 | i);
  add_weighted(turn, {pointers(directions).data(), count}, turned, 0);
  orthonormalize(directions = std::move(turned));
}

// The Frobenius norm, with products summed in float64.
double distance_from_orthonormal(const Matrix& directions) {
  const int64_t count = directions.count(), dim = directions.dim();
  double total = 0;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      const double off = kernels<float>().dot(directions[i], directions[j], dim) - (i == j);
      total += off * off * (i == j ? 1 : 2);
    }
  }
  return std::sqrt(total) + 2 * double(count) * defining_error(dim);
}

}  // namespace vqcore::cpu
