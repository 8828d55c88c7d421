// Keeps each row's two least lower bounds, and the position of the least.
#pragma once

#include "cuda/runtime/team.h"
#include "cuda/search/screen.h"

namespace vqcore::cuda {

// Those of one row, over one part of the codebook.
struct Leaders {
  float best, second;
  int position;

  VQ_DEVICE void merge(const Leaders& other) {
    second = fminf(fminf(second, other.second), fmaxf(best, other.best));
    if (other.best < best) position = other.position;
    best = fminf(best, other.best);
  }
};

// A bound's lowest bits, its index bits, are replaced by which of the thread's codes it is for, so
// that following the best code costs one instruction a bound.
struct TwoLeast {
  static constexpr Bound kBound = Bound::kLower;
  static constexpr bool kOneJobABlock = true;
  static constexpr uint32_t kIndexBits = 15;  // four bits, which tensor_sum_error allows for

  Leaders* leaders;  // out (B, parts, N)

  // As data, since with two constants setting the index bits would take two instructions.
  uint32_t value_bits = ~kIndexBits;

  // Each team of each split writes one part.
  static int parts(const Tiling& tiling, int splits) { return splits * tiling.row_threads / kTeam; }

  template <class Product>
  class Epilogue;
};

// The members of a team must have the same rows, as they do in a tensor core's sums.
template <class Product>
class TwoLeast::Epilogue {
  static constexpr int kOwnRows = Product::kOwnRows, kOwnCodes = Product::kOwnCodes;
  static_assert(kOwnCodes <= kIndexBits + 1);

 public:
  VQ_DEVICE Epilogue(const TwoLeast& collector, const Job& job) : collector_(collector), job_(job) {
#pragma unroll
    for (Leaders& row : leaders_) row = {INFINITY, INFINITY, 0};
  }

  template <class Bounds>
  VQ_DEVICE void take(Bounds& bounds, int first_position) {
    const bool is_late = first_position >= job_.first_tile * Product::kCodes + kLateCodes;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (is_late && !could_lead(bounds, row)) continue;
      float best = INFINITY;
#pragma unroll
      for (int code = 0; code < kOwnCodes; ++code) {
        float& bound = bounds.at(row, code);
        bound = bit_cast<float>((bit_cast<uint32_t>(bound) & collector_.value_bits) | code);
        best = code == 0 ? bound : fminf(best, bound);
      }

      // The index bits make the bounds distinct. Rounded down, best - best is -0, which as an
      // integer is above every other gap. Subtracting runs at twice the rate of comparing, on other
      // units.
      uint32_t gap = UINT32_MAX;
#pragma unroll
      for (int code = 0; code < kOwnCodes; ++code) {
        gap = min(gap, bit_cast<uint32_t>(__fsub_rd(bounds.at(row, code), best)));
      }
      leaders_[row].merge({best, __fadd_rd(best, bit_cast<float>(gap)), first_position});
    }
  }

  VQ_DEVICE void finish() {
    const int64_t part =
        (job_.problem * job_.splits + job_.split) * (Product::kRowThreads / kTeam) +
        Product::row_thread() / kTeam;
    Leaders* to = collector_.leaders + part * job_.entries + job_.first_entry;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      Leaders mine = leaders_[row];
      mine.position += Product::own_code(bit_cast<uint32_t>(mine.best) & kIndexBits);
#pragma unroll
      for (int step = 1; step < kTeam; step *= 2) {
        mine.merge({__shfl_xor_sync(kWholeWarp, mine.best, step),
                    __shfl_xor_sync(kWholeWarp, mine.second, step),
                    __shfl_xor_sync(kWholeWarp, mine.position, step)});
      }
      if (member() == 0 && job_.has_row(Product::own_row(row))) to[Product::own_row(row)] = mine;
    }
  }

 private:
  // The n-th block changes a thread's leaders with a chance of 2 / n. From n = 48 on, no lane of a
  // warp needs it often enough to pay for finding that out.
  static constexpr int kLateCodes = 48 * kOwnCodes * Product::kRowThreads;

  template <class Bounds>
  VQ_DEVICE bool could_lead(Bounds& bounds, int row) const {
    float least = bounds.at(row, 0);
#pragma unroll
    for (int code = 1; code < kOwnCodes; ++code) least = fminf(least, bounds.at(row, code));
    return least < leaders_[row].second;
  }

  const TwoLeast& collector_;
  const Job& job_;
  Leaders leaders_[kOwnRows];  // `position` is the first of the best one's block, until the end
};

}  // namespace vqcore::cuda
