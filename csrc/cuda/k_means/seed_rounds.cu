// The rounds of k-means||. The host waits once a round, to learn how many rows were sampled.
#include <algorithm>
#include <vector>

#include "common/seeding.h"
#include "cuda/k_means/clusters.h"
#include "cuda/k_means/seed.h"
#include "cuda/k_means/statistics.h"
#include "cuda/search/assign.h"

namespace vqcore::cuda {
namespace {

constexpr int64_t kNoMoreRounds = -1;

struct Sampling {
  int64_t* owners;        // (B, N) each row's nearest candidate so far
  double* distances;      // (B, N) and how far that is
  double* costs;          // (B) weights . distances, or 0 once the problem has enough candidates
  int64_t* warp_offsets;  // (B, warps) how many rows were sampled by, and then before, each warp
  int64_t* sampled;       // (B) how many in all, or kNoMoreRounds
};

VQ_DEVICE bool is_sampling(double cost) { return cost > 0 && is_finite(cost); }

// One warp takes 32 rows. Called twice, with the same draws: to count the sampled rows, and then to
// list them in order in `rows`, which is (B, places).
__global__ void __launch_bounds__(kBlock)
    sample_kernel(SeedParams params, Sampling sampling, int64_t round, int64_t* rows,
                  int64_t places) {
  const int64_t count = params.x.count, warps = ceil_div(count, kWarp);
  const int64_t problem = warp_in_grid() / warps, row = warp_in_grid() % warps * kWarp + lane();
  if (problem >= params.x.batch) return;
  bool taken = false;
  if (row < count && is_sampling(sampling.costs[problem])) {
    const int64_t flat = problem * count + row;
    const double cost = (params.weights ? params.weights[flat] : 1) * sampling.distances[flat];
    taken = is_sampled(params.seed, round, row, cost, sampling.costs[problem],
                       round_quota(round, params.rounds, params.oversampling, params.k));
  }
  const unsigned takers = __ballot_sync(kWholeWarp, taken);
  int64_t& offset = sampling.warp_offsets[warp_in_grid()];
  if (!rows && lane() == 0) offset = __popc(takers);
  if (rows && taken) rows[problem * places + offset + rank_among(takers)] = row;
}

// One block a problem. Each warp takes a range of the counts.
__global__ void __launch_bounds__(kBlock) offsets_kernel(Sampling sampling, int64_t warps) {
  const int64_t problem = blockIdx.x, share = ceil_div(warps, kBlockWarps);
  const int64_t begin = lesser(warp_in_block() * share, warps),
                count = lesser(share, warps - begin);
  int64_t* offsets = sampling.warp_offsets + problem * warps + begin;
  uint64_t* totals = shared_memory<ReductionShared>().warps;
  const int64_t total = warp_accumulate(offsets, count);
  if (lane() == 0) totals[warp_in_block()] = total;
  __syncthreads();

  int64_t before = 0;
  for (int warp = 0; warp < warp_in_block(); ++warp) before += totals[warp];
  for (int64_t i = lane(); i < count; i += kWarp) offsets[i] += before;
  if (threadIdx.x == kBlock - 1) {
    sampling.sampled[problem] =
        is_sampling(sampling.costs[problem]) ? before + total : kNoMoreRounds;
  }
}

// One block a problem: ends its rounds if k candidates have mass.
__global__ void __launch_bounds__(kBlock)
    enough_kernel(const double* masses, int64_t candidates, int64_t k, double* costs) {
  int64_t distinct = 0;
  for (int64_t i = threadIdx.x; i < candidates; i += kBlock) {
    distinct += masses[blockIdx.x * candidates + i] > 0;
  }
  distinct = block_reduce(distinct, Add{});
  if (threadIdx.x == 0 && distinct >= k) costs[blockIdx.x] = 0;
}

// One thread a row. `first` is the number of the round's first candidate.
__global__ void __launch_bounds__(kBlock)
    absorb_kernel(Sampling sampling, const int64_t* fresh_owners, const double* fresh_distances,
                  int64_t rows, int64_t first) {
  const int64_t flat = thread_in_grid();
  if (flat >= rows || !(fresh_distances[flat] < sampling.distances[flat])) return;
  sampling.distances[flat] = fresh_distances[flat];
  sampling.owners[flat] = first + fresh_owners[flat];
}

// One thread an element of the candidates. The sums are about each cluster's first member.
__global__ void __launch_bounds__(kBlock, 4)
    average_kernel(Rows x, Clusters all, void* candidates, Dtype dtype, double* masses) {
  const int64_t element = thread_in_grid(), number = element / all.dim, column = element % all.dim;
  if (number >= all.batch * all.k) return;
  const Cluster cluster = all.clusters[number];
  const double mass = all.weight(cluster);
  if (column == 0) masses[number] = mass;
  if (cluster.size == 0) return;
  const Vector base = vector_at(x, number / all.k, all.members[cluster.first_member]);
  store_element(candidates, dtype, element,
                load_element<double>(base, column) + all.sum(cluster, column) / mass);
}

class Sampler {
 public:
  Sampler(const SeedParams& params, Runtime& runtime)
      : params_(params),
        x_(params.x),
        real_(working_dtype(x_.dtype, x_.dtype)),
        warps_(ceil_div(x_.count, kWarp)),
        runtime_(runtime),
        stream_(runtime.stream()),
        assigner_(x_, runtime) {
    const int64_t rows = x_.batch * x_.count;
    workspace_ = allocate(runtime, array(sampling_.owners, rows), array(sampling_.distances, rows),
                          array(sampling_.costs, x_.batch), array(sampling_.sampled, x_.batch),
                          array(sampling_.warp_offsets, x_.batch * warps_),
                          array(fresh_owners_, rows), array(fresh_distances_, rows));
  }

