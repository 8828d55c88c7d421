// The exact end of a search by radius: which candidates are pairs.
#include "cuda/search/metric.h"
#include "cuda/search/within.h"

namespace vqcore::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;

// A row gets teams enough that none measures more codes than this.
constexpr int kCodesATeam = 16;

// Measures the lists that are whole, or if `overflow` is given, every code for its rows.
template <class Real>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    refine_within_kernel(Search search, double radius, int64_t first_row, CandidateLists lists,
                         RowList overflow, int row_teams, FoundPairs found) {
  const int64_t jobs = int64_t(overflow.size(search, 0)) * row_teams;
  for (int64_t job = team_in_grid(); job < jobs; job += gridDim.x * kBlockTeams) {
    const int row = overflow.row(search, 0, int(job / row_teams));
    const int end = int(lesser(first_row + row, search.database.codes.count));
    const int listed = lists.lengths[row] <= lists.capacity ? lists.lengths[row] : 0;
    const unsigned length = overflow ? end : listed, first = unsigned(job % row_teams);
    if (first >= length) continue;

    const RowDistances<Real> distances(search, 0, row);
#pragma unroll 1
    for (unsigned next = first; next < length; next += row_teams) {
      const int code = overflow ? int(next) : lists.codes[int64_t(row) * lists.capacity + next];
      if (code >= end) continue;
      Estimate estimate = distances.estimate(code);
      if (!distances.is_finite_code(code, estimate) || estimate.low > radius) continue;
      if (estimate.high > radius) distances.make_exact(code, estimate);
      if (estimate.high > radius) continue;
      const Counter place = from_member(member() == 0 ? atomicAdd(found.count, Counter(1)) : 0, 0);
      if (place >= found.most) return;
      if (found.pairs && member() == 0) found.pairs[place] = {row, code, estimate.distance};
    }
  }
}

}  // namespace

void refine_within(const Search& search, double radius, int64_t first_row,
                   const CandidateLists& lists, const FoundPairs& found, void* stream) {
  const auto refine = [&](const RowList& overflow, int64_t most_codes) {
    const int64_t row_teams = ceil_div(most_codes, kCodesATeam);
    const int64_t blocks =
        lesser<int64_t>(ceil_div(search.x.count * row_teams, kBlockTeams),
                        kBlocksPerMultiprocessor * current_device().multiprocessors);
    launch(search.real() == Dtype::kFloat64 ? refine_within_kernel<double>
                                            : refine_within_kernel<float>,
           blocks, kBlock, 0, stream, search, radius, first_row, lists, overflow, int(row_teams),
           found);
  };
  refine({}, lists.capacity);
  refine(lists.overflow, search.database.codes.count);
}

}  // namespace vqcore::cuda
