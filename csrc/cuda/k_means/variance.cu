// The variance that Lloyd's tolerance is relative to. One pass over x takes moments about the first
// kept row, so data far from the origin loses nothing to cancellation.
#include "cuda/k_means/statistics.h"
#include "cuda/runtime/team.h"
#include "cuda/runtime/workspace.h"

namespace vqcore::cuda {
namespace {

using Sums = Strip<double>;

constexpr int64_t kLeastBandRows = 128, kMaxBands = 1024;

// A band is a range of one problem's rows.
struct Moments {
  int64_t bands, band_rows, strips;
  double* counts;   // (B, bands)
  double* squares;  // (B, bands, strips)
  double* sums;     // (B, d, bands)
};

VQ_DEVICE int64_t first_kept_row(const double* weights, int64_t count) {
  for (int64_t first = 0; weights && first < count; first += kWarp) {
    const int64_t row = first + lane();
    const unsigned kept = __ballot_sync(kWholeWarp, row < count && weights[row] > 0);
    if (kept) return first + __ffs(kept) - 1;
  }
  return 0;
}

// One warp takes one strip of one band.
__global__ void __launch_bounds__(kBlock)
    moments_kernel(Rows x, const double* weights, Moments moments) {
  const int64_t number = warp_in_grid() / moments.strips;
  const int64_t start = warp_in_grid() % moments.strips * Sums::kWidth;
  const int64_t problem = number / moments.bands, band = number % moments.bands;
  if (problem >= x.batch) return;
  if (weights) weights += problem * x.count;
  const Sums base =
      load_strip<double>(vector_at(x, problem, first_kept_row(weights, x.count)), start);

  Sums sums = strip_of(0.0);
  double squares = 0, count = 0;
  const int64_t end = lesser((band + 1) * moments.band_rows, x.count);
  for (int64_t row = band * moments.band_rows + lane() / kTeam; row < end; row += kWarpTeams) {
    if (weights && !(weights[row] > 0)) continue;
    const Sums values = load_strip<double>(vector_at(x, problem, row), start);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      const double difference = values.at[i] - base.at[i];
      sums.at[i] += difference;
      squares = fma(difference, difference, squares);
    }
    ++count;
  }

#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) {
    const double sum = warp_reduce<kTeam>(sums.at[i], Add{});
    const int64_t column = start + Sums::column(i);
    if (lane() < kTeam && column < x.dim) {
      moments.sums[(problem * x.dim + column) * moments.bands + band] = sum;
    }
  }
  squares = warp_reduce(squares, Add{});
  count = warp_reduce<kTeam>(count, Add{});
  if (lane() == 0) moments.squares[warp_in_grid()] = squares;
  if (lane() == 0 && start == 0) moments.counts[number] = count;
}

// One block a problem, and a warp at a time for each column.
__global__ void __launch_bounds__(kBlock)
    variance_kernel(Moments moments, int64_t dim, double* variances) {
  const int64_t problem = blockIdx.x, parts = moments.bands * moments.strips;
  const double count = block_total(moments.counts + problem * moments.bands, moments.bands);
  const double squares = block_total(moments.squares + problem * parts, parts);
  double mean_square = 0;
  for (int64_t column = warp_in_block(); column < dim; column += kBlockWarps) {
    const double* sums = moments.sums + (problem * dim + column) * moments.bands;
    const double mean = warp_total(sums, moments.bands) / count;
    mean_square += mean * mean;
  }
  mean_square = block_reduce(lane() == 0 ? mean_square : 0, Add{});
  if (threadIdx.x == 0) variances[problem] = (squares / count - mean_square) / dim;
}

}  // namespace

void mean_variances(const Rows& x, const double* weights, double* variances, Runtime& runtime) {
  Moments moments;
  moments.band_rows = greater(kLeastBandRows, ceil_div(x.count, kMaxBands));
  moments.bands = ceil_div(x.count, moments.band_rows);
  moments.strips = ceil_div(x.dim, Sums::kWidth);
  const int64_t bands = x.batch * moments.bands;
  const Workspace workspace =
      allocate(runtime, array(moments.counts, bands),
               array(moments.squares, bands * moments.strips), array(moments.sums, bands * x.dim));
  launch(moments_kernel, ceil_div(bands * moments.strips, kBlockWarps), kBlock, 0, runtime.stream(),
         x, weights, moments);
  launch(variance_kernel, x.batch, kBlock, sizeof(ReductionShared), runtime.stream(), moments,
         x.dim, variances);
}

}  // namespace vqcore::cuda
