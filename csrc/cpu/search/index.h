// One problem's database, ready to be searched from any number of threads. It chooses the tile
// product and runs the collectors.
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
  // For one of the database's problems, which `rows` rows will search with questions of this
  // metric. The database must outlive this.
  Index(const Database& database, int64_t problem, MetricKind metric, int64_t rows,
        Runtime& runtime);

  // Euclidean, for any number of rows.
  Index(const Rows& codes, Runtime& runtime)
      : Index({codes}, 0, MetricKind::kEuclidean, INT64_MAX, runtime) {}

  // If it has to be widened, it lasts until this thread next calls an Index.
  const Real* code(int64_t index) const {
    if (codes_.dtype == kDtypeOf<Real>) return codes_of<Real>(codes_)[index];
    Real* widened = static_cast<Real*>(scratch_for<Real>(codes_).widened);
    kernels<Real>().widen(codes_.row(0, index), codes_.dtype, codes_.dim, widened);
    return widened;
  }

  // Until it is, only one thread may search.
  bool is_packed() const { return first_.has_value(); }

  double scale() const { return first_->screen().transform.scale; }

  // Rows of x that make a task.
  int64_t task_rows(const Rows& x) const {
    // Several blocks to a task, so that each can fetch the next; but tasks enough to share out.
    const int64_t blocks = std::clamp<int64_t>(x.count / (32 * kBlockRows), 1, 16);
    return task_size(row_cycles(1) + screen_cycles(), blocks * kBlockRows);
  }

  // Finds the nearest codes of x's rows. radius_of(row) is kSkipRow, or that of the row's Answer.
  template <class Radius, class Found>
  void assign(const Rows& x, Radius radius_of, Found found, const Question& question = {});

  // The same for rows [row, end), as one thread's task.
  template <class Radius, class Found>
  void assign_range(const Rows& x, int64_t row, int64_t end, Radius radius_of, Found found,
                    const Question& question, int parts = 1);

  // At most kBlockRows rows. See `collect` for the parts.
  void search(const Question& question, Answer<Real>* answers, int count, int parts,
              Upcoming upcoming);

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
  const CodeTree* tree_for(const Question& question);

  int choose_parts(const Rows& x, int64_t k) const;
  void search_screened(Question question, Answer<Real>* answers, int count, int parts,
                       Upcoming upcoming);
  void search_undecided(const Question& question, Answer<Real>* answers, uint64_t undecided,
                        int parts);
  bool search_unpacked(const Question& question, Answer<Real>* answers, int count, int parts);

  Runtime& runtime_;
  Rows codes_;
  Array<Real> widened_;  // where codes_ lie, if they are few and stored in another type

  // Few rows, all in one block, are first searched with nothing packed.
  // Each further screen is packed only if the one before fails to separate the codes.
  std::optional<PackedCodes<Real>> first_, wide_;
  std::once_flag wide_packed_;
  std::atomic<int> wide_blocks_left_{0};

  bool may_skip_screen_, suits_tree_;
  std::optional<CodeTree> tree_;
  std::once_flag tree_built_;
};

// The block of rows that follows this one.
inline Upcoming after(const Rows& x, int64_t row) {
  const uint64_t bytes = x.row_stride == x.dim ? kBlockRows * x.dim * element_size(x.dtype) : 0;
  return {uintptr_t(x.row(0, row + 1)), bytes};
}

// Gathers one thread's rows into blocks, and calls found(row, answer) once a block is searched.
template <class Real, class Found>
class Queue {
 public:
  Queue(Index<Real>& index, const Rows& x, const Question& question, Found found, int parts = 1)
      : index_(index),
        x_(x),
        question_(question),
        parts_(parts),
        found_(found),
        read_(x, lesser<int64_t>(x.count, kBlockRows)),
        neighbours_(question.k > 1 ? lesser<int64_t>(x.count, kBlockRows) * question.k : 0) {}

  void add(int64_t row, double radius) {
    answers_[count_] = {read_(row, count_), radius};
    if (question_.k > 1) answers_[count_].neighbours = &neighbours_[int64_t(count_) * question_.k];
    rows_[count_++] = row;
    if (count_ == kBlockRows) flush();
  }

  void flush() {
    if (count_ == 0) return;
    index_.search(question_, answers_, count_, parts_,
                  count_ == kBlockRows ? after(x_, rows_[count_ - 1]) : Upcoming{});
    for (int i = 0; i < count_; ++i) found_(rows_[i], answers_[i]);
    count_ = 0;
  }

 private:
  Index<Real>& index_;
  const Rows x_;
  const Question question_;
  const int parts_;
  Found found_;
  const RowReader<Real> read_;
  const Array<Neighbour> neighbours_;
  Answer<Real> answers_[kBlockRows];
  int64_t rows_[kBlockRows];
  int count_ = 0;
};

template <class Real>
template <class Radius, class Found>
void Index<Real>::assign(const Rows& x, Radius radius_of, Found found, const Question& question) {
  const bool may_split = !tree_for(question) && !question.bounds_runner_up;
  const int parts = may_split ? choose_parts(x, question.k) : 1;
  const int64_t size = parts > 1 ? x.count : task_rows(x);
  for_each_range(runtime_, x.count, size, [&](int64_t begin, int64_t end) {
    assign_range(x, begin, end, radius_of, found, question, parts);
  });
}

template <class Real>
template <class Radius, class Found>
void Index<Real>::assign_range(const Rows& x, int64_t row, int64_t end, Radius radius_of,
                               Found found, const Question& question, int parts) {
  Queue queue(*this, x, question, found, parts);
  for (; row < end; ++row) {
    if (const double radius = radius_of(row); radius != kSkipRow) queue.add(row, radius);
  }
  queue.flush();
}

}  // namespace vqcore::cpu
