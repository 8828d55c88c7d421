// The exact end of a search for k codes: a warp orders each row's candidates.
#include "cuda/runtime/workspace.h"
#include "cuda/search/nearest_codes.h"
#include "cuda/search/top_k.h"

namespace vqcore::cuda {
namespace {

constexpr int kWarps = 4, kBlocksPerMultiprocessor = 4;

// What any device gives a block without being asked. It holds the buffers up to k = 172.
constexpr int64_t kMostSharedBytes = 48 << 10;

// Returns how many of the buffer's first places hold the row's answer.
template <class Real>
VQ_DEVICE int gather(const Search& search, const CandidateLists& lists, int64_t flat,
                     Neighbour* buffer, int places) {
  const int64_t problem = flat / search.x.count;
  const int row = int(flat % search.x.count);
  const bool listed = lists.codes && lists.lengths[flat] <= lists.capacity;
  const int length = listed ? lists.lengths[flat] : int(search.database.codes.count);

  // No screen lists codes for a row that is not finite, or for one that is equally far from all.
  bool all_tie = false;
  if (!listed) {
    const Vector x = vector_at(search.x, problem, row);
    if (!is_finite_vector<Real>(x)) return 0;
    all_tie = search.embedding.unit_rows && is_zero_vector<Real>(x);
  }
  if (search.ambiguous && !all_tie && length > search.question.k) search.ambiguous[flat] = true;

  NearestCodes<Real> nearest(search, problem, row, buffer, places);
  for (int next = 0; next < length;) {
    for (; next < length && nearest.has_room(); next += kWarpTeams) {
      if (all_tie && nearest.count() >= search.question.k) break;
      const int own = next + lane() / kTeam;
      nearest.offer(own >= length ? -1 : listed ? lists.codes[flat * lists.capacity + own] : own);
    }
    if (all_tie) break;
    nearest.keep_nearest();
  }
  return lesser(nearest.count(), search.question.k);
}

// A reported distance can be a little under the one before it, and is then raised to that.
template <class Real>
VQ_DEVICE void write_answer(const Search& search, int64_t flat, const Neighbour* buffer,
                            int count) {
  double before = -INFINITY;
  for (int place = lane(); place - lane() < search.question.k; place += kWarp) {
    double distance = place < count ? greater(before, buffer[place].estimate.distance) : before;
    distance = warp_scan(distance, Greatest{});
    before = __shfl_sync(kWholeWarp, distance, kWarp - 1);
    if (place >= search.question.k) continue;
    const int64_t to = flat * search.question.k + place;
    search.indices[to] = place < count ? buffer[place].code : -1;
    static_cast<Real*>(search.distances)[to] = place < count ? Real(distance) : Real(NAN);
  }
}

// One warp a row. Each has a buffer of `places`: in `buffers`, or if that is null in shared memory.
template <class Real>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerMultiprocessor)
    refine_top_k_kernel(Search search, CandidateLists lists, Neighbour* buffers, int places) {
  if (warp_in_grid() >= search.x.batch * search.x.count) return;
  Neighbour* buffer = buffers ? buffers + warp_in_grid() * places
                              : &shared_memory<Neighbour>() + warp_in_block() * places;
  for (int64_t flat = warp_in_grid(); flat < search.x.batch * search.x.count;
       flat += gridDim.x * kWarps) {
    const int count = gather<Real>(search, lists, flat, buffer, places);
    __syncwarp();
    write_answer<Real>(search, flat, buffer, count);
    __syncwarp();
  }
}

}  // namespace

void refine_top_k(const Search& search, const CandidateLists& lists, Runtime& runtime) {
  const int64_t rows = search.x.batch * search.x.count;
  const int64_t blocks = lesser<int64_t>(
      ceil_div(rows, kWarps), kBlocksPerMultiprocessor * current_device().multiprocessors);
  const int64_t places = (lists.codes ? lists.capacity : search.database.codes.count) + kWarpTeams;
  int64_t shared_bytes = kWarps * places * sizeof(Neighbour);
  Neighbour* buffers = nullptr;
  Workspace workspace;
  if (shared_bytes > kMostSharedBytes) {
    workspace = allocate(runtime, array(buffers, lesser(blocks * kWarps, rows) * places));
    shared_bytes = 0;
  }
  launch(
      search.real() == Dtype::kFloat64 ? refine_top_k_kernel<double> : refine_top_k_kernel<float>,
      blocks, kWarps * kWarp, shared_bytes, runtime.stream(), search, lists, buffers, int(places));
}

}  // namespace vqcore::cuda
