// The steps of k-means one at a time, for rows that come in blocks. They keep no bounds.
#include "common/philox.h"
#include "cuda/k_means/clusters.h"
#include "cuda/k_means/refill.h"
#include "cuda/runtime/ops.h"
#include "cuda/search/assign.h"

namespace vqcore::cuda {
namespace {

// Doubles that are not negative order as their bits do.
VQ_DEVICE void raise_to(double* place, double value) {
  atomicMax(reinterpret_cast<Counter*>(place), bit_cast<Counter>(value));
}

// One warp a row: marks it if it has moved, and notes how much it takes from its old cluster.
__global__ void __launch_bounds__(kBlock) departures_kernel(TallyParams params, bool* has_moved) {
  const int64_t row = warp_in_grid(), dim = params.x.dim;
  if (row >= params.x.count) return;
  const int64_t left = params.counted[row];
  const double weight = params.weights ? params.weights[row] : 1;
  const bool moves = left != params.labels[row];
  if (lane() == 0) has_moved[row] = moves;
  if (!moves || left < 0 || left >= params.k || !(weight > 0)) return;
  double largest = 0;
  for (int64_t column = lane(); column < dim; column += kWarp) {
    largest = greater(largest, fabs(load_element<double>(vector_at(params.x, 0, row), column)));
  }
  largest = warp_reduce(largest, Greatest{});
  if (lane() != 0) return;
  double* columns = params.totals + left * (dim + kTotalsColumns) + dim;
  raise_to(columns + kLargestTermRemoved, weight * largest);
  raise_to(columns + kLargestWeightRemoved, weight);
}

// One thread for each column of each cluster's sum, and one more for its weight and members.
__global__ void __launch_bounds__(kBlock)
    add_totals_kernel(Clusters all, double sign, double* totals) {
  const int64_t label = thread_in_grid() / (all.dim + 1), column = thread_in_grid() % (all.dim + 1);
  if (label >= all.k) return;
  const Cluster cluster = all.clusters[label];
  double* own = totals + label * (all.dim + kTotalsColumns) + column;
  if (column < all.dim) {
    *own += sign * all.sum(cluster, column);
  } else {
    own[kWeight] += sign * all.weight(cluster);
    own[kMembers] += sign * double(cluster.size);
  }
}

// One block. `claims` is room for one a row.
__global__ void __launch_bounds__(kRefillThreads, 1)
    refill_rows_kernel(RefillParams params, double* claims) {
  block_refill(
      params.k, [&](int64_t cluster) { return params.is_empty[cluster]; },
      Claimants(params.x, params.weights, params.distances, claims),
      [&](int64_t cluster, int64_t row) {
        if (threadIdx.x == 0) params.rows[cluster] = row;
      });
}

__global__ void __launch_bounds__(kBlock) uniform_kernel(UniformParams params) {
  const int64_t i = thread_in_grid();
  if (i >= params.count) return;
  params.draws[i] = philox_uniform(params.seed, params.stream, uint64_t(params.first) + i);
}

}  // namespace

void assign(const AssignParams& params, Runtime& runtime) {
  if (params.x.count == 0) return;
  Assigner(params.x, runtime).assign(params.centroids, params.labels);
  measure(params.x, params.centroids, params.labels, nullptr, Dtype::kFloat64, params.distances,
          runtime.stream());
}

void tally(const TallyParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  if (x.count == 0) return;
  bool* has_moved;
  const Workspace workspace = allocate(runtime, array(has_moved, x.count));
  ClusterSummer summer(x, params.k, runtime);
  const auto add = [&](const int64_t* labels, double sign) {
    const Clusters& clusters =
        summer.sum({labels, params.weights, params.counted ? has_moved : nullptr, nullptr},
                   params.origins ? Origin::kCode : Origin::kZero,
                   contiguous_rows(params.origins, Dtype::kFloat64, 1, params.k, x.dim));
    launch(add_totals_kernel, ceil_div(params.k * (x.dim + 1), kBlock), kBlock, 0, runtime.stream(),
           clusters, sign, params.totals);
  };
  if (params.counted) {
    launch(departures_kernel, ceil_div(x.count, kBlockWarps), kBlock, 0, runtime.stream(), params,
           has_moved);
    add(params.counted, -1);
  }
  add(params.labels, 1);
}

void refill(const RefillParams& params, Runtime& runtime) {
  double* claims;
  const Workspace workspace = allocate(runtime, array(claims, params.x.count));
  fill_bytes(params.rows, 0xff, params.k * sizeof(int64_t), runtime.stream());
  launch(refill_rows_kernel, 1, kRefillThreads, sizeof(ReductionShared), runtime.stream(), params,
         claims);
}

void uniform(const UniformParams& params, Runtime& runtime) {
  launch(uniform_kernel, ceil_div(params.count, kBlock), kBlock, 0, runtime.stream(), params);
}

}  // namespace vqcore::cuda
