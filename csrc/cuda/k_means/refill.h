// The refill step, by one block for each problem.
#pragma once

#include "common/k_means/refill.h"
#include "cuda/runtime/team.h"

namespace vqcore::cuda {

constexpr int kRefillThreads = 512;

// A thread knows the greatest claim among the rows that it owns, those equal to its number modulo
// the block's size, so a pick rereads one thread's rows. Dropped rows get claim 0.
class Claimants {
 public:
  // `claims` is room for one a row, and may be `distances`.
  VQ_DEVICE Claimants(const Rows& x, const double* weights, const double* distances, double* claims)
      : x_(x), claims_(claims) {
    for (int64_t row = threadIdx.x; row < x.count; row += kRefillThreads) {
      claims[row] = refill_claim(weights ? weights[row] : 1, distances[row]);
    }
    own_ = greatest(threadIdx.x, kRefillThreads);
  }

  VQ_DEVICE Claimant front() const { return block_greatest(own_); }

  VQ_DEVICE void drop_with_copies(Claimant front) {
    const int owner = front.row % kRefillThreads;
    if (threadIdx.x == 0) claims_[front.row] = 0;
    __syncthreads();
    const Claimant next = block_greatest(
        greatest(owner + threadIdx.x * kRefillThreads, kRefillThreads * kRefillThreads));
    if (int(threadIdx.x) == owner) own_ = next;

    if (own_.claim != front.claim) return;
    for (int64_t row = own_.row; row < x_.count; row += kRefillThreads) {
      if (claims_[row] == front.claim && are_equal(row, front.row)) claims_[row] = 0;
    }
    own_ = greatest(threadIdx.x, kRefillThreads);
  }

 private:
  VQ_DEVICE Claimant greatest(int64_t first, int64_t stride) const {
    Claimant best{0, 0};
    for (int64_t row = first; row < x_.count; row += stride) {
      if (claims_[row] > best.claim) best = {claims_[row], row};
    }
    return best;
  }

  static VQ_DEVICE Claimant block_greatest(Claimant own) {
    const double claim = block_reduce(own.claim, Greatest{});
    return {claim, block_reduce(own.claim == claim ? own.row : INT64_MAX, Least{})};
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
  double* claims_;
  Claimant own_;
};

// All the block's threads call move(cluster, row) together.
template <class IsEmpty, class Move>
VQ_DEVICE void block_refill(int64_t k, IsEmpty is_empty, Claimants queue, Move move) {
  int64_t own = threadIdx.x;
  const auto next_empty = [&](int64_t from) {
    while (own < k && (own < from || !is_empty(own))) own += kRefillThreads;
    return block_reduce(own, Least{});
  };
  refill_empty_clusters(k, next_empty, queue, move);
}

}  // namespace vqcore::cuda
