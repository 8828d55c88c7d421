// One problem's codes, ready to be searched from any number of threads. It chooses the tile product
// and runs the collectors.
#pragma once

#include <algorithm>

#include "cpu/search/code_tree.h"
#include "cpu/search/collect.h"
#include "cpu/search/packed_codes.h"

namespace vqcore::cpu {

constexpr double kSkipRow = -1;

template <class Real>
class Index {
 public:
  // For one of the codebook's problems, which `rows` rows will search. It must outlive this.
  Index(const Codebook& codebook, int64_t problem, int64_t rows, Runtime& runtime);

  // Euclidean, for any number of rows.
  Index(const Rows& codes, Runtime& runtime)
      : Index({codes, MetricKind::kEuclidean, nullptr}, 0, INT64_MAX, runtime) {}

  const Real* code(int64_t index) const { return codes_[index]; }

  // Until it is, only one thread may search.
  bool is_packed() const { return first_.has_value(); }

  double scale() const { return first_->screen().transform.scale; }

  // Rows of x that make a task.
  int64_t task_rows(const Rows& x) const {
    // Several blocks to a task, so that each can fetch the next; but tasks enough to share out.
    const int64_t blocks = std::clamp<int64_t>(x.count / (32 * kBlockRows), 1, 16);
    return task_size(row_cycles(1) + screen_cycles(), blocks * kBlockRows);
  }

  // Finds the nearest codes of x's rows. radius_of(row) is kSkipRow, or that of the row's Query.
  template <class Radius, class Found>
  void assign(const Rows& x, Radius radius_of, Found found, Wanted wanted = {});

  // The same for rows [row, end), as one thread's task.
  template <class Radius, class Found>
  void assign_range(const Rows& x, int64_t row, int64_t end, Radius radius_of, Found found,
                    Wanted wanted);

  // At most kBlockRows queries.
  void search(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming);

  // See Trials and Collectors::try_rows.
  float screen_radius(double distance) const;
  void try_rows(const Trials<Real>& trials, int64_t begin, int64_t end, double* gains) const;

  // At most kBlockRows rows. See Collectors::bound_rows.
  void bound_rows(TableRow<Real>* rows, int count, double steps_per_length,
                  Upcoming upcoming) const;

 private:
  // What a row costs apart from the screen, and what the screen does.
  int64_t row_cycles(int64_t k) const { return 200 + (k - 1) * (100 + codes_.dim / 4); }
  int64_t screen_cycles() const { return codes_.count * (codes_.dim + 16) / (first_ ? 64 : 16); }

  // Null unless it is the way to search. The first call builds it.
  const CodeTree* tree_for(Wanted wanted);

  int choose_parts(const Rows& x, int64_t k) const;
  void search_screened(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming);
  void search_undecided(Query<Real>* queries, uint64_t undecided, Wanted wanted);
  bool search_unpacked(Query<Real>* queries, int count, Wanted wanted);

  Runtime& runtime_;
  const MetricKind metric_;
  Array<Real> converted_;
  Codes<Real> codes_;

  // Few rows, all in one block, are first searched with nothing packed.
  // Each further screen is packed only if the one before fails to separate the codes.
  std::optional<PackedCodes<Real>> first_, wide_;
  std::once_flag wide_packed_;
  std::atomic<int> wide_blocks_left_{0};

  bool suits_tree_;
  std::optional<CodeTree> tree_;
  std::once_flag tree_built_;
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
      : index_(index),
        x_(x),
        wanted_(wanted),
        found_(found),
        read_(x, lesser<int64_t>(x.count, kBlockRows)),
        neighbours_(wanted.k > 1 ? lesser<int64_t>(x.count, kBlockRows) * wanted.k : 0) {}

  void add(int64_t row, double radius) {
    queries_[count_] = {read_(row, count_), radius};
    if (wanted_.k > 1) queries_[count_].neighbours = &neighbours_[count_ * wanted_.k];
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
  const Array<Neighbour> neighbours_;
  Query<Real> queries_[kBlockRows];
  int64_t rows_[kBlockRows];
  int count_ = 0;
};

template <class Real>
template <class Radius, class Found>
void Index<Real>::assign(const Rows& x, Radius radius_of, Found found, Wanted wanted) {
  if (!tree_for(wanted) && !wanted.runner_up) wanted.parts = choose_parts(x, wanted.k);
  const int64_t size = wanted.parts > 1 ? x.count : task_rows(x);
  for_each_range(runtime_, x.count, size, [&](int64_t begin, int64_t end) {
    assign_range(x, begin, end, radius_of, found, wanted);
  });
}

template <class Real>
template <class Radius, class Found>
void Index<Real>::assign_range(const Rows& x, int64_t row, int64_t end, Radius radius_of,
                               Found found, Wanted wanted) {
  Queue queue(*this, x, wanted, found);
  for (; row < end; ++row) {
    if (const double radius = radius_of(row); radius != kSkipRow) queue.add(row, radius);
  }
  queue.flush();
}

}  // namespace vqcore::cpu
