// Greedy weighted k-means++ on the candidates. One launch takes many steps: a job tries a step's
// trials on one span of candidates, and the block that ends a step's last job chooses among them.
#include "common/seeding.h"
#include "cuda/k_means/seed.h"
#include "cuda/runtime/handover.h"
#include "cuda/search/pairs.h"

namespace vqcore::cuda {
namespace {

// A span is the candidates of one block.
constexpr int kSpan = kBlockTeams;

// Ctrl-C is heard between launches, and the jobs of one are counted in 32 bits.
constexpr int64_t kStepsPerLaunch = 1024, kJobsPerLaunch = 1 << 22;

// T trials a step, M candidates.
struct Greedy {
  Rows candidates;
  const double* masses;  // (B, M)
  int64_t k, spans;
  int trials;
  uint64_t seed;

  int64_t* tried;   // (B, T) this step's trials
  int* best_trial;  // (B) the last step's
  double* closest;  // (B, M) distance to the nearest candidate chosen before this step
  double* after;    // (B, T, M) the same, were a trial chosen as well
  double* gains;    // (B, T, spans) by how much each trial would lower the cost
  double* costs;    // (B, T, spans) and the cost that it would leave
  int64_t* chosen;  // out (B, K)

  int* drawn;     // jobs of this launch so far
  int* progress;  // (B) and each problem's jobs and choices

