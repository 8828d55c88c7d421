// Keeps the least upper bound in each of many groups of codes. The groups share no code, so the
// k-th least of these bounds the score of a row's k-th best code. It costs one instruction a bound.
#pragma once

#include "cuda/search/screen.h"

namespace vqcore::cuda {

// A group is codes that one thread meets one after another.
struct Groups {
  int size;        // codes in a group
  int per_thread;  // in each split; those left over are empty
  int per_row;

  // Among G random groups, the k-th least minimum has about -G log(1 - k / G) codes at or under it.
  // That is 1.22 k for G = 3 k. The 16 keep a small k from bad luck.
  static int64_t wanted(int64_t k) { return 3 * k + 16; }

  Groups(const Search& search, const Tiling& tiling, int splits) {
    const int64_t own_codes =
        ceil_div(tiling.code_tiles(search), splits) * tiling.codes / tiling.row_threads;
    size = int(greater<int64_t>(1, search.database.codes.count / wanted(search.question.k)));
    per_thread = int(ceil_div(own_codes, size));
    per_row = splits * per_thread * tiling.row_threads;
  }
};

template <class Score>
struct GroupMinima {
  static constexpr Bound kBound = Bound::kUpper;
  static constexpr bool kOneJobABlock = false;

  Groups groups;
  Score* minima;  // out (B, N, groups.per_row), by entry; infinite for an empty group

  template <class Product>
  class Epilogue;
};

template <class Score>
template <class Product>
class GroupMinima<Score>::Epilogue {
  static constexpr int kOwnRows = Product::kOwnRows;

 public:
  VQ_DEVICE Epilogue(const GroupMinima& collector, const Job& job)
      : collector_(collector), job_(job), room_(collector.groups.size) {
#pragma unroll
    for (Score& least : least_) least = INFINITY;
  }

  // A NaN is dropped by fmin.
  template <class Bounds>
  VQ_DEVICE void take(Bounds& bounds, int) {
#pragma unroll
    for (int code = 0; code < Product::kOwnCodes; ++code) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row)
        least_[row] = fmin(least_[row], bounds.at(row, code));
      if (--room_ == 0) close_group();
    }
  }

  VQ_DEVICE void finish() {
#pragma unroll 1
    while (closed_ < collector_.groups.per_thread) close_group();
  }

 private:
  VQ_DEVICE void close_group() {
    const Groups& groups = collector_.groups;
    const int group =
        (job_.split * groups.per_thread + closed_++) * Product::kRowThreads + Product::row_thread();
    const int64_t first = job_.search.flat(job_.problem, job_.first_entry);
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const int place = Product::own_row(row);
      if (job_.has_row(place)) {
        collector_.minima[(first + place) * groups.per_row + group] = least_[row];
      }
      least_[row] = INFINITY;
    }
    room_ = groups.size;
  }

  const GroupMinima& collector_;
  const Job& job_;
  int room_, closed_ = 0;
  Score least_[kOwnRows];
};

}  // namespace vqcore::cuda
