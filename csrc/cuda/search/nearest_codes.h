// The exact k nearest of any number of candidates, in order.
#pragma once

#include "cuda/search/metric.h"

namespace vqcore::cuda {

struct alignas(16) Neighbour {
  Estimate estimate;
  int code;

  VQ_DEVICE bool precedes(const Neighbour& other) const {
    return estimate.low < other.estimate.low ||
           (estimate.low == other.estimate.low && code < other.code);
  }
};

// A warp sorts them. This form of the bitonic network only ever moves the lesser of two down, so
// places past the end behave as if they held the greatest, and need not exist.
VQ_DEVICE void warp_sort(Neighbour* all, unsigned count) {
  for (unsigned half = 1; half < count; half *= 2) {
    for (unsigned step = half; step > 0; step /= 2) {
      for (unsigned pair = lane();; pair += kWarp) {
        const unsigned low = 2 * pair - (pair & (step - 1));
        const unsigned high = step == half ? low ^ (2 * half - 1) : low + step;
        if (low >= count) break;
        if (high >= count || !all[high].precedes(all[low])) continue;
        const Neighbour moved = all[low];
        all[low] = all[high];
        all[high] = moved;
      }
      __syncwarp();
    }
  }
}

// Gathers the candidates of one finite row in a buffer of at least k + kWarpTeams places. A whole
// warp makes each call.
template <class Real>
class NearestCodes {
 public:
  VQ_DEVICE NearestCodes(const Search& search, int64_t problem, int row, Neighbour* buffer,
                         int places)
      : row_(search, problem, row), buffer_(buffer), places_(places), k_(search.question.k) {}

  VQ_DEVICE int count() const { return count_; }
  VQ_DEVICE bool has_room() const { return count_ + kWarpTeams <= places_; }

  // Each team offers its own code, or -1. They are kept in the order of the teams.
  VQ_DEVICE void offer(int code) {
    Estimate estimate{};
    bool keeps = false;
    if (code >= 0) {
      estimate = row_.estimate(code);
      keeps = row_.is_finite_code(code, estimate) && estimate.low <= cutoff_ && member() == 0;
    }
    const unsigned keepers = __ballot_sync(kWholeWarp, keeps);
    if (keeps) buffer_[count_ + rank_among(keepers)] = {estimate, code};
    count_ += __popc(keepers);
  }

  // Puts the buffer in exact order, and drops all but the first k. Once no interval that is not a
  // point meets its neighbour's, the order of the intervals is that of the defining distances. That
  // takes three sorts at most: the first round leaves no two intervals that meet, and the second no
  // point inside one.
  VQ_DEVICE void keep_nearest() {
    __syncwarp();
    do {
      warp_sort(buffer_, count_);
    } while (sizeof(Real) == 4 && make_close_calls_exact());
    if (count_ < k_) return;
    count_ = k_;
    cutoff_ = buffer_[k_ - 1].estimate.high;
  }

 private:
  // False if there was none.
  VQ_DEVICE bool make_close_calls_exact() {
    bool found = false;
    for (int first = 0; first < count_; first += kWarp) {
      unsigned close = __ballot_sync(kWholeWarp, is_close_call(first + lane()));
      found |= close != 0;
      __syncwarp();
      // Each team takes those that its own members found.
#pragma unroll 1
      for (close &= team_lanes(); close; close &= close - 1) {
        Neighbour& each = buffer_[first + __ffs(close) - 1];
        Estimate estimate = each.estimate;
        __syncwarp(team_lanes());
        row_.make_exact(each.code, estimate);
        if (member() == 0) each.estimate = estimate;
      }
      __syncwarp();
    }
    return found;
  }

  VQ_DEVICE bool is_close_call(int place) const {
    if (place >= count_) return false;
    const Estimate& own = buffer_[place].estimate;
    if (own.low == own.high) return false;
    return (place > 0 && buffer_[place - 1].estimate.high >= own.low) ||
           (place + 1 < count_ && buffer_[place + 1].estimate.low <= own.high);
  }

  const RowDistances<Real> row_;
  Neighbour* const buffer_;
  const int places_, k_;
  int count_ = 0;
  double cutoff_ = INFINITY;  // k codes are at least this near
};

}  // namespace vqcore::cuda
