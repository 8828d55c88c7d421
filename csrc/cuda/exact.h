// The two distances of common/distance.h, computed by a team to the same bits, and the contest
// that finds the nearest of a few codes with them.
#pragma once

#include "common/distance.h"
#include "cuda/bound.h"
#include "cuda/team.h"

namespace vqcore::cuda {

// The running sum passes from member to member, which keeps it in index order.
VQ_DEVICE double team_defining_distance(const Vector& x, const Vector& code) {
  double sum = 0;
  for (int64_t start = 0; start < x.dim; start += Strip<double>::kWidth) {
    Strip<double> squares = load_strip<double>(x, start);
    const Strip<double> other = load_strip<double>(code, start);
#pragma unroll
    for (int i = 0; i < Strip<double>::kSize; ++i) {
      const double difference = squares.at[i] - other.at[i];
      squares.at[i] = difference * difference;
    }
#pragma unroll
    for (int i = 0; i < Strip<double>::kSize; i += 4) {
#pragma unroll
      for (int turn = 0; turn < kTeam; ++turn) {
        sum = sum + squares.at[i] + squares.at[i + 1] + squares.at[i + 2] + squares.at[i + 3];
        sum = from_member(sum, turn);
      }
    }
  }
  return sum;
}

// Member m holds lanes 4m to 4m + 3 of the float32 sum.
template <class Real>
VQ_DEVICE double team_reported_distance(const Vector& x, const Vector& code) {
  if constexpr (sizeof(Real) == 4) {
    static_assert(kDistanceLanes == 4 * kTeam);
    float lanes[4] = {};
    for (int64_t start = 0; start < x.dim; start += Strip<float>::kWidth) {
      const Strip<float> left = load_strip<float>(x, start), right = load_strip<float>(code, start);
#pragma unroll
      for (int i = 0; i < Strip<float>::kSize; ++i) {
        const float difference = left.at[i] - right.at[i];
        lanes[i % 4] += difference * difference;
      }
    }
#pragma unroll
    for (float& sum : lanes) sum = team_sum(sum);
    const float sum = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
    if (is_trusted_distance(sum)) return sum;
  }
  return team_defining_distance(x, code);
}

// Keeps the nearest finite code that one finite row has been offered, in any order. A whole team
// calls it with the same arguments.
template <class Real>
class Contest {
 public:
  // -1 until a finite code is offered.
  VQ_DEVICE int winner() const { return winner_; }

  VQ_DEVICE void offer(const Vector& x, const Rows& codebook, int64_t problem, int index) {
    const Vector code = vector_at(codebook, problem, index);
    const double reported = team_reported_distance<Real>(x, code);
    // Only float64 operands can be finite and have a distance that overflows.
    if (!is_finite(reported) && (sizeof(Real) == 4 || !is_finite_vector<Real>(code))) return;

    const double margin = reported_margin<Real>(x.dim);
    double defining = sizeof(Real) == 8 ? reported : kUnknown;
    if (winner_ >= 0 && reported_ <= reported * margin) {
      if (reported > reported_ * margin) return;
      if constexpr (sizeof(Real) == 4) {
        defining = team_defining_distance(x, code);
        if (defining_ == kUnknown) {
          defining_ = team_defining_distance(x, vector_at(codebook, problem, winner_));
        }
      }
      if (defining > defining_ || (defining == defining_ && index > winner_)) return;
    }
    winner_ = index;
    reported_ = reported;
    defining_ = defining;
  }

 private:
  static constexpr double kUnknown = -1;

  int winner_ = -1;
  double reported_ = 0, defining_ = kUnknown;
};

}  // namespace vqcore::cuda
