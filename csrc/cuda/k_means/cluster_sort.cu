// A stable counting sort of rows by label, in one pass for any number of clusters.
#include "cuda/k_means/clusters.h"

namespace vqcore::cuda {
namespace {

// More segments shorten each warp's walk, and enlarge the histogram that is cleared and scanned.
constexpr int64_t kLeastSegmentRows = 128, kMaxSegments = 1024, kHistogramBudget = 1 << 22;

// -1 if the row belongs to no cluster.
VQ_DEVICE int64_t label_of(const Membership& membership, int64_t flat, int64_t k) {
  const int64_t label = membership.labels[flat];
  const bool kept = (!membership.mask || membership.mask[flat]) &&
                    (!membership.weights || membership.weights[flat] > 0);
  return kept && label >= 0 && label < k ? label : -1;
}

// One warp a segment. No other warp touches its counters, so the ranks follow row order.
__global__ void __launch_bounds__(kBlock) rank_kernel(Clusters all, Membership membership) {
  const int64_t problem = warp_in_grid() / all.segments, segment = warp_in_grid() % all.segments;
  if (problem >= all.batch || !is_active(membership.active, problem)) return;
  const int64_t begin = problem * all.count + segment * all.segment_rows;
  const int64_t end = lesser(begin + all.segment_rows, (problem + 1) * all.count);
  const auto label_at = [&](int64_t flat) {
    return flat < end ? label_of(membership, flat, all.k) : -1;
  };

  int64_t next = label_at(begin + lane());
  for (int64_t flat = begin + lane(); flat - lane() < end; flat += kWarp) {
    const int64_t label = next;
    next = label_at(flat + kWarp);
    const unsigned peers = __match_any_sync(kWholeWarp, label);
    Counter before = 0;
    if (label >= 0 && rank_among(peers) == 0) {
      before = atomicAdd(&all.histogram[(problem * all.k + label) * all.segments + segment],
                         Counter(__popc(peers)));
    }
    before = __shfl_sync(kWholeWarp, before, __ffs(peers) - 1);
    if (label >= 0) all.ranks[flat] = before + rank_among(peers);
    __syncwarp(kWholeWarp);
  }
}

// One warp a cluster: turns its counts into offsets, and claims its members, runs and folds.
__global__ void __launch_bounds__(kBlock) place_kernel(Clusters all, const int* active) {
  const int64_t number = warp_in_grid(), problem = number / all.k;
  if (problem >= all.batch || !is_active(active, problem)) return;
  Cluster cluster{0, int64_t(warp_accumulate(all.histogram + number * all.segments, all.segments)),
                  0};
  if (lane() == 0) {
    if (cluster.size == 0) {
      all.has_empty[problem] = 1;
    } else {
      cluster.first_member = atomicAdd(&all.cursors[0], Counter(cluster.size));
      cluster.first_run = atomicAdd(&all.cursors[1], Counter(cluster.runs()));
    }
    all.clusters[number] = cluster;
  }
  const int64_t first_run = __shfl_sync(kWholeWarp, cluster.first_run, 0);
  for (int64_t run = lane(); run < cluster.runs(); run += kWarp) {
    all.run_clusters[first_run + run] = number;
  }
  for (int64_t fold = lane(); fold < cluster.folds(); fold += kWarp) {
    all.fold_runs[atomicAdd(&all.cursors[2], Counter(1))] = first_run + fold * kFoldRuns;
  }
}

// One thread a row.
__global__ void __launch_bounds__(kBlock) scatter_kernel(Clusters all, Membership membership) {
  const int64_t flat = thread_in_grid(), problem = flat / all.count, row = flat % all.count;
  if (problem >= all.batch || !is_active(membership.active, problem)) return;
  const int64_t label = label_of(membership, flat, all.k), number = problem * all.k + label;
  if (label < 0) return;
  all.members[all.clusters[number].first_member + all.rank(number, row, flat)] = row;
}

}  // namespace

ClusterSummer::ClusterSummer(const Rows& x, int64_t k, Runtime& runtime)
    : x_(x), stream_(runtime.stream()) {
  Clusters& all = clusters_;
  all.batch = x.batch;
  all.count = x.count;
  all.k = k;
  all.dim = x.dim;
  const int64_t affordable = kHistogramBudget / greater<int64_t>(x.batch * k, 1);
  const int64_t most = greater<int64_t>(1, lesser(affordable, kMaxSegments));
  all.segment_rows = greater(kLeastSegmentRows, round_up(ceil_div(x.count, most), kWarp));
  all.segments = ceil_div(x.count, all.segment_rows);
  workspace_ =
      allocate(runtime, array(all.cursors, all.counters()), array(all.ranks, x.batch * x.count),
               array(all.clusters, x.batch * k), array(all.members, x.batch * x.count),
               array(all.run_clusters, all.max_runs()), array(all.run_weights, all.max_runs()),
               array(all.run_sums, all.max_runs() * x.dim), array(all.fold_runs, all.max_folds()));
  all.has_empty = reinterpret_cast<int*>(all.cursors + 3);  // one fill clears all three
  all.histogram = all.cursors + 3 + x.batch;
}

const Clusters& ClusterSummer::sort(const Membership& membership) {
  const Clusters& all = clusters_;
  fill_bytes(all.cursors, 0, all.counters() * sizeof(Counter), stream_);
  launch(rank_kernel, ceil_div(all.batch * all.segments, kBlockWarps), kBlock, 0, stream_, all,
         membership);
  launch(place_kernel, ceil_div(all.batch * all.k, kBlockWarps), kBlock, 0, stream_, all,
         membership.active);
  launch(scatter_kernel, ceil_div(all.batch * all.count, kBlock), kBlock, 0, stream_, all,
         membership);
  return all;
}

}  // namespace vqcore::cuda
