// The hierarchical softmax's part of the kernel table. Matrices are lists of row pointers, so a
// class's words and rows are multiplied where they lie, with no gathering or packing.
#pragma once

#include <cstdint>

namespace vqcore::cpu {

template <class Real>
struct RowList {
  const Real* const* rows;
  int64_t count;
};

// Element (i, j) is data[i * row_stride + j * column_stride].
template <class Real>
struct Coefficients {
  const Real* data;
  int64_t row_stride, column_stride;
};

// Rows that a kernel fetches into the second cache while it works. A class's words lie scattered,
// and are read twice as fast this way, a row at a time, as when the arithmetic waits for them.
struct Lookahead {
  const void* const* rows;
  int64_t count, row_bytes;
};

// kStream sets, past the caches, which saves reading the old bytes. Its rows are whole cache lines.
enum class Output { kSet, kAdd, kStream };

// A logit's log-probability is (logit - peak) - log_sum, which is never above 0.
template <class Real>
struct Normalizer {
  Real peak, log_sum;
};

template <class Real>
struct SoftmaxKernels {
  // out[i * stride + j] = x[i] . weights[j], with bits that depend on those two rows alone.
  void (*dot_products)(RowList<Real> x, RowList<Real> weights, int64_t dim, Real* out,
                       int64_t stride, const Lookahead&);

  // out[i] gets the sum over j of coefficient (i, j) * terms[j].
  void (*weighted_sums)(Coefficients<Real>, RowList<Real> terms, int64_t dim, Real* const* out,
                        int64_t count, Output, const Lookahead&);

  Normalizer<Real> (*normalizer)(const Real* logits, int64_t count);

  // Replaces each logit by scale * its probability.
  void (*to_probabilities)(Real* logits, int64_t count, Normalizer<Real>, Real scale);
};

}  // namespace vqcore::cpu
