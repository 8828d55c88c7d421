// k-means|| (Bahmani et al. 2012): rounds that sample candidates, which are then reduced to k.
#include <algorithm>

#include "common/seeding.h"
#include "cpu/k_means/assign.h"
#include "cpu/k_means/lottery.h"
#include "cpu/k_means/means.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/ops.h"
#include "cpu/runtime/parallel.h"

namespace vqcore::cpu {
namespace {

// For each distinct row sampled, the mean and the weight of the rows nearest to it.
template <class Real>
struct Candidates {
  std::vector<Real> values;
  std::vector<double> masses;
};

template <class Real>
std::vector<Real> gather(const Rows& x, const int64_t* rows, int64_t count) {
  std::vector<Real> values(count * x.dim);
  for (int64_t i = 0; i < count; ++i) {
    kernels<Real>().widen(x.row(0, rows[i]), x.dtype, x.dim, &values[i * x.dim]);
  }
  return values;
}

template <class Real>
Candidates<Real> sample_candidates(const WeightedRows& x, const SeedParams& params,
                                   Runtime& runtime) {
  std::vector<int64_t> chosen, owners(x.count, 0);
  std::vector<double> distances(x.count), masses;
  for (int64_t row = 0; row < x.count; ++row) distances[row] = x.weight(row) > 0 ? kNoLimit : 0;
  const Array<int64_t> rivals(x.count);
  const Array<double> to_rivals(x.count);

  // Compares the rows with the candidates from `first` on, and weighs all candidates again.
  const auto admit = [&](int64_t first) {
    const int64_t fresh = int64_t(chosen.size()) - first;
    if (fresh == 0) return;
    const std::vector<Real> values = gather<Real>(x, &chosen[first], fresh);
    assign_rows({x,
                 rows_of(values.data(), fresh, x.dim),
                 nullptr,
                 distances.data(),
                 rivals.data(),
                 to_rivals.data(),
                 {}},
                runtime);
    masses.assign(chosen.size(), 0);
    for (int64_t row = 0; row < x.count; ++row) {
      const bool is_closer = to_rivals[row] < distances[row];
      owners[row] = is_closer ? first + rivals[row] : owners[row];
      distances[row] = is_closer ? to_rivals[row] : distances[row];
      masses[owners[row]] += x.weight(row);
    }
  };
  const auto cost = [&](int64_t row) {
    return x.weight(row) > 0 ? x.weight(row) * distances[row] : 0;
  };

  Lottery by_weight(x.count, [&](int64_t row) { return x.weight(row); });
  by_weight.refresh();
  chosen.push_back(by_weight.draw(philox_uniform(params.seed, kFirstCandidateStream, 0)));
  admit(0);

  std::vector<char> sampled(x.count);
  for (int64_t round = 0;; ++round) {
    double total_cost = 0;
    for (int64_t row = 0; row < x.count; ++row) total_cost += cost(row);
    const int64_t distinct = int64_t(masses.size()) - std::count(masses.begin(), masses.end(), 0.0);
    if (!(total_cost > 0 && total_cost < kNoLimit)) break;
    if (round >= params.rounds && distinct >= params.k) break;

    const double quota = round_quota(round, params.rounds, params.oversampling, params.k);
    for_each_range(runtime, x.count, task_size(30), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        sampled[row] = is_sampled(params.seed, round, row, cost(row), total_cost, quota);
      }
    });
    const int64_t first = int64_t(chosen.size());
    for (int64_t row = 0; row < x.count; ++row) {
      if (sampled[row]) chosen.push_back(row);
    }
    admit(first);
    if (params.watcher) (*params.watcher)(round + 1);
  }

  // A copy of an earlier candidate owns no row. The first candidate always stays.
  int64_t kept = 1;
  std::vector<int64_t> places(chosen.size());
  for (size_t i = 1; i < chosen.size(); ++i) {
    places[i] = masses[i] > 0 ? kept : -1;
    chosen[kept] = chosen[i];
    masses[kept] = masses[i];
    kept += masses[i] > 0;
  }
  masses.resize(kept);
  for (int64_t& owner : owners) owner = places[owner];
  std::vector<Real> values = gather<Real>(x, chosen.data(), kept);
  Means<Real>(x, kept, runtime).update(owners.data(), values.data());
  return {std::move(values), std::move(masses)};
}

template <class Real>
void seed_problem(const SeedParams& params, int64_t problem, Runtime& runtime) {
  const WeightedRows x(params.x, params.weights, problem);
  Real* centroids = static_cast<Real*>(params.centroids) + problem * params.k * x.dim;
  const Candidates<Real> candidates = sample_candidates<Real>(x, params, runtime);
  const Rows rows = rows_of(candidates.values.data(), int64_t(candidates.masses.size()), x.dim);
  reduce_candidates({rows, candidates.masses.data(), params.k, params.seed, centroids}, runtime);
}

}  // namespace

void seed_centroids(const SeedParams& params, Runtime& runtime) {
  with_working_type(params.x.dtype, params.x.dtype, [&](auto real) {
    for_each_problem(runtime, params.x.batch, [&](int64_t problem) {
      seed_problem<decltype(real)>(params, problem, runtime);
    });
  });
}

void uniform(const UniformParams& params, Runtime& runtime) {
  for_each_range(runtime, params.count, task_size(30), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      params.draws[i] = philox_uniform(params.seed, params.stream, uint64_t(params.first) + i);
    }
  });
}

}  // namespace vqcore::cpu
