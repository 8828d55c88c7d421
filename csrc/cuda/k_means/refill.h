// The rows that empty clusters move to.
#pragma once

#include "cuda/runtime/team.h"

namespace vqcore::cuda {

struct FarRow {
  double distance;
  int64_t row;
};

// Hands out one problem's rows to a whole block: farthest first, then lowest first, and never two
// equal ones. A thread knows the farthest of the rows that it owns, those equal to its number
// modulo the block's size, so a pick rereads one thread's rows. Spent rows get distance 0.
class FarRows {
 public:
  static constexpr int kOwners = 512;  // the size of the block

  VQ_DEVICE FarRows(const Rows& x, const double* weights, double* distances)
      : x_(x), weights_(weights), distances_(distances), own_(farthest(threadIdx.x, kOwners)) {}

  // Its distance is 0 if none is left.
  VQ_DEVICE FarRow peek() const { return block_farthest(own_); }

  VQ_DEVICE void spend(FarRow spent) {
    const int owner = spent.row % kOwners;
    if (threadIdx.x == 0) distances_[spent.row] = 0;
    __syncthreads();
    const FarRow next = block_farthest(farthest(owner + threadIdx.x * kOwners, kOwners * kOwners));
    if (int(threadIdx.x) == owner) own_ = next;

    // Its copies lie at the same distance.
    if (own_.distance != spent.distance) return;
    for (int64_t row = own_.row; row < x_.count; row += kOwners) {
      if (distances_[row] == spent.distance && are_equal(row, spent.row)) distances_[row] = 0;
    }
    own_ = farthest(threadIdx.x, kOwners);
  }

 private:
  VQ_DEVICE FarRow farthest(int64_t first, int64_t stride) const {
    FarRow best{0, 0};
    for (int64_t row = first; row < x_.count; row += stride) {
      const double distance = !weights_ || weights_[row] > 0 ? distances_[row] : 0;
      if (distance > best.distance) best = {distance, row};
    }
    return best;
  }

  static VQ_DEVICE FarRow block_farthest(FarRow own) {
    const double distance = block_reduce(own.distance, Greatest{});
    return {distance, block_reduce(own.distance == distance ? own.row : INT64_MAX, Least{})};
  }

  VQ_DEVICE bool are_equal(int64_t a, int64_t b) const {
    for (int64_t column = 0; column < x_.dim; ++column) {
      if (load_element<double>(vector_at(x_, 0, a), column) !=
          load_element<double>(vector_at(x_, 0, b), column)) {
        return false;
      }
    }
    return true;
  }

  const Rows x_;
  const double* weights_;
  double* distances_;
  FarRow own_;
};

}  // namespace vqcore::cuda
