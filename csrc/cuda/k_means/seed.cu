// seed_centroids, and the two small kernels that its stages share.
#include "common/seeding.h"
#include "cuda/k_means/seed.h"
#include "cuda/k_means/statistics.h"
#include "cuda/runtime/ops.h"
#include "cuda/runtime/team.h"

namespace vqcore::cuda {
namespace {

// One block, of one warp, a problem.
__global__ void __launch_bounds__(kWarp)
    pick_kernel(const double* weights, const double* span_sums, int64_t count, double uniform,
                int64_t* picks, int64_t picks_stride) {
  const int64_t problem = blockIdx.x;
  const int64_t pick =
      warp_draw(span_sums + problem * ceil_div(count, kSpanRows), kSpanRows, count, uniform,
                [&](int64_t item) { return weights ? weights[problem * count + item] : 1; });
  if (lane() == 0) picks[problem * picks_stride] = pick;
}

// One team a row.
template <class Real>
__global__ void __launch_bounds__(kBlock)
    gather_rows_kernel(Rows x, const int64_t* rows, int64_t count, void* out, int64_t out_count,
                       int64_t first) {
  const int64_t flat = team_in_grid(), problem = flat / count;
  if (problem >= x.batch) return;
  const int64_t row = rows[flat], place = problem * out_count + first + flat % count;
  for (int64_t start = 0; start < x.dim; start += Strip<Real>::kWidth) {
    store_strip(
        out, kDtypeOf<Real>, x.dim, place, start,
        row < 0 ? strip_of<Real>(NAN) : load_strip<Real>(vector_at(x, problem, row), start));
  }
}

void reduce(const Candidates& candidates, int64_t k, uint64_t seed, void* centroids,
            Runtime& runtime) {
  const int64_t batch = candidates.rows.batch;
  LloydParams polish{};
  polish.x = candidates.rows;
  polish.weights = candidates.masses;
  polish.k = k;
  polish.max_iters = kCandidateIterations;
  polish.centroid_dtype = candidates.rows.dtype;
  polish.centroids = centroids;
  int64_t* chosen;
  const Workspace workspace =
      allocate(runtime, array(chosen, batch * k), array(polish.labels, batch * polish.x.count),
               array(polish.counts, batch * k), array(polish.inertia, batch),
               array(polish.iterations, batch));
  if (!choose_greedily(candidates, k, seed, chosen, runtime)) return;
  gather_rows(candidates.rows, chosen, k, centroids, k, 0, runtime.stream());
  lloyd(polish, runtime);
}

}  // namespace

void pick_by_weight(const double* weights, int64_t batch, int64_t count, double uniform,
                    int64_t* picks, int64_t picks_stride, Runtime& runtime) {
  double* span_sums;
  const Workspace workspace =
      allocate(runtime, array(span_sums, batch * ceil_div(count, kSpanRows)));
  weighted_span_sums(weights, nullptr, batch, count, span_sums, runtime.stream());
  launch(pick_kernel, batch, kWarp, 0, runtime.stream(), weights, span_sums, count, uniform, picks,
         picks_stride);
}

void gather_rows(const Rows& x, const int64_t* rows, int64_t count, void* out, int64_t out_count,
                 int64_t first, void* stream) {
  with_working_type(x.dtype, x.dtype, [&](auto real) {
    launch(gather_rows_kernel<decltype(real)>, ceil_div(x.batch * count, kBlockTeams), kBlock, 0,
           stream, x, rows, count, out, out_count, first);
  });
}

void seed_centroids(const SeedParams& params, Runtime& runtime) {
  if (params.x.batch == 0) return;
  const Candidates candidates = sample_candidates(params, runtime);
  if (candidates.masses) reduce(candidates, params.k, params.seed, params.centroids, runtime);
}

void reduce_candidates(const ReduceCandidatesParams& params, Runtime& runtime) {
  const Candidates given{params.candidates, const_cast<double*>(params.masses), nullptr};
  reduce(given, params.k, params.seed, params.centroids, runtime);
}

}  // namespace vqcore::cuda
