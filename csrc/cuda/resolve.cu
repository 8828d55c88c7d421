// Between the screen's two passes: decides the rows whose runner-up cannot win.
#include "cuda/bound.h"
#include "cuda/search.h"

namespace vqcore::cuda {
namespace {

// No code with a lower bound above this can be the row's nearest.
VQ_DEVICE float threshold(float best, RowTerms row, CodeTerms code, int64_t dim) {
  // A huge code's score has no upper bound, so every code that is present stays in.
  if (best >= kHugeCodeScore / 2) return kAbsentCodeScore / 2;
  const double upper = best + tensor_score_width(row.error, code.error, code.floor, dim);
  const double limit = upper + tie_slack(row.square, upper, dim);
  return float(limit + fabs(limit) * 2 * kFloatRounding);
}

// One thread a row.
__global__ void __launch_bounds__(kBlock)
    resolve_kernel(Search search, PackedRows rows, PackedCodes codes, const Leaders* leaders,
                   int parts, Shortlists lists) {
  const int count = int(search.x.count), blocks_per_problem = (count + kBlock - 1) / kBlock;
  const int64_t problem = blockIdx.x / blocks_per_problem, first = problem * count;
  const int row = blockIdx.x % blocks_per_problem * kBlock + threadIdx.x;
  if (row >= count || !is_active(search.active, problem)) return;

  const RowTerms terms = rows.terms[first + row];
  if (terms.square != terms.square || search.is_masked(first + row)) {
    search.indices[first + row] = -1;
    return;
  }

  const bool screened = is_finite(terms.square);
  float limit = -INFINITY;
  if (screened) {
    Leaders all = leaders[first * parts + row];
    for (int64_t part = 1; part < parts; ++part) {
      all.merge(leaders[first * parts + part * count + row]);
    }
    limit = threshold(all.best, terms, codes.terms[problem * codes.count + all.code], search.x.dim);
    if (all.best <= limit && all.second > limit) {
      search.indices[first + row] = all.code;
      return;
    }
  }

  if (search.contested) search.contested[first + row] = true;
  const int entry = atomicAdd(&lists.size[problem], 1);
  lists.rows[first + entry] = row;
  lists.thresholds[first + entry] = limit;
  lists.lengths[first + entry] = 0;
  if (!screened) lists.report_overflow(problem, first, entry);
}

}  // namespace

void resolve(const Search& search, const PackedRows& rows, const PackedCodes& codes,
             const Leaders* leaders, int parts, const Shortlists& lists, void* stream) {
  launch(resolve_kernel, search.x.batch * ceil_div(search.x.count, kBlock), kBlock, 0, stream,
         search, rows, codes, leaders, parts, lists);
}

}  // namespace vqcore::cuda
