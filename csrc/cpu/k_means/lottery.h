// Random draws by weight.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/inline.h"

namespace vqcore::cpu {

// Draws indices in proportion to mass(index); always 0 if there is no mass. It keeps the total of
// each span of indices, so a few changed masses cost only their own spans.
template <class Mass>
class Lottery {
 public:
  Lottery(int64_t count, Mass mass)
      : count_(count),
        mass_(mass),
        totals_(ceil_div(count, kSpan)),
        running_(totals_.size()),
        is_stale_(totals_.size(), true) {}

  void note_change(int64_t index) { is_stale_[index / kSpan] = true; }

  // To be called before the first draw, and after changes.
  void refresh() {
    for (int64_t span = 0; span < int64_t(totals_.size()); ++span) {
      if (!is_stale_[span]) continue;
      double total = 0;
      for (int64_t i = span * kSpan; i < end_of(span); ++i) total += mass_(i);
      totals_[span] = total, is_stale_[span] = false;
    }
    std::partial_sum(totals_.begin(), totals_.end(), running_.begin());
  }

  int64_t draw(double uniform) const {
    const double target = uniform * running_.back();
    const int64_t span =
        std::upper_bound(running_.begin(), running_.end(), target) - running_.begin();
    if (span == int64_t(running_.size())) return 0;
    const double before = span ? running_[span - 1] : 0;
    double total = 0;
    int64_t index = span * kSpan;
    while (index + 1 < end_of(span) && !(before + (total += mass_(index)) > target)) ++index;
    return index;
  }

 private:
  static constexpr int64_t kSpan = 32;

  int64_t end_of(int64_t span) const { return lesser(count_, (span + 1) * kSpan); }

  const int64_t count_;
  Mass mass_;
  std::vector<double> totals_, running_;
  std::vector<char> is_stale_;
};

}  // namespace vqcore::cpu
