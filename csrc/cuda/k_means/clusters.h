// Sums over clusters with the same bits on every run. A stable counting sort lines up each
// cluster's rows, warps add them in runs of fixed length, and readers add the runs in order.
#pragma once

#include "cuda/runtime/team.h"
#include "cuda/runtime/workspace.h"

namespace vqcore::cuda {

constexpr int kRunLength = 128;

// A collapsed codebook puts thousands of runs in one cluster. If it has more than this many, each
// fold of this many is first added into its first run, and readers add those.
constexpr int kFoldRuns = 128;

// A row belongs to the cluster that its label names, unless it is masked or has no weight.
struct Membership {
  const int64_t* labels;  // (B, N); those outside [0, K) are skipped
  const double* weights;  // (B, N), or null for ones
  const bool* mask;       // (B, N), or null
  const int* active;      // (B), or null; problems marked 0 are skipped
};

// Where a cluster lies in these arrays varies from run to run. The order within it does not.
struct Cluster {
  int64_t first_member, size, first_run;

  VQ_DEVICE int64_t runs() const { return ceil_div(size, kRunLength); }
  VQ_DEVICE int64_t folds() const { return runs() > kFoldRuns ? ceil_div(runs(), kFoldRuns) : 0; }
};

// What is subtracted from each row before it is added.
enum class Origin { kZero, kFirstMember, kCode };

// The device's view. A cluster's number is problem * K + label.
struct Clusters {
  int64_t batch, count, k, dim;
  int64_t segments, segment_rows;  // a warp ranks one segment of a problem's rows

  Counter* cursors;       // members, runs and folds handed out so far
  int* has_empty;         // (B)
  Counter* histogram;     // (B, K, segments)
  Counter* ranks;         // (B, N) among the segment's rows with the same label
  Cluster* clusters;      // (B, K)
  int64_t* members;       // (B * N) rows
  int64_t* run_clusters;  // (runs)
  double* run_weights;    // (runs)
  double* run_sums;       // (runs, d)
  int64_t* fold_runs;     // (folds) the first run of each

  VQ_INLINE int64_t counters() const { return 3 + batch + batch * k * segments; }

  VQ_INLINE int64_t max_runs() const { return batch * (count / kRunLength + lesser(k, count)); }

  // A cluster has at most twice as many folds as whole ones.
  VQ_INLINE int64_t max_folds() const {
    return 2 * batch * (greater<int64_t>(count - 1, 0) / (kRunLength * kFoldRuns));
  }

  // A row's place among its cluster's members. `flat` is problem * N + row.
  VQ_DEVICE int64_t rank(int64_t number, int64_t row, int64_t flat) const {
    return histogram[number * segments + row / segment_rows] + ranks[flat];
  }

  VQ_DEVICE double weight(const Cluster& cluster) const {
    return add_cluster(cluster, run_weights, 1);
  }

  // The weighted sum of row - origin.
  VQ_DEVICE double sum(const Cluster& cluster, int64_t column) const {
    return add_cluster(cluster, run_sums + column, dim);
  }

  static VQ_DEVICE double add_cluster(const Cluster& cluster, const double* values,
                                      int64_t stride) {
    const int64_t folds = cluster.folds();
    return add_runs(values + cluster.first_run * stride, folds ? folds : cluster.runs(),
                    folds ? kFoldRuns * stride : stride);
  }

  static VQ_DEVICE double add_runs(const double* values, int64_t runs, int64_t stride) {
    double total = 0;
#pragma unroll 16
    for (int64_t run = 0; run < runs; ++run) total += values[run * stride];
    return total;
  }
};

class ClusterSummer {
 public:
  // With x.dim = 0 it sums the weights alone.
  ClusterSummer(const Rows& x, int64_t k, Runtime& runtime);

  // `codebook` is read for Origin::kCode.
  const Clusters& sum(const Membership& membership, Origin origin, const Rows& codebook = {});

  // The members and runs, without their sums.
  const Clusters& sort(const Membership& membership);

 private:
  Rows x_;
  void* stream_;
  Clusters clusters_;
  Workspace workspace_;
};

// Writes each cluster's (B, K, d) sum and (B, K) weight in `dtype`.
void write_cluster_sums(const Clusters& clusters, Dtype dtype, void* sums, void* weights,
                        void* stream);

}  // namespace vqcore::cuda
