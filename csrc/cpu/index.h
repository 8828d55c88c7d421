// One problem's codes, ready to be searched from any number of threads. It chooses the tile product
// and runs the collectors.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/packed_codes.h"

namespace vqcore::cpu {

constexpr double kSkipRow = -1;

enum class Wanted { kNearest, kRunnerUpToo };

template <class Real>
class Index {
 public:
  // `codes` must outlive this.
  Index(const Rows& codes, Runtime& runtime);

  const Real* code(int64_t index) const { return codes_[index]; }

  double scale() const { return first_->screen().transform.scale; }

  // Rows of x that make a task.
  int64_t task_rows(const Rows& x) const {
    const int64_t cycles_per_row = 200 + codes_.count * (codes_.dim + 16) / 64;
    // Several blocks to a task, so that each can fetch the next; but tasks enough to share out.
    const int64_t blocks = std::clamp<int64_t>(x.count / (32 * kBlockRows), 1, 16);
    return task_size(cycles_per_row, blocks * kBlockRows);
  }

  // Finds the nearest code of x's rows. radius_of(row) is kSkipRow, or that of the row's Query.
  template <class Radius, class Found>
  void assign(const Rows& x, Radius radius_of, Found found, Wanted wanted = Wanted::kNearest);

  // At most kBlockRows queries.
  void search(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming);

  // See Trials and Collectors::try_rows.
  float screen_radius(double distance) const;
  void try_rows(const Trials<Real>& trials, int64_t begin, int64_t end, double* gains) const;

  // At most kBlockRows rows. See Collectors::bound_rows.
  void bound_rows(TableRow<Real>* rows, int count, double steps_per_length,
                  Upcoming upcoming) const;

 private:
  void search_screened(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming);
  void search_undecided(Query<Real>* queries, uint64_t undecided, Wanted wanted);

  Runtime& runtime_;
  const MetricKind metric_ = MetricKind::kEuclidean;
  Array<Real> converted_;
  Codes<Real> codes_;

  // The wide screen is packed only if the first one fails to separate the codes.
  std::optional<PackedCodes<Real>> first_, wide_;
  std::once_flag wide_packed_;
  std::atomic<int> wide_blocks_left_{0};
};

// The block of rows that follows this one.
inline Upcoming after(const Rows& x, int64_t row) {
  const uint64_t bytes = x.row_stride == x.dim ? kBlockRows * x.dim * element_size(x.dtype) : 0;
  return {uintptr_t(x.row(0, row + 1)), bytes};
}

// Gathers one thread's rows into blocks, and calls found(row, query) once a block is searched.
template <class Real, class Found>
class Queue {
 public:
  Queue(Index<Real>& index, const Rows& x, Wanted wanted, Found found)
      : index_(index), x_(x), wanted_(wanted), found_(found), read_(x, kBlockRows) {}

  void add(int64_t row, double radius) {
    queries_[count_] = {read_(row, count_), radius};
    rows_[count_++] = row;
    if (count_ == kBlockRows) flush();
  }

  void flush() {
    if (count_ == 0) return;
    index_.search(queries_, count_, wanted_,
                  count_ == kBlockRows ? after(x_, rows_[count_ - 1]) : Upcoming{});
    for (int i = 0; i < count_; ++i) found_(rows_[i], queries_[i]);
    count_ = 0;
  }

 private:
  Index<Real>& index_;
  const Rows x_;
  const Wanted wanted_;
  Found found_;
  const RowReader<Real> read_;
  Query<Real> queries_[kBlockRows];
  int64_t rows_[kBlockRows];
  int count_ = 0;
};

template <class Real>
template <class Radius, class Found>
void Index<Real>::assign(const Rows& x, Radius radius_of, Found found, Wanted wanted) {
  for_each_range(runtime_, x.count, task_rows(x), [&](int64_t row, int64_t end) {
    Queue queue(*this, x, wanted, found);
    for (; row < end; ++row) {
      if (const double radius = radius_of(row); radius != kSkipRow) queue.add(row, radius);
    }
    queue.flush();
  });
}

}  // namespace vqcore::cpu
