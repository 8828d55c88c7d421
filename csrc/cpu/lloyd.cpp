// Lloyd's iterations. Labels and Means each do only the work that the last move calls for.
#include <algorithm>
#include <cmath>

#include "cpu/labels.h"
#include "cpu/means.h"
#include "cpu/ops.h"
#include "cpu/table_labels.h"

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

template <class Real, class Labeller>
class Lloyd {
 public:
  Lloyd(const LloydParams& params, int64_t problem, Runtime& runtime)
      : x_(params.x, params.weights, problem),
        k_(params.k),
        runtime_(runtime),
        centroids_(static_cast<Real*>(params.centroids) + problem * k_ * x_.dim),
        labels_(params.labels + problem * x_.count),
        counts_(params.counts + problem * k_),
        nearest_(x_, centroids_, k_, labels_, runtime),
        means_(x_, k_, runtime) {}

  // Returns the number of iterations, and leaves the counts and inertia of the last.
  int64_t run(int64_t max_iters, double tol) {
    const double small_shift = tol > 0 ? tol * mean_variance<Real>(x_, runtime_) : 0;
    int64_t iterations = 0;
    const Array<Real> previous(k_ * x_.dim);
    while (iterations < max_iters) {
      ++iterations;
      std::copy_n(centroids_, previous.size(), previous.data());
      means_.update(labels_, centroids_);
      fill_empty_clusters();

      double shift = 0;
      for (int64_t at = 0; at < previous.size(); at += x_.dim) {
        shift += kernels<Real>().reported_distance(&previous[at], centroids_ + at, x_.dim);
      }
      if (shift == 0) break;
      nearest_.update(previous.data());
      if (shift <= small_shift) {
        tally();
        if (inertia_ == 0 || std::count(counts_, counts_ + k_, 0.0) == 0) return iterations;
      }
    }
    tally();
    return iterations;
  }

  double inertia() const { return inertia_; }

 private:
  // Empty clusters take, in order, the farthest rows that differ from each other.
  void fill_empty_clusters() {
    std::vector<int64_t> empty, far;
    for (int64_t cluster = 0; cluster < k_; ++cluster) {
      if (means_.is_empty(cluster)) empty.push_back(cluster);
    }
    if (empty.empty()) return;
    for (int64_t row = 0; row < x_.count; ++row) {
      if (x_.weight(row) > 0 && nearest_.distance(row) > 0) far.push_back(row);
    }
    const auto is_taken_later = [&](int64_t a, int64_t b) {
      return nearest_.distance(a) != nearest_.distance(b)
                 ? nearest_.distance(a) < nearest_.distance(b)
                 : a > b;
    };
    std::make_heap(far.begin(), far.end(), is_taken_later);

    // Equal rows are equally far, so only those taken at the same distance need comparing.
    const RowReader<Real> read(x_);
    auto next = empty.begin(), equally_far = next;
    for (double distance = -1; next != empty.end() && !far.empty(); far.pop_back()) {
      std::pop_heap(far.begin(), far.end(), is_taken_later);
      if (nearest_.distance(far.back()) != distance) equally_far = next;
      distance = nearest_.distance(far.back());
      const Real* row = read(far.back());
      if (std::none_of(equally_far, next, [&](int64_t cluster) {
            return std::equal(row, row + x_.dim, centroids_ + cluster * x_.dim);
          })) {
        std::copy_n(row, x_.dim, centroids_ + *next++ * x_.dim);
      }
    }
  }

  void tally() {
    std::fill_n(counts_, k_, 0.0);
    inertia_ = 0;
    for (int64_t row = 0; row < x_.count; ++row) {
      if (labels_[row] < 0 || !(x_.weight(row) > 0)) continue;
      counts_[labels_[row]] += x_.weight(row);
      inertia_ += x_.weight(row) * nearest_.distance(row);
    }
  }

  const WeightedRows x_;
  const int64_t k_;
  Runtime& runtime_;
  Real* centroids_;
  int64_t* labels_;
  double* counts_;
  double inertia_ = 0;
  Labeller nearest_;
  Means<Real> means_;
};

template <class Real, class Labeller>
void solve(const LloydParams& params, Runtime& runtime) {
  for_each_problem(runtime, params.x.batch, [&](int64_t problem) {
    Lloyd<Real, Labeller> solver(params, problem, runtime);
    params.iterations[problem] = solver.run(params.max_iters, params.tol);
    params.inertia[problem] = solver.inertia();
  });
}

}  // namespace

void lloyd(const LloydParams& params, Runtime& runtime) {
  with_working_type(params.x.dtype, params.centroid_dtype, [&](auto real) {
    using Real = decltype(real);
    if (std::is_same_v<Real, float> && TableLabels::suits(params.x, params.k)) {
      return solve<float, TableLabels>(params, runtime);
    }
    solve<Real, Labels<Real>>(params, runtime);
  });
}

}  // namespace vqcore::cpu
