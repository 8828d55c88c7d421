// Between the two tensor-core screens: decides the rows whose runner-up cannot win.
#include "cuda/search/best.h"
#include "cuda/search/best_code.h"
#include "cuda/search/products/float16_bound.h"

namespace vqcore::cuda {
namespace {

// One thread a row.
__global__ void __launch_bounds__(kBlock)
    select_best_kernel(Search search, const Leaders* leaders, int parts, RowList ambiguous,
                       float* thresholds, CandidateLists lists) {
  const int count = int(search.x.count), blocks_per_problem = (count + kBlock - 1) / kBlock;
  const int64_t problem = blockIdx.x / blocks_per_problem;
  const int row = blockIdx.x % blocks_per_problem * kBlock + threadIdx.x;
  if (row >= count || !is_active(search.active, problem)) return;
  const int64_t flat = search.flat(problem, row);

  const RowTerms terms = search.packed_rows.terms[flat];
  if (terms.square != terms.square || search.is_masked(flat)) {
    search.indices[flat] = -1;
    return;
  }
  if (terms.square == RowTerms::kZero) {
    search.indices[flat] = first_finite_code(search, problem);
    return;
  }

  const bool screened = is_finite(terms.square);
  float threshold = NAN;
  if (screened) {
    leaders += problem * parts * count + row;
    Leaders all = leaders[0];
    for (int64_t part = 1; part < parts; ++part) all.merge(leaders[part * count]);
    const CodeTerms code = search.packed.distinct[problem][all.position];
    threshold = tensor_threshold(search, problem, terms,
                                 tensor_upper_bound(all.best, terms, code, search.x.dim));
    if (all.best <= threshold && all.second > threshold) {
      search.indices[flat] = search.order.code_at(all.position);
      return;
    }
  }

  if (search.ambiguous) search.ambiguous[flat] = true;
  ambiguous.add(search, problem, row);
  thresholds[flat] = threshold;
  lists.lengths[flat] = 0;
  if (!screened) lists.overflow.add(search, problem, row);
}

}  // namespace

void select_best(const Search& search, const Leaders* leaders, int parts, const RowList& ambiguous,
                 float* thresholds, const CandidateLists& lists, void* stream) {
  launch(select_best_kernel, search.x.batch * ceil_div(search.x.count, kBlock), kBlock, 0, stream,
         search, leaders, parts, ambiguous, thresholds, lists);
}

}  // namespace vqcore::cuda
