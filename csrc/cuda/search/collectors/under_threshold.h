// Lists the codes whose lower bounds are not above their row's threshold. The order of a list
// varies from run to run, and what is chosen from it does not.
#pragma once

#include "cuda/search/screen.h"

namespace vqcore::cuda {

template <class Score>
struct UnderThreshold {
  static constexpr Bound kBound = Bound::kLower;
  static constexpr bool kOneJobABlock = false;

  // For listed rows: a few jobs for each block, so that the last round of them is short.
  static constexpr int kJobsABlock = 3;

  const Score* thresholds;  // (B, N); NaN lists nothing
  CandidateLists lists;     // whose lengths are 0

  template <class Product>
  class Epilogue;
};

template <class Score>
template <class Product>
class UnderThreshold<Score>::Epilogue {
  static constexpr int kOwnRows = Product::kOwnRows;
  static_assert(Product::kOwnCodes <= 32);

 public:
  VQ_DEVICE Epilogue(const UnderThreshold& collector, const Job& job)
      : lists_(collector.lists), job_(job) {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      rows_[row] = job.row(Product::own_row(row));
      thresholds_[row] = job.has_row(Product::own_row(row)) ? collector.thresholds[flat(row)] : NAN;
    }
  }

  // Room is reserved in all the lists before any is written, so that the atomics overlap.
  template <class Bounds>
  VQ_DEVICE void take(Bounds& bounds, int first_position) {
    unsigned found[kOwnRows] = {};
    int starts[kOwnRows] = {};
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
#pragma unroll
      for (int code = 0; code < Product::kOwnCodes; ++code) {
        if (bounds.at(row, code) <= thresholds_[row]) found[row] |= 1u << code;
      }
      if (found[row]) starts[row] = atomicAdd(&lists_.lengths[flat(row)], __popc(found[row]));
    }
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (found[row]) append(row, starts[row], first_position, found[row]);
    }
  }

  VQ_DEVICE void finish() {}

 private:
  VQ_DEVICE int64_t flat(int row) const { return job_.search.flat(job_.problem, rows_[row]); }

  // The one thread that takes a list past its end reports it.
  VQ_DEVICE void append(int row, int start, int first_position, unsigned found) {
    if (start + __popc(found) > lists_.capacity) {
      if (start <= lists_.capacity && lists_.overflow) {
        lists_.overflow.add(job_.search, job_.problem, rows_[row]);
      }
      thresholds_[row] = NAN;
      return;
    }
    int* codes = lists_.codes + flat(row) * lists_.capacity + start;
#pragma unroll 1
    for (; found; found &= found - 1) {
      *codes++ = job_.search.order.code_at(first_position + Product::own_code(__ffs(found) - 1));
    }
  }

  const CandidateLists& lists_;
  const Job& job_;
  int rows_[kOwnRows];
  Score thresholds_[kOwnRows];
};

}  // namespace vqcore::cuda
