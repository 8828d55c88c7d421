// The nearest of thousands of codes, for many rows that lie in few dimensions or in clumps.
//
// Rows are grouped around pivots. A row at distance a from its group's centre, with some code at
// distance u, can have no nearer one beyond a + u of that centre. So each group packs a few nested
// balls of codes, and a row searches the smallest that proves its answer. A ball is also centred on
// its own codes, which sharpens the screen.
#pragma once

#include <functional>
#include <span>

#include "cpu/search/index.h"

namespace vqcore::cpu {

template <class Real>
class Neighbourhoods {
 public:
  struct Request {
    // A reported distance past which no code is wanted. With the runner-up it is only a guess.
    std::function<double(int64_t row)> reach;

    // As Index gives it. The radius is then at most the runner-up's distance, if that is wanted.
    std::function<void(int64_t row, const Answer<Real>&)> found;
    bool wants_runner_up;
  };

  // The codes must be Real.
  Neighbourhoods(const Rows& x, const Rows& codes, Runtime& runtime);

  // The time that it is expected to take for most of x, over that of Index. It is at most 1.
  double relative_cost() const { return relative_cost_; }

  // Whether it is quicker for so many of x's rows than the index, which may sketch its codes.
  bool beats(Index<Real>& index, double rows, const Question& question) const {
    return !index.expect(x_, rows, question, relative_cost_) && relative_cost_ < 1;
  }

  void search(std::span<const int64_t> rows, const Request& request) const;

 private:
  class Group;

  double estimate_share_searched() const;

  const Rows x_, codes_;
  Runtime& runtime_;
  double relative_cost_ = 1;
};

}  // namespace vqcore::cpu
