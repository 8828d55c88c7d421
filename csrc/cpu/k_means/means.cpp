#include "cpu/k_means/means.h"

#include <algorithm>
#include <cmath>

#include "cpu/k_means/groups.h"
#include "cpu/runtime/ops.h"

namespace vqcore::cpu {
namespace {

template <class T>
double largest_magnitude(const T* values, int64_t count) {
  // Magnitudes order as their bits do, and an integer maximum vectorises.
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = greater(largest, bit_cast<int32_t>(float(values[i])) & 0x7fffffff);
  }
  return bit_cast<float>(largest);
}

// A cluster takes its arrivals and departures in row order, so how the rows are cut into calls
// changes no bit. An event is twice its row, plus 1 for a departure.
template <class Real>
void tally_as(const TallyParams& params, const Real* origins, Runtime& runtime) {
  const WeightedRows x(params.x, params.weights, 0);
  const int64_t dim = x.dim, *labels = params.labels, *counted = params.counted;
  const Array<int64_t> moved(x.count + 1);
  int64_t moves = 0;
  for (int64_t row = 0; row < x.count; ++row) {
    moved[moves] = row;
    moves += x.weight(row) > 0 && !(counted && counted[row] == labels[row]);
  }
  const Groups events(
      counted ? 2 * moves : moves, params.k,
      [&](int64_t i) { return counted ? 2 * moved[i / 2] + i % 2 : 2 * moved[i]; },
      // GCC 12's sanitizer miscompiles a subscript of a conditional.
      [&](int64_t event) { return event & 1 ? counted[event / 2] : labels[event / 2]; });

  const auto accumulate = kernels<Real>().accumulate;
  for_each_range(runtime, params.k, events.groups_per_task(dim), [&](int64_t index, int64_t end) {
    const RowReader<Real> read(x);
    for (; index < end; ++index) {
      double *sum = params.totals + index * (dim + kTotalsColumns), *columns = sum + dim;
      const Real* origin = origins ? origins + index * dim : nullptr;
      double weights = columns[kWeight], members = columns[kMembers];
      const auto prefetch = [&](int64_t event) { read.prefetch(event / 2); };
      events.for_each_ahead(index, prefetch, [&](int64_t event) {
        const Real* values = read(event / 2);
        const double weight = x.weight(event / 2), sign = event & 1 ? -1 : 1;
        accumulate(values, origin, sign * weight, dim, sum);
        weights += sign * weight;
        members += sign;
        if (sign > 0) return;
        const double term = weight * largest_magnitude(values, dim);
        columns[kLargestTermRemoved] = greater(columns[kLargestTermRemoved], term);
        columns[kLargestWeightRemoved] = greater(columns[kLargestWeightRemoved], weight);
      });
      columns[kWeight] = weights, columns[kMembers] = members;
    }
  });
}

}  // namespace

void tally(const TallyParams& params, Runtime& runtime) {
  if (params.origins || params.x.dtype == Dtype::kFloat64) {
    return tally_as<double>(params, params.origins, runtime);
  }
  tally_as<float>(params, nullptr, runtime);
}

template <class Real>
Means<Real>::Means(const WeightedRows& x, int64_t k, Runtime& runtime)
    : x_(x),
      k_(k),
      width_(x.dim + kTotalsColumns),
      runtime_(runtime),
      totals_(k * width_),
      counted_(x.count, -1) {}

template <class Real>
void Means<Real>::update(const int64_t* labels, Real* centroids) {
  // Float64 rows leave the sums no spare bits to lose, so each cluster that changes is stale.
  constexpr bool kIsWide = sizeof(Real) == 8;
  if (!kIsWide) {
    tally({x_, x_.weights, labels, counted_.data(), nullptr, k_, totals_.data()}, runtime_);
  }
  std::vector<char> is_stale(k_);
  for (int64_t row = 0; row < x_.count; ++row) {
    if (labels[row] == counted_[row]) continue;
    for (const int64_t cluster : {labels[row], counted_[row]}) {
      if (cluster >= 0) is_stale[cluster] = true;
    }
    counted_[row] = labels[row];
  }
  if (!kIsWide) {
    for_each_range(runtime_, k_, task_size(20 + 3 * x_.dim), [&](int64_t cluster, int64_t end) {
      for (; cluster < end; ++cluster) {
        if (!is_stale[cluster]) continue;
        is_empty(cluster) ? clear(cluster) : write_mean(cluster, centroids);
        is_stale[cluster] = has_cancelled(cluster, centroids + cluster * x_.dim);
      }
    });
  }
  if (std::count(is_stale.begin(), is_stale.end(), true) == 0) return;

  sum_afresh(is_stale, nullptr);
  for (int64_t cluster = 0; cluster < k_; ++cluster) {
    is_stale[cluster] = is_stale[cluster] && !is_empty(cluster);
    if (is_stale[cluster]) write_mean(cluster, centroids);
  }
  // A second pass removes the first one's rounding, so that equal rows have their own mean.
  if constexpr (kIsWide) {
    sum_afresh(is_stale, centroids);
    for (int64_t cluster = 0; cluster < k_; ++cluster) {
      for (int64_t i = 0; i < x_.dim && is_stale[cluster]; ++i) {
        centroids[cluster * x_.dim + i] += totals_[cluster * width_ + i] / column(cluster, kWeight);
      }
    }
  }
}

template <class Real>
bool Means<Real>::has_cancelled(int64_t cluster, const Real* mean) const {
  const double limit = kMaxCancellation * column(cluster, kWeight);
  return !(column(cluster, kLargestTermRemoved) <= limit * largest_magnitude(mean, x_.dim) &&
           column(cluster, kLargestWeightRemoved) <= limit);
}

template <class Real>
void Means<Real>::sum_afresh(const std::vector<char>& is_stale, const double* origins) {
  const Array<int64_t> labels(x_.count);
  for (int64_t row = 0; row < x_.count; ++row) {
    labels[row] = counted_[row] >= 0 && is_stale[counted_[row]] ? counted_[row] : -1;
  }
  for (int64_t cluster = 0; cluster < k_; ++cluster) {
    if (is_stale[cluster]) clear(cluster);
  }
  tally({x_, x_.weights, labels.data(), nullptr, origins, k_, totals_.data()}, runtime_);
}

template <class Real>
void Means<Real>::clear(int64_t cluster) {
  std::fill_n(&totals_[cluster * width_], width_, 0.0);
}

template <class Real>
void Means<Real>::write_mean(int64_t cluster, Real* centroids) const {
  const double weight = column(cluster, kWeight), *sum = &totals_[cluster * width_];
  Real* mean = centroids + cluster * x_.dim;
  for (int64_t i = 0; i < x_.dim; ++i) mean[i] = Real(sum[i] / weight);
}

template class Means<float>;
template class Means<double>;

}  // namespace vqcore::cpu
