// What the launchers of k-means take: two whole algorithms, and the steps that they are made of.
// vqcore/ops/k_means runs the steps itself on rows that no one call can see. See also params.h.
#pragma once

#include <functional>

#include "common/params.h"

namespace vqcore {

// Is told, on the launcher's thread, how many rounds or iterations are done. It may throw.
using Watcher = std::function<void(int64_t)>;

// vqcore.reference.lloyd is the definition. N >= K. The public op rejects non-finite input and
// negative weights; given them, a launcher may return anything but stays within its arrays.
struct LloydParams {
  Rows x;                 // (B, N, d)
  const double* weights;  // (B, N), or null for ones
  int64_t k;
  int64_t max_iters;
  double tol;
  Dtype centroid_dtype;  // Real: float32 or float64, and float64 if x is
  void* centroids;       // in and out (B, K, d)
  int64_t* labels;       // out (B, N)
  double* counts;        // out (B, K): the weight of each cluster
  double* inertia;       // out (B)
  int64_t* iterations;   // out (B)

  const Watcher* watcher = nullptr;  // only if B is 1
};

// vqcore.reference.seed_centroids is the definition. Inputs as for Lloyd.
struct SeedParams {
  Rows x;                 // (B, N, d)
  const double* weights;  // (B, N), or null for ones
  int64_t k;
  uint64_t seed;
  int64_t rounds;
  double oversampling;
  void* centroids;  // out (B, K, d) Real

  const Watcher* watcher = nullptr;  // only if B is 1
};

// The last step of seeding alone: greedy k-means++ among weighted candidates, and Lloyd on them.
struct ReduceCandidatesParams {
  Rows candidates;       // (1, M, d) Real, contiguous; M is at least 1
  const double* masses;  // (M)
  int64_t k;
  uint64_t seed;
  void* centroids;  // out (K, d) Real
};

// What a backend may remember of each row between two assignments, to skip work in the second.
struct Bounds {
  void* data;           // null for nothing, or else (N) floats or (N, table_width) 16-bit words
  int64_t table_width;  // 0, or what cpu::table_width gives
};

// Each row's nearest centroid, and the reported Euclidean distance to it.
struct AssignParams {
  Rows x;          // (1, N, d)
  Rows centroids;  // (1, K, d) Real, contiguous

  // Null, or the centroids of the call that last wrote these labels, distances and bounds.
  const void* previous;

  // (N) or null, and null if there are bounds. A row with no centroid nearer than its limit may
  // get any distance that is not under the limit, and any label.
  const double* limits;

  int64_t* labels;    // (N)
  double* distances;  // (N)
  Bounds bounds;
};

// The columns that follow a cluster's weighted sum in its totals. The last two are the largest
// weight * |element| and the largest weight of the rows that were taken out again.
enum TotalsColumn { kWeight, kMembers, kLargestTermRemoved, kLargestWeightRemoved, kTotalsColumns };

// Subtracting a term this many times what remains costs a sum 12 of its 53 bits. Past that, the
// cluster is summed again.
constexpr double kMaxCancellation = 4096;

// Moves each row of positive weight from the totals of the cluster that it is counted in to those
// of its label. A label outside [0, K) names no cluster.
struct TallyParams {
  Rows x;                  // (1, N, d)
  const double* weights;   // (N), or null for ones
  const int64_t* labels;   // (N)
  const int64_t* counted;  // (N), or null if no row is counted yet
  const double* origins;   // (K, d) or null: each is subtracted from its cluster's rows
  int64_t k;
  double* totals;  // in and out (K, d + kTotalsColumns)
};

// The rows that empty clusters move to, by the rule of common/k_means/refill.h.
struct RefillParams {
  Rows x;                   // (1, N, d)
  const double* weights;    // (N), or null for ones
  const double* distances;  // (N)
  int64_t k;
  const bool* is_empty;  // (K)
  int64_t* rows;         // out (K); -1 for a cluster that stays
};

// philox_uniform at `first` and the indices that follow it.
struct UniformParams {
  uint64_t seed, stream;
  int64_t first, count;
  double* draws;  // out (count)
};

}  // namespace vqcore
