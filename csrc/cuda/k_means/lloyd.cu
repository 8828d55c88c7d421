// The steps of common/k_means/lloyd.h for a whole batch. Each problem stops by itself on the
// device, where kernels skip it from then on. The host queues iterations ahead, and only now and
// then asks whether any problem is left.
#include <cassert>

#include "common/k_means/lloyd.h"
#include "cuda/k_means/clusters.h"
#include "cuda/k_means/refill.h"
#include "cuda/k_means/statistics.h"
#include "cuda/runtime/ops.h"
#include "cuda/search/assign.h"

namespace vqcore::cuda {
namespace {

constexpr int kIterationsPerPoll = 8;
constexpr int kDecidingThreads = 512;

struct Progress {
  Counter* finished;      // how many problems have stopped
  int* active;            // (B)
  double* variances;      // (B), unless tol is 0
  double* distances;      // (B, N); during the iterations, only for problems with an empty cluster
  double* mean_shifts;    // (B, K, column_groups) squared moves of the centroids that have members
  double* refill_shifts;  // (B) and of those that had none
};

VQ_INLINE int64_t column_groups(int64_t dim) { return ceil_div(dim, kWarp); }

// Writes one element of a centroid, and returns its squared move.
VQ_DEVICE double move_centroid(const LloydParams& params, int64_t element, double value) {
  const double previous =
      load_element<double>({params.centroids, params.centroid_dtype, 0}, element);
  if (params.centroid_dtype == Dtype::kFloat32) value = float(value);
  store_element(params.centroids, params.centroid_dtype, element, value);
  return (value - previous) * (value - previous);
}

// One warp takes 32 columns of one cluster. The sums are about its first member, so that equal rows
// have their own mean, to the bit.
__global__ void __launch_bounds__(kBlock, 4)
    means_kernel(LloydParams params, Clusters all, Progress progress) {
  const int64_t number = warp_in_grid() / column_groups(all.dim), problem = number / all.k;
  const int64_t column = warp_in_grid() % column_groups(all.dim) * kWarp + lane();
  if (problem >= all.batch || !progress.active[problem]) return;
  const Cluster cluster = all.clusters[number];
  double shift = 0;
  if (cluster.size > 0 && column < all.dim) {
    const Vector base = vector_at(params.x, problem, all.members[cluster.first_member]);
    const double mean =
        load_element<double>(base, column) + all.sum(cluster, column) / all.weight(cluster);
    shift = move_centroid(params, number * all.dim + column, mean);
  }
  shift = warp_reduce(shift, Add{});
  if (lane() == 0) progress.mean_shifts[warp_in_grid()] = shift;
}

// One block a problem.
__global__ void __launch_bounds__(kRefillThreads, 1)
    refill_kernel(LloydParams params, Clusters all, Progress progress) {
  const int64_t problem = blockIdx.x, first = problem * params.x.count, dim = params.x.dim;
  if (!progress.active[problem] || !all.has_empty[problem]) return;
  double *distances = progress.distances + first, shift = 0;
  block_refill(
      params.k, [&](int64_t label) { return all.clusters[problem * params.k + label].size == 0; },
      Claimants(params.x.problem(problem), params.weights ? params.weights + first : nullptr,
                distances, distances),
      [&](int64_t label, int64_t row) {
        for (int64_t column = threadIdx.x; column < dim; column += kRefillThreads) {
          shift += move_centroid(params, (problem * params.k + label) * dim + column,
                                 load_element<double>(vector_at(params.x, problem, row), column));
        }
      });
  shift = block_reduce(shift, Add{});
  if (threadIdx.x == 0) progress.refill_shifts[problem] = shift;
}

// What the stopping rule asks of one problem. A whole block answers together.
struct Standing {
  const LloydParams& params;
  const Clusters& all;
  const Progress& progress;
  int64_t problem;

  VQ_DEVICE double shift() const {
    const int64_t parts = params.k * column_groups(params.x.dim);
    const double of_refill = progress.refill_shifts[problem];
    return block_total(progress.mean_shifts + problem * parts, parts) + of_refill;
  }

  VQ_DEVICE double variance() const { return params.tol > 0 ? progress.variances[problem] : 0; }
  VQ_DEVICE bool has_empty() const { return all.has_empty[problem]; }

