// The exact nearest of a few candidates.
#pragma once

#include "cuda/search/metric.h"

namespace vqcore::cuda {

// Keeps the nearest finite code that one finite row has been offered, in any order. A whole team
// calls it with the same arguments.
template <class Real>
class BestCode {
 public:
  VQ_DEVICE BestCode(const Search& search, int64_t problem, int row) : row_(search, problem, row) {}

  // -1 until a finite code is offered.
  VQ_DEVICE int code() const { return code_; }
  VQ_DEVICE const Estimate& estimate() const { return estimate_; }
  VQ_DEVICE const RowDistances<Real>& distances() const { return row_; }

  VQ_DEVICE void offer(int code) {
    Estimate estimate = row_.estimate(code);
    if (!row_.is_finite_code(code, estimate)) return;
    if (code_ >= 0 && estimate.high >= estimate_.low) {
      if (estimate.low > estimate_.high) return;
      // Each is made exact in turn, and they change places twice: the sums are then inlined once.
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        row_.make_exact(code, estimate);
        exchange(code, code_);
        exchange(estimate, estimate_);
      }
      if (estimate.low > estimate_.low || (estimate.low == estimate_.low && code > code_)) return;
    }
    code_ = code;
    estimate_ = estimate;
  }

 private:
  template <class T>
  static VQ_DEVICE void exchange(T& a, T& b) {
    const T first = a;
    a = b;
    b = first;
  }

  const RowDistances<Real> row_;
  int code_ = -1;
  Estimate estimate_{};
};

// The answer for a zero row that is equally far from all codes; -1 if no code is finite.
VQ_DEVICE int first_finite_code(const Search& search, int64_t problem) {
  const CodeSummary* summaries = search.packed.summaries[problem];
  for (int code = 0; code < search.database.codes.count; ++code) {
    if (summaries[code].lower == summaries[code].lower) return code;
  }
  return -1;
}

}  // namespace vqcore::cuda
