// One problem's codes, packed once and then searched from any number of threads.
#pragma once

#include <algorithm>

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace vqcore::cpu {

constexpr double kSkipRow = -1;

template <class Real>
class Codebook {
 public:
  // `codes` must outlive this.
  Codebook(const Rows& codes, Runtime& runtime);

  const Real* code(int64_t index) const { return codes_.data + index * codes_.row_stride; }

  Real zoom() const { return codes_.zoom; }

  // Rows of x that make a task.
  int64_t task_rows(const Rows& x) const {
    const int64_t cycles_per_row = 200 + codes_.count * (codes_.dim + 16) / 64;
    // Several blocks to a task, so that each can fetch the next; but tasks enough to share out.
    const int64_t blocks = std::clamp<int64_t>(x.count / (32 * kBlockRows), 1, 16);
    return task_size(cycles_per_row, blocks * kBlockRows);
  }

  // Finds the nearest code of x's rows. reach_of(row) is kSkipRow, or that of the row's Query.
  template <class Reach, class Found>
  void assign(const Rows& x, Reach reach_of, Found found, Wanted wanted = Wanted::kNearest);

  // At most kBlockRows queries.
  void search(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming);

  // See Trials and ScreenKernels::try_rows.
  float screen_reach(double distance) const;
  void try_rows(const Trials<Real>& trials, int64_t begin, int64_t end, double* gains) const;

  // At most kBlockRows rows. See ScreenKernels::bound_rows.
  void bound_rows(TableRow<Real>* rows, int count, double steps_per_length,
                  Upcoming upcoming) const;

 private:
  struct Packed {
    const ScreenKernels<Real>* kernels = nullptr;
    Array<uint32_t> words;
    Array<float> units, half_squares;
    Screen screen{};
  };

  void search_screened(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming);
  void search_undecided(Query<Real>* queries, uint64_t undecided, Wanted wanted);
  void choose_frame();
  void find_duplicates();
  void pack(const ScreenKernels<Real>& kernels, Packed& packed);

  Runtime& runtime_;
  Array<Real> converted_, centre_;
  Codes<Real> codes_;
  std::vector<int64_t> duplicates_;  // codes equal to an earlier one, which can never win

  Packed first_, wide_;  // the wide screen is packed only if the first one fails to separate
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
  Queue(Codebook<Real>& codebook, const Rows& x, Wanted wanted, Found found)
      : codebook_(codebook), x_(x), wanted_(wanted), found_(found), read_(x, kBlockRows) {}

  void add(int64_t row, double reach) {
    queries_[count_] = {read_(row, count_), reach};
    rows_[count_++] = row;
    if (count_ == kBlockRows) flush();
  }

  void flush() {
    if (count_ == 0) return;
    codebook_.search(queries_, count_, wanted_,
                     count_ == kBlockRows ? after(x_, rows_[count_ - 1]) : Upcoming{});
    for (int i = 0; i < count_; ++i) found_(rows_[i], queries_[i]);
    count_ = 0;
  }

 private:
  Codebook<Real>& codebook_;
  const Rows x_;
  const Wanted wanted_;
  Found found_;
  const RowReader<Real> read_;
  Query<Real> queries_[kBlockRows];
  int64_t rows_[kBlockRows];
  int count_ = 0;
};

template <class Real>
template <class Reach, class Found>
void Codebook<Real>::assign(const Rows& x, Reach reach_of, Found found, Wanted wanted) {
  for_each_range(runtime_, x.count, task_rows(x), [&](int64_t row, int64_t end) {
    Queue queue(*this, x, wanted, found);
    for (; row < end; ++row) {
      if (const double reach = reach_of(row); reach != kSkipRow) queue.add(row, reach);
    }
    queue.flush();
  });
}

}  // namespace vqcore::cpu
