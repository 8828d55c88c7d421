#include "cpu/k_means/table_labels.h"

#include <cmath>

#include "common/bound.h"
#include "cpu/runtime/pages.h"

namespace vqcore::cpu {
namespace {

// Rivals whose distances take about as long as new bounds, which also last longer.
constexpr int most_rivals(int64_t k) { return int(6 + k / 64); }

// Outside these limits Labels was as quick: short rows are cheap to screen, and a rival is dear
// once the centroids have outgrown the L2 cache.
constexpr int64_t kMinDim = 256, kMinCodes = 32, kMaxElements = 1 << 19;

// Any step gives the right labels. With this one, bounds reach four typical distances or more.
double choose_steps_per_length(const Rows& x, Runtime& runtime) {
  Rows sample = x;
  sample.count = lesser<int64_t>(x.count, 32);
  sample.row_stride *= x.count / sample.count;
  return 0x1p13 * Index<float>(sample, runtime).scale();
}

}  // namespace

// One thread's range of rows. Each goes only as far as it must: its rivals' distances, then new
// bounds and their rivals, then the whole exact search.
class TableLabels::Task {
 public:
  Task(TableLabels& table, Index<float>& index)
      : table_(table),
        x_(table.x_),
        index_(index),
        read_(x_, kBlockRows),
        exact_(index, x_, {}, Taker{table}) {}

  void run(int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const float* values = read_(row, waiting_);
      upcoming_ = {uintptr_t(x_.row(0, row + 2)), uint64_t(x_.dim * element_size(x_.dtype))};
      if (const int64_t label = table_.labels_[row]; label >= 0) {
        if (table_.moves_[label] > 0) table_.distances_[row] = measure(row, values, label);
        const bool is_decided = refine(row, values, table_.moves_.data());
        fetch(upcoming_.bytes);
        if (is_decided) continue;
      }
      block_[waiting_] = {values, bounds(row), 0};
      block_rows_[waiting_++] = row;
      if (waiting_ == kBlockRows) renew_bounds();
    }
    if (waiting_ > 0) renew_bounds();
    exact_.flush();
  }

 private:
  struct Taker {
    TableLabels& table;

    void operator()(int64_t row, const Answer<float>& answer) const {
      table.labels_[row] = answer.best.index;
      table.distances_[row] = answer.best.distance;
    }
  };

  Steps* bounds(int64_t row) const { return &table_.bounds_[row * table_.padded_k_]; }

  // Reading x is most of the time. Asked for in pieces, a later row arrives during the arithmetic.
  void fetch(uint64_t bytes) {
    bytes = lesser(bytes, upcoming_.bytes);
    for (uint64_t at = 0; at < bytes; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming_.address + at), 0, 2);
    }
    upcoming_ = {upcoming_.address + bytes, upcoming_.bytes - bytes};
  }

  double measure(int64_t row, const float* values, int64_t code) {
    fetch(1024);
    const double distance = kernels<float>().reported_distance(values, index_.code(code), x_.dim);
    bounds(row)[code] = table_.steps_below(distance);
    return distance;
  }

  // Gives up on too many rivals, and on a near tie.
  bool refine(int64_t row, const float* values, const Steps* moves) {
    int64_t& label = table_.labels_[row];
    double& best = table_.distances_[row];
    Steps limit = table_.steps_above(best);
    if (limit == kMaxSteps) return false;

    int32_t rivals[most_rivals(kMaxElements / kMinDim) + kCodePadding + 1];
    const int most = most_rivals(table_.k_);
    const int count =
        kernel_table().list_rivals(bounds(row), moves, table_.padded_k_, limit, most, rivals);
    if (count > most) return false;
    const int64_t first_label = label;
    for (int i = 0; i < count; ++i) {
      if (rivals[i] == first_label || bounds(row)[rivals[i]] > limit) continue;
      const double distance = measure(row, values, rivals[i]);
      if (distance * table_.margin_ < best) {
        label = rivals[i];
        best = distance;
        limit = table_.steps_above(best);
      } else if (distance <= best * table_.margin_) {
        return false;
      }
    }
    return true;
  }

  void renew_bounds() {
    index_.bound_rows(block_, waiting_, table_.steps_per_length_,
                      after(x_, block_rows_[waiting_ - 1]));
    for (int i = 0; i < waiting_; ++i) {
      const int64_t row = block_rows_[i];
      std::fill(bounds(row) + table_.k_, bounds(row) + table_.padded_k_, kMaxSteps);
      if (table_.labels_[row] != block_[i].likeliest) {
        table_.labels_[row] = block_[i].likeliest;
        table_.distances_[row] = measure(row, block_[i].row, block_[i].likeliest);
      }
      if (!refine(row, block_[i].row, table_.no_moves_.data())) exact_.add(row, kNoLimit);
    }
    waiting_ = 0;
  }

  TableLabels& table_;
  const Rows& x_;
  Index<float>& index_;
  const RowReader<float> read_;
  Upcoming upcoming_{};
  Queue<float, Taker> exact_;
  TableRow<float> block_[kBlockRows];
  int64_t block_rows_[kBlockRows];
  int waiting_ = 0;
};

bool TableLabels::suits(int64_t dim, int64_t element_bytes, int64_t k) {
  const int64_t table_bytes = round_up(k, kCodePadding) * int64_t(sizeof(Steps));
  return dim >= kMinDim && k >= kMinCodes && k * dim <= kMaxElements &&
         4 * table_bytes <= 3 * dim * element_bytes;
}

TableLabels::TableLabels(const AssignParams& params, Runtime& runtime)
    : x_(params.x),
      centroids_(static_cast<const float*>(params.centroids.data)),
      previous_(static_cast<const float*>(params.previous)),
      k_(params.centroids.count),
      padded_k_(params.bounds.table_width),
      runtime_(runtime),
      margin_(reported_margin<float>(x_.dim)),
      steps_per_length_(choose_steps_per_length(x_, runtime)),
      labels_(params.labels),
      distances_(params.distances),
      moves_(padded_k_),
      no_moves_(padded_k_),
      bounds_(static_cast<Steps*>(params.bounds.data)) {}

void TableLabels::update() {
  if (!previous_) {
    prefer_huge_pages(bounds_, x_.count * padded_k_ * int64_t(sizeof(Steps)));
    std::fill_n(labels_, x_.count, -1);
  }
  for (int64_t cluster = 0; cluster < k_ && previous_; ++cluster) {
    const float *from = previous_ + cluster * x_.dim, *to = centroids_ + cluster * x_.dim;
    moves_[cluster] = std::equal(from, from + x_.dim, to)
                          ? 0
                          : steps_above(kernels<float>().reported_distance(from, to, x_.dim));
  }
  Index<float> index(rows_of(centroids_, k_, x_.dim), runtime_);
  for_each_range(runtime_, x_.count, index.task_rows(x_),
                 [&](int64_t begin, int64_t end) { Task(*this, index).run(begin, end); });
}

// A whole step to spare, which is more than the defining distance can round by. A distance that
// is not a number gets the most steps here, and the least below.
Steps TableLabels::steps_above(double distance) const {
  const double steps = std::sqrt(distance * margin_) * steps_per_length_ + 2;
  return steps < kMaxSteps ? Steps(steps) : kMaxSteps;
}

Steps TableLabels::steps_below(double distance) const {
  const double steps = std::sqrt(distance / margin_) * steps_per_length_;
  return steps > 0 ? Steps(lesser<double>(steps, kMaxSteps)) : 0;
}

}  // namespace vqcore::cpu
