// The end of k-means||: pick k of the weighted candidates greedily, and refine them by Lloyd.
#include "common/seeding.h"
#include "cpu/k_means/lottery.h"
#include "cpu/runtime/ops.h"
#include "cpu/search/index.h"

namespace vqcore::cpu {
namespace {

// Greedy k-means++. The candidates are packed as a codebook, so the screen rules out most of the
// distances from a step's trials to them.
template <class Real>
void pick_greedily(const ReduceCandidatesParams& params, Runtime& runtime) {
  const Rows& candidates = params.candidates;
  const double* masses = params.masses;
  Real* centroids = static_cast<Real*>(params.centroids);
  const int64_t count = candidates.count, dim = candidates.dim;
  const Index<Real> packed(candidates, runtime);
  std::vector<double> closest(count, kNoLimit);
  std::vector<float> radii(round_up(count, kCodePadding));
  std::vector<uint32_t> improved_by(radii.size(), 1);
  const int trial_count = greedy_trials(params.k);
  std::vector<const Real*> tried(trial_count);
  const Trials<Real> trials{tried.data(),   trial_count,  masses,
                            closest.data(), radii.data(), improved_by.data()};

  // Large tasks, because each one rounds the trials for itself.
  const int64_t size = greater<int64_t>(512, task_size(trial_count * (dim + 32) / 64, 512));
  const int64_t gain_stride = trial_count + 8;
  std::vector<double> gains(ceil_div(count, size) * gain_stride);
  const auto distance = kernels<Real>().reported_distance;
  const auto draw = [&](const auto& lottery, int64_t index) {
    return packed.code(lottery.draw(philox_uniform(params.seed, kGreedyStream, index)));
  };

  Lottery by_mass(count, [&](int64_t i) { return masses[i]; });
  Lottery by_cost(count, [&](int64_t i) { return masses[i] * closest[i]; });
  by_mass.refresh();
  tried[0] = draw(by_mass, 0);
  for (int64_t step = 0, best = 0;;) {
    std::copy_n(tried[best], dim, centroids + step * dim);
    if (++step == params.k) return;
    // Few candidates are improved, and a test of many at once vectorises.
    for (int64_t first = 0; first < count; first += kCodePadding) {
      const uint32_t* bits = &improved_by[first];
      if (!(std::reduce(bits, bits + kCodePadding, 0u, std::bit_or{}) >> best & 1)) continue;
      for (int64_t i = first; i < lesser(first + kCodePadding, count); ++i) {
        if (!(improved_by[i] >> best & 1)) continue;
        closest[i] = distance(tried[best], packed.code(i), dim);
        radii[i] = packed.screen_radius(closest[i]);
        by_cost.note_change(i);
      }
    }

    by_cost.refresh();
    for (int trial = 0; trial < trial_count; ++trial) {
      tried[trial] = draw(by_cost, step * trial_count + trial);
    }
    std::fill(gains.begin(), gains.end(), 0.0);
    for_each_range(runtime, count, size, [&](int64_t begin, int64_t end) {
      packed.try_rows(trials, begin, end, &gains[begin / size * gain_stride]);
    });
    for (size_t i = gain_stride; i < gains.size(); ++i) gains[i % gain_stride] += gains[i];
    best = std::max_element(gains.begin(), gains.begin() + trial_count) - gains.begin();
  }
}

}  // namespace

void reduce_candidates(const ReduceCandidatesParams& params, Runtime& runtime) {
  const Rows& rows = params.candidates;
  with_working_type(rows.dtype, rows.dtype,
                    [&](auto real) { pick_greedily<decltype(real)>(params, runtime); });
  const Array<int64_t> labels(rows.count);
  const Array<double> counts(params.k);
  double inertia;
  int64_t iterations;
  lloyd({rows, params.masses, params.k, kCandidateIterations, 0, rows.dtype, params.centroids,
         labels.data(), counts.data(), &inertia, &iterations},
        runtime);
}

}  // namespace vqcore::cpu
