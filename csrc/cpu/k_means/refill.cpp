// The refill step, with a heap for its queue.
#include "common/k_means/refill.h"

#include <algorithm>
#include <vector>

#include "cpu/k_means/weighted_rows.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/ops.h"

namespace vqcore::cpu {
namespace {

class Claimants {
 public:
  Claimants(const WeightedRows& x, const double* distances) : dim_(x.dim), read_(x, 2) {
    for (int64_t row = 0; row < x.count; ++row) {
      const double claim = refill_claim(x.weight(row), distances[row]);
      if (claim > 0) heap_.push_back({claim, row});
    }
    std::make_heap(heap_.begin(), heap_.end(), comes_later);
  }

  Claimant front() {
    while (!heap_.empty() && was_dropped(heap_.front())) {
      std::pop_heap(heap_.begin(), heap_.end(), comes_later);
      heap_.pop_back();
    }
    return heap_.empty() ? Claimant{0, 0} : heap_.front();
  }

  // The rows leave the heap only as they reach its front.
  void drop_with_copies(Claimant front) {
    if (!dropped_.empty() && dropped_.back().claim != front.claim) dropped_.clear();
    dropped_.push_back(front);
  }

 private:
  static bool comes_later(Claimant a, Claimant b) {
    return a.claim != b.claim ? a.claim < b.claim : a.row > b.row;
  }

  bool was_dropped(Claimant next) const {
    if (dropped_.empty() || dropped_.back().claim != next.claim) return false;
    const double* values = read_(next.row, 0);
    return std::any_of(dropped_.begin(), dropped_.end(), [&](Claimant other) {
      return other.row == next.row || std::equal(values, values + dim_, read_(other.row, 1));
    });
  }

  const int64_t dim_;
  const RowReader<double> read_;
  std::vector<Claimant> heap_, dropped_;  // of those dropped, the ones with the latest claim
};

}  // namespace

void refill(const RefillParams& params, Runtime&) {
  const WeightedRows x(params.x, params.weights, 0);
  const auto next_empty = [&](int64_t from) {
    return std::find(params.is_empty + from, params.is_empty + params.k, true) - params.is_empty;
  };
  Claimants queue(x, params.distances);
  std::fill_n(params.rows, params.k, -1);
  refill_empty_clusters(params.k, next_empty, queue,
                        [&](int64_t cluster, int64_t row) { params.rows[cluster] = row; });
}

}  // namespace vqcore::cpu
