// Adds up sorted rows in float64, a run at a time.
#include "cuda/k_means/clusters.h"
#include "cuda/runtime/ops.h"

namespace vqcore::cuda {
namespace {

using Sums = Strip<double>;

VQ_INLINE int64_t strip_count(int64_t dim) {
  return greater<int64_t>(1, ceil_div(dim, Sums::kWidth));
}

// One warp takes one strip of one run. Its teams take turns at the rows.
__global__ void __launch_bounds__(kBlock)
    run_sums_kernel(Clusters all, Rows x, const double* weights, Origin origin, Rows codebook) {
  const int64_t run = warp_in_grid() / strip_count(x.dim);
  const int64_t start = warp_in_grid() % strip_count(x.dim) * Sums::kWidth;
  if (Counter(run) >= all.cursors[1]) return;
  const int64_t number = all.run_clusters[run], problem = number / all.k;
  const Cluster cluster = all.clusters[number];
  const int64_t before = (run - cluster.first_run) * kRunLength;
  const int64_t* members = all.members + cluster.first_member + before;
  const int length = int(lesser<int64_t>(cluster.size - before, kRunLength));

  Sums base = strip_of(0.0);
  if (origin != Origin::kZero) {
    base = load_strip<double>(origin == Origin::kCode ? vector_at(codebook, problem, number % all.k)
                                                      : vector_at(x, problem, members[-before]),
                              start);
  }

  Sums sums = strip_of(0.0);
  double total_weight = 0;
  int position = lane() / kTeam;
  int64_t next = members[lesser(position, length - 1)];
  for (; position < length; position += kWarpTeams) {
    const int64_t row = next;
    next = members[lesser(position + kWarpTeams, length - 1)];
    const double weight = weights ? weights[problem * x.count + row] : 1;
    const Sums values = load_strip<double>(vector_at(x, problem, row), start);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      sums.at[i] = fma(weight, values.at[i] - base.at[i], sums.at[i]);
    }
    total_weight += weight;
  }

#pragma unroll
  for (double& sum : sums.at) sum = warp_reduce<kTeam>(sum, Add{});
  total_weight = warp_reduce<kTeam>(total_weight, Add{});
  if (lane() < kTeam) store_strip(all.run_sums, Dtype::kFloat64, x.dim, run, start, sums);
  if (lane() == 0 && start == 0) all.run_weights[run] = total_weight;
}

// One block a fold. Its threads take the columns, and the weight as one more.
__global__ void __launch_bounds__(kBlock) fold_kernel(Clusters all) {
  if (blockIdx.x >= all.cursors[2]) return;
  const int64_t run = all.fold_runs[blockIdx.x];
  const Cluster cluster = all.clusters[all.run_clusters[run]];
  const int64_t runs = lesser<int64_t>(cluster.first_run + cluster.runs() - run, kFoldRuns);
  for (int64_t column = threadIdx.x; column <= all.dim; column += kBlock) {
    double* values =
        column < all.dim ? all.run_sums + run * all.dim + column : all.run_weights + run;
    *values = Clusters::add_runs(values, runs, column < all.dim ? all.dim : 1);
  }
}

// One thread for each column of each cluster, and one more for its weight.
__global__ void __launch_bounds__(kBlock)
    write_sums_kernel(Clusters all, Dtype dtype, void* sums, void* weights) {
  const int64_t number = thread_in_grid() / (all.dim + 1),
                column = thread_in_grid() % (all.dim + 1);
  if (number >= all.batch * all.k) return;
  const Cluster cluster = all.clusters[number];
  if (column == all.dim) {
    store_element(weights, dtype, number, all.weight(cluster));
  } else {
    store_element(sums, dtype, number * all.dim + column, all.sum(cluster, column));
  }
}

}  // namespace

const Clusters& ClusterSummer::sum(const Membership& membership, Origin origin,
                                   const Rows& codebook) {
  sort(membership);
  launch(run_sums_kernel, ceil_div(clusters_.max_runs() * strip_count(x_.dim), kBlockWarps), kBlock,
         0, stream_, clusters_, x_, membership.weights, origin, codebook);
  launch(fold_kernel, clusters_.max_folds(), kBlock, 0, stream_, clusters_);
  return clusters_;
}

void write_cluster_sums(const Clusters& clusters, Dtype dtype, void* sums, void* weights,
                        void* stream) {
  launch(write_sums_kernel, ceil_div(clusters.batch * clusters.k * (clusters.dim + 1), kBlock),
         kBlock, 0, stream, clusters, dtype, sums, weights);
}

void cluster_sums(const ClusterSumsParams& params, Runtime& runtime) {
  ClusterSummer summer(params.x, params.k, runtime);
  write_cluster_sums(summer.sum({params.indices, nullptr, nullptr, nullptr}, Origin::kZero),
                     working_dtype(params.x.dtype, Dtype::kFloat32), params.sums, params.counts,
                     runtime.stream());
}

}  // namespace vqcore::cuda
