// The stages of k-means||: rounds that sample candidates, then greedy k-means++ among them.
#pragma once

#include "cuda/runtime/warp.h"
#include "cuda/runtime/workspace.h"

namespace vqcore::cuda {

// Each round gives every problem as many places as the fullest needs. The rest hold NaN, which is
// never nearest, so they have no mass.
struct Candidates {
  Rows rows;       // (B, M, d) Real: the mean of the rows nearest to each row sampled
  double* masses;  // (B, M) and their weight
  Workspace workspace;
};

// `masses` is null if the call was interrupted.
Candidates sample_candidates(const SeedParams& params, Runtime& runtime);

// `chosen` is (B, K) candidates. Returns false if the call was interrupted.
bool choose_greedily(const Candidates& candidates, int64_t k, uint64_t seed, int64_t* chosen,
                     Runtime& runtime);

// Draws one of each problem's `count` items in proportion to `weights`, or evenly if that is null.
void pick_by_weight(const double* weights, int64_t batch, int64_t count, double uniform,
                    int64_t* picks, int64_t picks_stride, Runtime& runtime);

// Copies the (B, count) `rows` of x, as Real, to places `first` onwards of `out`, which is
// (B, out_count, d). Row -1 gives NaN.
void gather_rows(const Rows& x, const int64_t* rows, int64_t count, void* out, int64_t out_count,
                 int64_t first, void* stream);

// The first item at which the running sum of mass(i) passes `target`, which is then reduced by the
// mass before that item. Rounding cannot make it pick one with no mass, unless none has any; then
// it picks 0. A whole warp calls it.
template <class Mass>
VQ_DEVICE int64_t warp_pick(int64_t count, double& target, Mass mass) {
  double before = 0;
  int64_t last_with_mass = 0;
  for (int64_t first = 0; first < count; first += kWarp) {
    const double own = first + lane() < count ? mass(first + lane()) : 0;
    const double running = before + warp_running_sum(own);
    const unsigned passed = __ballot_sync(kWholeWarp, own > 0 && running > target);
    if (passed) {
      target -= __shfl_sync(kWholeWarp, running - own, __ffs(passed) - 1);
      return first + __ffs(passed) - 1;
    }
    if (own > 0) last_with_mass = first + lane();
    before = __shfl_sync(kWholeWarp, running, kWarp - 1);
  }
  return warp_reduce(last_with_mass, Greatest{});
}

// The same draw in two levels, given the total mass of each span of `span` items.
template <class Mass>
VQ_DEVICE int64_t warp_draw(const double* span_sums, int64_t span, int64_t count, double uniform,
                            Mass mass) {
  const int64_t spans = ceil_div(count, span);
  double target = uniform * warp_total(span_sums, spans);
  const int64_t first = span * warp_pick(spans, target, [&](int64_t i) { return span_sums[i]; });
  return first +
         warp_pick(lesser(span, count - first), target, [&](int64_t i) { return mass(first + i); });
}

}  // namespace vqcore::cuda