  VQ_DEVICE double inertia() const {
    assert(has_empty() && "LloydSteps::assign measures no other problem's distances");
    const int64_t end = (problem + 1) * params.x.count;
    double sum = 0;
    for (int64_t row = problem * params.x.count + threadIdx.x; row < end; row += blockDim.x) {
      const double weight = params.weights ? params.weights[row] : 1;
      if (weight > 0) sum += weight * progress.distances[row];
    }
    return block_reduce(sum, Add{});
  }
};

// While the clusters are still this problem's: the next sort leaves a stopped one out.
VQ_DEVICE void write_counts(const LloydParams& params, const Clusters& all, int64_t problem) {
  for (int64_t label = threadIdx.x; label < params.k; label += blockDim.x) {
    params.counts[problem * params.k + label] =
        all.weight(all.clusters[problem * params.k + label]);
  }
}

// One block a problem: ends its iteration, and stops it if it has converged.
__global__ void __launch_bounds__(kDecidingThreads, 1)
    decide_kernel(LloydParams params, LloydRun run, Clusters all, Progress progress) {
  const int64_t problem = blockIdx.x;
  if (!progress.active[problem]) return;
  const Standing standing{params, all, progress, problem};
  const bool stops = has_converged(run, standing);
  if (stops) write_counts(params, all, problem);
  __syncthreads();
  if (threadIdx.x != 0) return;
  params.iterations[problem] = run.iterations;
  progress.refill_shifts[problem] = 0;
  progress.active[problem] = !stops;
  if (stops) atomicAdd(progress.finished, Counter(1));
}

// One block a problem, for those that the loop left before they converged.
__global__ void __launch_bounds__(kBlock)
    counts_kernel(LloydParams params, Clusters all, Progress progress) {
  if (progress.active[blockIdx.x]) write_counts(params, all, blockIdx.x);
}

class LloydSteps {
 public:
  LloydSteps(const LloydParams& params, Runtime& runtime)
      : params_(params),
        x_(params.x),
        centroids_(
            contiguous_rows(params.centroids, params.centroid_dtype, x_.batch, params.k, x_.dim)),
        mean_warps_(x_.batch * params.k * column_groups(x_.dim)),
        runtime_(runtime),
        stream_(runtime.stream()),
        assigner_(x_, runtime),
        summer_(x_, params.k, runtime) {
    workspace_ = allocate(
        runtime, array(progress_.finished, 1), array(progress_.active, x_.batch),
        array(progress_.variances, x_.batch), array(progress_.distances, x_.batch * x_.count),
        array(progress_.mean_shifts, mean_warps_), array(progress_.refill_shifts, x_.batch));
    fill_bytes(progress_.finished, 0, sizeof(Counter), stream_);
    fill_bytes(progress_.active, 1, x_.batch * sizeof(int), stream_);
    fill_bytes(progress_.refill_shifts, 0, x_.batch * sizeof(double), stream_);
    fill_bytes(params.iterations, 0, x_.batch * sizeof(int64_t), stream_);
    if (params.tol > 0) mean_variances(x_, params.weights, progress_.variances, runtime);
  }

  void assign() {
    assigner_.assign(centroids_, params_.labels, progress_.active);
    clusters_ = summer_.sum({params_.labels, params_.weights, nullptr, progress_.active},
                            Origin::kFirstMember);
    measure_distances(clusters_.has_empty);
  }

  void update() {
    launch(means_kernel, ceil_div(mean_warps_, kBlockWarps), kBlock, 0, stream_, params_, clusters_,
           progress_);
  }

  void refill() {
    launch(refill_kernel, x_.batch, kRefillThreads, sizeof(ReductionShared), stream_, params_,
           clusters_, progress_);
  }

  void reassign() { assign(); }

  // Whether all have, as far as the host knows. For a watcher it asks every time.
  bool have_converged(const LloydRun& run) {
    launch(decide_kernel, x_.batch, kDecidingThreads, sizeof(ReductionShared), stream_, params_,
           run, clusters_, progress_);
    if (runtime_.interrupted()) return true;
    if (!params_.watcher && run.iterations % kIterationsPerPoll != 0) return false;
    Counter finished;
    copy_to_host(&finished, progress_.finished, sizeof(finished), stream_);
    return finished == Counter(x_.batch);
  }

  void report(const LloydRun& run, bool) {
    if (params_.watcher) (*params_.watcher)(run.iterations);
  }

  void write_results() {
    launch(counts_kernel, x_.batch, kBlock, 0, stream_, params_, clusters_, progress_);
    measure_distances(nullptr);
    weighted_totals(params_.weights, progress_.distances, x_.batch, x_.count, params_.inertia,
                    runtime_);
  }

 private:
  void measure_distances(const int* wanted) {
    measure(x_, centroids_, params_.labels, wanted, Dtype::kFloat64, progress_.distances, stream_);
  }

  const LloydParams& params_;
  const Rows& x_;
  const Rows centroids_;
  const int64_t mean_warps_;
  Runtime& runtime_;
  void* const stream_;
  Assigner assigner_;
  ClusterSummer summer_;
  Clusters clusters_;
  Progress progress_;
  Workspace workspace_;
};

}  // namespace

void lloyd(const LloydParams& params, Runtime& runtime) {
  if (params.x.batch == 0) return;
  LloydSteps steps(params, runtime);
  iterate({params.max_iters, params.tol}, steps);
  steps.write_results();
}

}  // namespace vqcore::cuda
