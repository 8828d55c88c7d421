// k-means|| (Bahmani et al. 2012): sample candidates, pick k of them greedily, refine by Lloyd.
#include <algorithm>

#include "common/seeding.h"
#include "cpu/index.h"
#include "cpu/means.h"
#include "cpu/ops.h"

namespace vqcore::cpu {
namespace {

// Draws indices in proportion to their mass; always 0 if there is no mass.
class Lottery {
 public:
  explicit Lottery(int64_t count) : running_(count) {}

  template <class Mass>
  void set(Mass mass) {
    double total = 0;
    for (int64_t i = 0; i < running_.size(); ++i) running_[i] = total += mass(i);
  }

  int64_t draw(double uniform) const {
    const double target = uniform * running_[running_.size() - 1];
    return (std::upper_bound(running_.begin(), running_.end(), target) - running_.begin()) %
           running_.size();
  }

 private:
  Array<double> running_;
};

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
  std::vector<double> distances(x.count, kNoLimit), masses;

  // Compares the rows with the candidates from `first` on, and weighs all candidates again.
  const auto admit = [&](int64_t first) {
    const int64_t fresh = int64_t(chosen.size()) - first;
    if (fresh == 0) return;
    const std::vector<Real> values = gather<Real>(x, &chosen[first], fresh);
    Index<Real>(rows_of(values.data(), fresh, x.dim), runtime)
        .assign(
            x,
            [&](int64_t row) {
              return x.weight(row) > 0 && distances[row] > 0 ? distances[row] : kSkipRow;
            },
            [&](int64_t row, const Query<Real>& found) {
              if (!(found.best.distance < distances[row])) return;
              owners[row] = first + found.best.index;
              distances[row] = found.best.distance;
            });
    masses.assign(chosen.size(), 0);
    for (int64_t row = 0; row < x.count; ++row) masses[owners[row]] += x.weight(row);
  };
  const auto cost = [&](int64_t row) {
    return x.weight(row) > 0 ? x.weight(row) * distances[row] : 0;
  };

  {
    Lottery by_weight(x.count);
    by_weight.set([&](int64_t row) { return x.weight(row); });
    chosen.push_back(by_weight.draw(philox_uniform(params.seed, kFirstCandidateStream, 0)));
  }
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

// Greedy k-means++. The candidates are packed as a codebook, so the screen rules out most of the
// distances from a step's trials to them.
template <class Real>
void pick_greedily(const Rows& candidates, const double* masses, const SeedParams& params,
                   Real* centroids, Runtime& runtime) {
  const int64_t count = candidates.count, dim = candidates.dim;
  const Index<Real> packed(candidates, runtime);
  std::vector<double> closest(count, kNoLimit);
  std::vector<float> radii(round_up(count, kCodePadding));
  std::vector<uint32_t> improved_by(count, 1);
  const int trial_count = greedy_trials(params.k);
  std::vector<const Real*> tried(trial_count);
  const Trials<Real> trials{tried.data(),   trial_count,  masses,
                            closest.data(), radii.data(), improved_by.data()};

  // Large tasks, because each one rounds the trials for itself.
  const int64_t size = greater<int64_t>(512, task_size(trial_count * (dim + 32) / 64, 512));
  const int64_t gain_stride = trial_count + 8;
  std::vector<double> gains(ceil_div(count, size) * gain_stride);
  const auto distance = kernels<Real>().reported_distance;
  Lottery lottery(count);
  const auto draw = [&](int64_t index) {
    return packed.code(lottery.draw(philox_uniform(params.seed, kGreedyStream, index)));
  };

  lottery.set([&](int64_t i) { return masses[i]; });
  tried[0] = draw(0);
  for (int64_t step = 0, best = 0;;) {
    std::copy_n(tried[best], dim, centroids + step * dim);
    if (++step == params.k) return;
    for (int64_t i = 0; i < count; ++i) {
      if (!(improved_by[i] >> best & 1)) continue;
      closest[i] = distance(tried[best], packed.code(i), dim);
      radii[i] = packed.screen_radius(closest[i]);
    }

    lottery.set([&](int64_t i) { return masses[i] * closest[i]; });
    for (int trial = 0; trial < trial_count; ++trial) {
      tried[trial] = draw(step * trial_count + trial);
    }
    std::fill(gains.begin(), gains.end(), 0.0);
    for_each_range(runtime, count, size, [&](int64_t begin, int64_t end) {
      packed.try_rows(trials, begin, end, &gains[begin / size * gain_stride]);
    });
    for (size_t i = gain_stride; i < gains.size(); ++i) gains[i % gain_stride] += gains[i];
    best = std::max_element(gains.begin(), gains.begin() + trial_count) - gains.begin();
  }
}

template <class Real>
void seed_problem(const SeedParams& params, int64_t problem, Runtime& runtime) {
  const WeightedRows x(params.x, params.weights, problem);
  Real* centroids = static_cast<Real*>(params.centroids) + problem * params.k * x.dim;
  const Candidates<Real> candidates = sample_candidates<Real>(x, params, runtime);
  const Rows rows = rows_of(candidates.values.data(), int64_t(candidates.masses.size()), x.dim);
  pick_greedily(rows, candidates.masses.data(), params, centroids, runtime);

  const Array<int64_t> labels(rows.count);
  const Array<double> counts(params.k);
  double inertia;
  int64_t iterations;
  lloyd({rows, candidates.masses.data(), params.k, kCandidateIterations, 0, kDtypeOf<Real>,
         centroids, labels.data(), counts.data(), &inertia, &iterations},
        runtime);
}

}  // namespace

void seed_centroids(const SeedParams& params, Runtime& runtime) {
  with_working_type(params.x.dtype, params.x.dtype, [&](auto real) {
    for_each_problem(runtime, params.x.batch, [&](int64_t problem) {
      seed_problem<decltype(real)>(params, problem, runtime);
    });
  });
}

}  // namespace vqcore::cpu
