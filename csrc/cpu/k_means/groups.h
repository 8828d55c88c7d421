// Rows sorted by cluster. Each cluster is then summed by one thread, in row order.
#pragma once

#include <numeric>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"

namespace vqcore::cpu {

class Groups {
 public:
  // Sorts rows row_at(0), ..., row_at(count - 1). Those outside [0, groups) are left out.
  template <class RowAt, class GroupOf>
  Groups(int64_t count, int64_t groups, RowAt row_at, GroupOf group_of) : starts_(groups + 2) {
    const auto for_each_row = [&](auto visit) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = row_at(i), group = group_of(row);
        if (group >= 0 && group < groups) visit(row, group);
      }
    };
    for_each_row([&](int64_t, int64_t group) { ++starts_[group + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    members_ = Array<int64_t>(starts_.back());
    for_each_row([&](int64_t row, int64_t group) { members_[starts_[group + 1]++] = row; });
  }

  template <class GroupOf>
  Groups(int64_t count, int64_t groups, GroupOf group_of)
      : Groups(count, groups, [](int64_t i) { return i; }, group_of) {}

  int64_t size(int64_t group) const { return starts_[group + 1] - starts_[group]; }

  const int64_t* members(int64_t group) const { return members_.data() + starts_[group]; }

  // Groups to a task, for rows of this length.
  int64_t groups_per_task(int64_t dim) const {
    const int64_t groups = int64_t(starts_.size()) - 2;
    return task_size((members_.size() / groups + 2) * (20 + dim / 2));
  }

  // Calls visit(member) for each member in order, and prefetch(member) a few members earlier.
  template <class Prefetch, class Visit>
  void for_each_ahead(int64_t group, Prefetch prefetch, Visit visit) const {
    constexpr int64_t kAhead = 6;
    for (int64_t at = starts_[group]; at < starts_[group + 1]; ++at) {
      if (at + kAhead < members_.size()) prefetch(members_[at + kAhead]);
      visit(members_[at]);
    }
  }

  // Calls visit(row, values) for each member, in order.
  template <class Real, class Visit>
  void for_each_member(int64_t group, const RowReader<Real>& read, Visit visit) const {
    for_each_ahead(
        group, [&](int64_t row) { read.prefetch(row); },
        [&](int64_t row) { visit(row, read(row)); });
  }

 private:
  std::vector<int64_t> starts_;
  Array<int64_t> members_;
};

}  // namespace vqcore::cpu
