// Lloyd's iterations on rows in memory: the assign, update and refill steps, one after another.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/k_means/assign.h"
#include "cpu/k_means/means.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/ops.h"
#include "cpu/runtime/parallel.h"

namespace vqcore::cpu {
namespace {

// The variance of the rows of positive weight, averaged over dimensions.
template <class Real>
double mean_variance(const WeightedRows& x, Runtime& runtime) {
  constexpr int64_t kParts = 32;
  const Kernels<Real>& kernel = kernels<Real>();
  const int64_t size = greater(ceil_div(x.count, kParts), task_size(10 + x.dim / 2));
  const auto for_each_row = [&](auto visit) {
    for_each_range(runtime, x.count, size, [&](int64_t begin, int64_t end) {
      const RowReader<Real> read(x);
      for (int64_t row = begin; row < end; ++row) {
        if (x.weight(row) > 0) visit(begin / size, read(row));
      }
    });
  };
  int64_t kept = 0;
  for (int64_t row = 0; row < x.count; ++row) kept += x.weight(row) > 0;

  // Parts lie a cache line or more apart.
  const int64_t stride = x.dim + 8;
  std::vector<double> parts(kParts * stride);
  for_each_row([&](int64_t part, const Real* row) {
    kernel.accumulate(row, nullptr, 1 / double(kept), x.dim, &parts[part * stride]);
  });
  for (int64_t i = stride; i < kParts * stride; ++i) parts[i % stride] += parts[i];
  const std::vector<Real> mean(parts.begin(), parts.begin() + x.dim);

  std::fill(parts.begin(), parts.end(), 0.0);
  for_each_row([&](int64_t part, const Real* row) {
    parts[part * stride] += kernel.reported_distance(row, mean.data(), x.dim);
  });
  return std::accumulate(parts.begin(), parts.end(), 0.0) / double(kept) / double(x.dim);
}

template <class Real>
class Lloyd {
 public:
  Lloyd(const LloydParams& params, int64_t problem, Runtime& runtime)
      : x_(params.x, params.weights, problem),
        k_(params.k),
        runtime_(runtime),
        centroids_(static_cast<Real*>(params.centroids) + problem * k_ * x_.dim),
        labels_(params.labels + problem * x_.count),
        counts_(params.counts + problem * k_),
        distances_(x_.count),
        table_width_(sizeof(Real) == 4 ? table_width(x_.dim, element_size(x_.dtype), k_) : 0),
        bounds_(params.max_iters == 0 ? 0 : x_.count * greater<int64_t>(4, 2 * table_width_)),
        means_(x_, k_, runtime) {}

  // Returns the number of iterations, and leaves the counts and inertia of the last.
  int64_t run(int64_t max_iters, double tol) {
    const double small_shift = tol > 0 ? tol * mean_variance<Real>(x_, runtime_) : 0;
    int64_t iterations = 0;
    const Array<Real> previous(k_ * x_.dim);
    assign(nullptr);
    while (iterations < max_iters) {
      ++iterations;
      std::copy_n(centroids_, previous.size(), previous.data());
      means_.update(labels_, centroids_);
      refill();

      double shift = 0;
      for (int64_t at = 0; at < previous.size(); at += x_.dim) {
        shift += kernels<Real>().reported_distance(&previous[at], centroids_ + at, x_.dim);
      }
      if (shift == 0) break;
      assign(previous.data());
      if (shift <= small_shift) {
        count_up();
        if (inertia_ == 0 || std::count(counts_, counts_ + k_, 0.0) == 0) return iterations;
      }
    }
    count_up();
    return iterations;
  }

  double inertia() const { return inertia_; }

 private:
  void assign(const Real* previous) {
    assign_rows({x_,
                 rows_of(centroids_, k_, x_.dim),
                 previous,
                 nullptr,
                 labels_,
                 distances_.data(),
                 {bounds_.data(), bounds_.data() ? table_width_ : 0}},
                runtime_);
  }

  // Empty clusters take, in order, the farthest rows that differ from each other.
  void refill() {
    std::vector<int64_t> empty;
    for (int64_t cluster = 0; cluster < k_; ++cluster) {
      if (means_.is_empty(cluster)) empty.push_back(cluster);
    }
    if (empty.empty()) return;
    const Array<int64_t> far(int64_t(empty.size()));
    far_rows({x_, x_.weights, distances_.data(), far.size(), far.data()}, runtime_);
    const RowReader<Real> read(x_);
    for (int64_t i = 0; i < far.size() && far[i] >= 0; ++i) {
      std::copy_n(read(far[i]), x_.dim, centroids_ + empty[i] * x_.dim);
    }
  }

  void count_up() {
    std::fill_n(counts_, k_, 0.0);
    inertia_ = 0;
    for (int64_t row = 0; row < x_.count; ++row) {
      if (labels_[row] < 0 || !(x_.weight(row) > 0)) continue;
      counts_[labels_[row]] += x_.weight(row);
      inertia_ += x_.weight(row) * distances_[row];
    }
  }

  const WeightedRows x_;
  const int64_t k_;
  Runtime& runtime_;
  Real* centroids_;
  int64_t* labels_;
  double* counts_;
  double inertia_ = 0;
  const Array<double> distances_;
  const int64_t table_width_;
  const Array<char> bounds_;
  Means<Real> means_;
};

}  // namespace

void lloyd(const LloydParams& params, Runtime& runtime) {
  with_working_type(params.x.dtype, params.centroid_dtype, [&](auto real) {
    for_each_problem(runtime, params.x.batch, [&](int64_t problem) {
      Lloyd<decltype(real)> solver(params, problem, runtime);
      params.iterations[problem] = solver.run(params.max_iters, params.tol);
      params.inertia[problem] = solver.inertia();
    });
  });
}

}  // namespace vqcore::cpu
