// The exact end of a search for one code: the best of each row's candidates, and the distance to
// it.
#include "cuda/search/best.h"
#include "cuda/search/best_code.h"

namespace vqcore::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;

// One team a row.
template <class Real>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    refine_best_kernel(Search search, RowList rows, CandidateLists lists, int blocks_per_problem) {
  const int64_t problem = blockIdx.x / blocks_per_problem;
  if (!is_active(search.active, problem)) return;
  const int entries = rows.size(search, problem);

  for (int entry = blockIdx.x % blocks_per_problem * kBlockTeams + team_in_block(); entry < entries;
       entry += blocks_per_problem * kBlockTeams) {
    const int row = rows.row(search, problem, entry);
    const int64_t flat = search.flat(problem, row);
    const int* codes = lists.codes + flat * lists.capacity;
    BestCode<Real> best(search, problem, row);
#pragma unroll 1
    for (const int* end = codes + lists.lengths[flat]; codes < end; ++codes) {
      if (*codes >= 0) best.offer(*codes);
    }
    if (member() == 0) search.indices[flat] = best.code();
  }
}

// One team a row.
template <class Real>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    measure_kernel(Search search, Dtype dtype) {
  const int64_t flat = team_in_grid(), problem = flat / search.x.count;
  if (problem >= search.x.batch || !is_active(search.active, problem)) return;
  const int code = int(search.indices[flat]);
  double distance = NAN;
  if (code >= 0) {
    distance = RowDistances<Real>(search, problem, flat % search.x.count).estimate(code).distance;
  }
  if (member() == 0) store_element(search.distances, dtype, flat, distance);
}

}  // namespace

void refine_best(const Search& search, const RowList& rows, const CandidateLists& lists,
                 void* stream) {
  const int64_t blocks =
      lesser(ceil_div(search.x.count, kBlockTeams),
             ceil_div(kBlocksPerMultiprocessor * current_device().multiprocessors, search.x.batch));
  launch(search.real() == Dtype::kFloat64 ? refine_best_kernel<double> : refine_best_kernel<float>,
         search.x.batch * blocks, kBlock, 0, stream, search, rows, lists, int(blocks));
}

void measure_best(const Search& search, Dtype dtype, void* stream) {
  launch(search.real() == Dtype::kFloat64 ? measure_kernel<double> : measure_kernel<float>,
         ceil_div(search.x.batch * search.x.count, kBlockTeams), kBlock, 0, stream, search, dtype);
}

}  // namespace vqcore::cuda