  // The first step has only the candidate drawn by mass.
  VQ_DEVICE int trials_at(int64_t step) const { return step == 0 ? 1 : trials; }
};

// One team a candidate.
template <class Real>
VQ_DEVICE void try_span(const Greedy& greedy, int64_t step, int64_t problem, int64_t span) {
  const int64_t count = greedy.candidates.count;
  const int64_t first_trial = problem * greedy.trials, begin = span * kSpan;
  const double* masses = greedy.masses + problem * count;
  double* closest = greedy.closest + problem * count;
  double* after = greedy.after + first_trial * count;

  const int64_t own = begin + team_in_block();
  if (own < count && masses[own] > 0) {
    if (member() == 0) {
      closest[own] = step == 0 ? INFINITY : after[greedy.best_trial[problem] * count + own];
    }
    for (int trial = 0; trial < greedy.trials_at(step); ++trial) {
      const double distance = reported_squared_distance<Real>(
          vector_at(greedy.candidates, problem, own),
          vector_at(greedy.candidates, problem, greedy.tried[first_trial + trial]));
      if (member() == 0) after[trial * count + own] = lesser(closest[own], distance);
    }
  }
  __syncthreads();

  for (int trial = warp_in_block(); trial < greedy.trials_at(step); trial += kBlockWarps) {
    double gain = 0, cost = 0;
    for (int64_t i = begin + lane(); i < lesser(begin + kSpan, count); i += kWarp) {
      if (!(masses[i] > 0)) continue;
      gain += masses[i] * (closest[i] - after[trial * count + i]);
      cost += masses[i] * after[trial * count + i];
    }
    gain = warp_reduce(gain, Add{});
    cost = warp_reduce(cost, Add{});
    if (lane() == 0) {
      greedy.gains[(first_trial + trial) * greedy.spans + span] = gain;
      greedy.costs[(first_trial + trial) * greedy.spans + span] = cost;
    }
  }
}

struct GreedyShared {
  double gains[kWarp];
  int64_t tried[kWarp];
  int job;
};

// One warp a trial: keeps the best trial, and draws the next step's.
VQ_DEVICE void choose(const Greedy& greedy, int64_t step, int64_t problem) {
  GreedyShared& shared = shared_memory<GreedyShared>();
  const int64_t first_trial = problem * greedy.trials;
  for (int trial = warp_in_block(); trial < greedy.trials_at(step); trial += kBlockWarps) {
    const double gain =
        warp_total(greedy.gains + (first_trial + trial) * greedy.spans, greedy.spans);
    if (lane() == 0) {
      shared.gains[trial] = gain;
      shared.tried[trial] = greedy.tried[first_trial + trial];
    }
  }
  __syncthreads();

  int best = 0;
  for (int other = 1; other < greedy.trials_at(step); ++other) {
    if (shared.gains[other] > shared.gains[best]) best = other;
  }
  if (threadIdx.x == 0) {
    greedy.best_trial[problem] = best;
    greedy.chosen[problem * greedy.k + step] = shared.tried[best];
  }

  const int64_t count = greedy.candidates.count;
  const double* masses = greedy.masses + problem * count;
  const double* after = greedy.after + (first_trial + best) * count;
  for (int trial = warp_in_block(); trial < greedy.trials; trial += kBlockWarps) {
    const int64_t drawn =
        warp_draw(greedy.costs + (first_trial + best) * greedy.spans, kSpan, count,
                  philox_uniform(greedy.seed, kGreedyStream, (step + 1) * greedy.trials + trial),
                  [&](int64_t i) { return masses[i] > 0 ? masses[i] * after[i] : 0; });
    if (lane() == 0) greedy.tried[first_trial + trial] = drawn;
  }
}

// Without a least number of blocks, ptxas aims for more of them than the registers allow on some
// architectures, and spills.
constexpr int kResidentBlocks = 2;

template <class Real>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    greedy_kernel(Greedy greedy, int64_t first_step, int jobs) {
  GreedyShared& shared = shared_memory<GreedyShared>();
  const int spans = int(greedy.spans), step_jobs = int(greedy.candidates.batch) * spans;
  for (;;) {
    if (threadIdx.x == 0) shared.job = atomicAdd(greedy.drawn, 1);
    __syncthreads();
    const int job = shared.job, step = job / step_jobs, problem = job % step_jobs / spans;
    if (job >= jobs) return;
    int* progress = greedy.progress + problem;
    wait_for(progress, step * (spans + 1));
    try_span<Real>(greedy, first_step + step, problem, job % spans);
    if (!step_reaches(progress, step * (spans + 1) + spans)) continue;
    choose(greedy, first_step + step, problem);
    step_reaches(progress, (step + 1) * (spans + 1));
  }
}

}  // namespace

bool choose_greedily(const Candidates& candidates, int64_t k, uint64_t seed, int64_t* chosen,
                     Runtime& runtime) {
  const int64_t batch = candidates.rows.batch, count = candidates.rows.count;
  Greedy greedy{};
  greedy.candidates = candidates.rows;
  greedy.masses = candidates.masses;
  greedy.k = k;
  greedy.spans = ceil_div(count, kSpan);
  greedy.trials = greedy_trials(k);  // at most 23, since k < 2^31
  greedy.seed = seed;
  greedy.chosen = chosen;
  const int64_t trials = batch * greedy.trials;
  const Workspace workspace =
      allocate(runtime, array(greedy.tried, trials), array(greedy.best_trial, batch),
               array(greedy.closest, batch * count), array(greedy.after, trials * count),
               array(greedy.gains, trials * greedy.spans),
               array(greedy.costs, trials * greedy.spans), array(greedy.drawn, 1 + batch));
  greedy.progress = greedy.drawn + 1;  // one fill clears both

  pick_by_weight(candidates.masses, batch, count, philox_uniform(seed, kGreedyStream, 0),
                 greedy.tried, greedy.trials, runtime);
  const int64_t step_jobs = batch * greedy.spans;
  if (step_jobs > INT32_MAX / 2)
    throw std::runtime_error("vqcore: too many candidates for one grid");
  const int64_t steps = lesser(ceil_div(kJobsPerLaunch, step_jobs), kStepsPerLaunch);
  const int64_t blocks =
      lesser<int64_t>(step_jobs, kResidentBlocks * current_device().multiprocessors);
  for (int64_t first = 0; first < k; first += steps) {
    if (runtime.interrupted()) return false;
    fill_bytes(greedy.drawn, 0, (1 + batch) * sizeof(int), runtime.stream());
    launch(candidates.rows.dtype == Dtype::kFloat64 ? greedy_kernel<double> : greedy_kernel<float>,
           blocks, kBlock, sizeof(GreedyShared), runtime.stream(), greedy, first,
           int(lesser(steps, k - first) * step_jobs));
  }
  return true;
}

}  // namespace vqcore::cuda