  void draw_first() {
    pick_by_weight(params_.weights, x_.batch, x_.count,
                   philox_uniform(params_.seed, kFirstCandidateStream, 0), add_places(1), 1,
                   runtime_);
    fill_bytes(sampling_.owners, 0, x_.batch * x_.count * sizeof(int64_t), stream_);
    measure(x_, gathered(draws_.size() - 1).rows, sampling_.owners, nullptr, Dtype::kFloat64,
            sampling_.distances, stream_);
  }

  // False if no problem needed this round.
  bool draw_round(int64_t round) {
    weighted_totals(params_.weights, sampling_.distances, x_.batch, x_.count, sampling_.costs,
                    runtime_);
    if (round >= params_.rounds) {
      double* masses;
      const Workspace workspace = allocate(runtime_, array(masses, x_.batch * places_));
      weigh(masses);
      launch(enough_kernel, x_.batch, kBlock, sizeof(ReductionShared), stream_, masses, places_,
             params_.k, sampling_.costs);
    }

    const int64_t blocks = ceil_div(x_.batch * warps_, kBlockWarps);
    launch(sample_kernel, blocks, kBlock, 0, stream_, params_, sampling_, round, nullptr, 0);
    launch(offsets_kernel, x_.batch, kBlock, sizeof(ReductionShared), stream_, sampling_, warps_);
    std::vector<int64_t> sampled(x_.batch);
    copy_to_host(sampled.data(), sampling_.sampled, x_.batch * sizeof(int64_t), stream_);
    const int64_t places = *std::max_element(sampled.begin(), sampled.end()), first = places_;
    if (places <= 0) return places != kNoMoreRounds;
    launch(sample_kernel, blocks, kBlock, 0, stream_, params_, sampling_, round, add_places(places),
           places);

    const Candidates fresh = gathered(draws_.size() - 1);
    assigner_.assign(fresh.rows, fresh_owners_);
    measure(x_, fresh.rows, fresh_owners_, nullptr, Dtype::kFloat64, fresh_distances_, stream_);
    launch(absorb_kernel, ceil_div(x_.batch * x_.count, kBlock), kBlock, 0, stream_, sampling_,
           fresh_owners_, fresh_distances_, x_.batch * x_.count, first);
    return true;
  }

  Candidates candidates() {
    Candidates all = gathered(0);
    ClusterSummer summer(x_, places_, runtime_);
    launch(average_kernel, ceil_div(x_.batch * places_ * x_.dim, kBlock), kBlock, 0, stream_, x_,
           summer.sum(membership(), Origin::kFirstMember), const_cast<void*>(all.rows.data), real_,
           all.masses);
    return all;
  }

 private:
  // The rows that one round sampled: (B, places), padded with -1.
  struct Draw {
    int64_t first, places;
    int64_t* rows;
    Workspace workspace;
  };

  int64_t* add_places(int64_t places) {
    Draw draw{places_, places, nullptr, nullptr};
    draw.workspace = allocate(runtime_, array(draw.rows, x_.batch * places));
    fill_bytes(draw.rows, 0xff, x_.batch * places * sizeof(int64_t), stream_);
    draws_.push_back(draw);
    places_ += places;
    return draw.rows;
  }

  // The candidates from one draw onwards, with their masses unset.
  Candidates gathered(size_t first_draw) {
    const int64_t first = draws_[first_draw].first, places = places_ - first;
    Candidates result;
    char* data;
    result.workspace = allocate(runtime_, array(result.masses, x_.batch * places),
                                array(data, x_.batch * places * x_.dim * element_size(real_)));
    result.rows = contiguous_rows(data, real_, x_.batch, places, x_.dim);
    for (auto draw = draws_.begin() + first_draw; draw != draws_.end(); ++draw) {
      gather_rows(x_, draw->rows, draw->places, data, places, draw->first - first, stream_);
    }
    return result;
  }

  Membership membership() const { return {sampling_.owners, params_.weights, nullptr, nullptr}; }

  void weigh(double* masses) {
    Rows no_columns = x_;
    no_columns.dim = 0;
    ClusterSummer summer(no_columns, places_, runtime_);
    write_cluster_sums(summer.sum(membership(), Origin::kZero), Dtype::kFloat64, nullptr, masses,
                       stream_);
  }

  const SeedParams& params_;
  const Rows& x_;
  const Dtype real_;
  const int64_t warps_;
  Runtime& runtime_;
  void* const stream_;
  Assigner assigner_;
  Workspace workspace_;
  Sampling sampling_;
  int64_t* fresh_owners_;
  double* fresh_distances_;
  std::vector<Draw> draws_;
  int64_t places_ = 0;
};

}  // namespace

Candidates sample_candidates(const SeedParams& params, Runtime& runtime) {
  Sampler sampler(params, runtime);
  sampler.draw_first();
  for (int64_t round = 0; sampler.draw_round(round); ++round) {
    if (runtime.interrupted()) return {};
    if (params.watcher) (*params.watcher)(round + 1);
  }
  return sampler.candidates();
}

}  // namespace vqcore::cuda
