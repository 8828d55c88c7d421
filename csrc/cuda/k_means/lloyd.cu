// Lloyd's iterations. Each problem stops by itself on the device, where kernels skip it from then
// on. The host queues iterations ahead, and only now and then asks whether any problem is left.
#include "cuda/k_means/clusters.h"
#include "cuda/k_means/refill.h"
#include "cuda/k_means/statistics.h"
#include "cuda/runtime/ops.h"
#include "cuda/search/assign.h"

namespace vqcore::cuda {
namespace {

constexpr int kIterationsPerPoll = 8;
constexpr int kDecidingThreads = FarRows::kOwners;

struct Progress {
  Counter* finished;      // how many problems have stopped
  int* active;            // (B)
  double* variances;      // (B), or null if tol is 0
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

// Moves the empty clusters, lowest first, to far rows. Returns their total squared move.
VQ_DEVICE double refill(const LloydParams& params, const Cluster* clusters, FarRows& far_rows) {
  const int64_t problem = blockIdx.x, dim = params.x.dim;
  double shift = 0;
  for (int64_t own = threadIdx.x;;) {
    while (own < params.k && clusters[own].size > 0) own += kDecidingThreads;
    const int64_t empty = block_reduce(own, Least{});
    const FarRow far = far_rows.peek();
    if (empty >= params.k || far.distance == 0) break;
    for (int64_t column = threadIdx.x; column < dim; column += kDecidingThreads) {
      shift += move_centroid(params, (problem * params.k + empty) * dim + column,
                             load_element<double>(vector_at(params.x, problem, far.row), column));
    }
    far_rows.spend(far);
    if (own == empty) own += kDecidingThreads;
  }
  return block_reduce(shift, Add{});
}

// One block a problem, whose rows have just been assigned and summed: stops it, or begins its next
// iteration with the empty clusters.
__global__ void __launch_bounds__(kDecidingThreads, 1)
    decide_kernel(LloydParams params, Clusters all, Progress progress) {
  const int64_t problem = blockIdx.x, first = problem * params.x.count;
  if (!progress.active[problem]) return;
  const Cluster* clusters = all.clusters + problem * params.k;
  const int64_t iterations = params.iterations[problem];
  const int64_t parts = params.k * column_groups(params.x.dim);
  double shift = INFINITY;
  if (iterations > 0) {
    shift = block_total(progress.mean_shifts + problem * parts, parts);
    shift += progress.refill_shifts[problem];
  }

  // With no empty cluster there are no distances, and no far row is needed.
  Rows rows = params.x.problem(problem);
  if (!all.has_empty[problem]) rows.count = 0;
  FarRows far_rows(rows, params.weights ? params.weights + first : nullptr,
                   progress.distances + first);
  const bool can_refill = far_rows.peek().distance > 0;
  const bool small =
      iterations > 0 && progress.variances && shift <= params.tol * progress.variances[problem];

  if (iterations == params.max_iters || shift == 0 || (small && !can_refill)) {
    for (int64_t label = threadIdx.x; label < params.k; label += kDecidingThreads) {
      params.counts[problem * params.k + label] = all.weight(clusters[label]);
    }
    if (threadIdx.x == 0) {
      progress.active[problem] = 0;
      atomicAdd(progress.finished, Counter(1));
    }
    return;
  }
  const double refill_shift = can_refill ? refill(params, clusters, far_rows) : 0;
  if (threadIdx.x == 0) {
    progress.refill_shifts[problem] = refill_shift;
    params.iterations[problem] = iterations + 1;
  }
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

}  // namespace

void lloyd(const LloydParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  if (x.batch == 0) return;
  void* stream = runtime.stream();
  const Rows centroids =
      contiguous_rows(params.centroids, params.centroid_dtype, x.batch, params.k, x.dim);
  const int64_t mean_warps = x.batch * params.k * column_groups(x.dim);

  Progress progress;
  const Workspace workspace =
      allocate(runtime, array(progress.finished, 1), array(progress.active, x.batch),
               array(progress.variances, x.batch), array(progress.distances, x.batch * x.count),
               array(progress.mean_shifts, mean_warps), array(progress.refill_shifts, x.batch));
  fill_bytes(progress.finished, 0, sizeof(Counter), stream);
  fill_bytes(progress.active, 1, x.batch * sizeof(int), stream);
  fill_bytes(params.iterations, 0, x.batch * sizeof(int64_t), stream);
  if (params.tol > 0) {
    mean_variances(x, params.weights, progress.variances, runtime);
  } else {
    progress.variances = nullptr;
  }

  Assigner assigner(x, runtime);
  ClusterSummer summer(x, params.k, runtime);
  for (int64_t iteration = 0;; ++iteration) {
    assigner.assign(centroids, params.labels, progress.active);
    const Clusters& clusters =
        summer.sum({params.labels, params.weights, nullptr, progress.active}, Origin::kFirstMember);
    measure(x, centroids, params.labels, clusters.has_empty, Dtype::kFloat64, progress.distances,
            stream);
    launch(decide_kernel, x.batch, kDecidingThreads, sizeof(ReductionShared), stream, params,
           clusters, progress);
    if (iteration == params.max_iters) break;
    launch(means_kernel, ceil_div(mean_warps, kBlockWarps), kBlock, 0, stream, params, clusters,
           progress);

    if (runtime.interrupted()) return;
    if ((iteration + 1) % kIterationsPerPoll == 0) {
      Counter finished;
      copy_to_host(&finished, progress.finished, sizeof(finished), stream);
      if (finished == Counter(x.batch)) break;
    }
  }

  measure(x, centroids, params.labels, nullptr, Dtype::kFloat64, progress.distances, stream);
  weighted_totals(params.weights, progress.distances, x.batch, x.count, params.inertia, runtime);
}

}  // namespace vqcore::cuda
