// Weighted totals, in two levels.
#include "cuda/k_means/statistics.h"
#include "cuda/runtime/warp.h"
#include "cuda/runtime/workspace.h"

namespace vqcore::cuda {
namespace {

// One block a span.
__global__ void __launch_bounds__(kBlock)
    span_sums_kernel(const double* weights, const double* values, int64_t count, double* sums) {
  const int64_t spans = ceil_div(count, kSpanRows), first = blockIdx.x / spans * count;
  const int64_t begin = blockIdx.x % spans * kSpanRows, end = lesser(begin + kSpanRows, count);
  double sum = 0;
  for (int64_t row = begin + threadIdx.x; row < end; row += kBlock) {
    const double weight = weights ? weights[first + row] : 1;
    if (weight > 0) sum += values ? weight * values[first + row] : weight;
  }
  sum = block_reduce(sum, Add{});
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block a problem.
__global__ void __launch_bounds__(kBlock)
    totals_kernel(const double* sums, int64_t spans, double* totals) {
  const double total = block_total(sums + blockIdx.x * spans, spans);
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

}  // namespace

void weighted_span_sums(const double* weights, const double* values, int64_t batch, int64_t count,
                        double* sums, void* stream) {
  launch(span_sums_kernel, batch * ceil_div(count, kSpanRows), kBlock, sizeof(ReductionShared),
         stream, weights, values, count, sums);
}

void weighted_totals(const double* weights, const double* values, int64_t batch, int64_t count,
                     double* totals, Runtime& runtime) {
  const int64_t spans = ceil_div(count, kSpanRows);
  double* sums;
  const Workspace workspace = allocate(runtime, array(sums, batch * spans));
  weighted_span_sums(weights, values, batch, count, sums, runtime.stream());
  launch(totals_kernel, batch, kBlock, sizeof(ReductionShared), runtime.stream(), sums, spans,
         totals);
}

}  // namespace vqcore::cuda
