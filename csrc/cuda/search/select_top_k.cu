// Between the two screens of a search for k codes: turns the k-th least upper bound into a
// threshold.
#include "cuda/search/products/float16_bound.h"
#include "cuda/search/products/plain_bound.h"
#include "cuda/search/screen.h"
#include "cuda/search/top_k.h"

namespace vqcore::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 4;

template <class Score>
using Key = std::conditional_t<sizeof(Score) == 8, uint64_t, uint32_t>;

template <class Score>
constexpr Key<Score> kTopBit = Key<Score>(1) << (8 * sizeof(Score) - 1);

// Keys are in the order of their scores.
template <class Score>
VQ_DEVICE Key<Score> key_of(Score score) {
  const auto bits = bit_cast<Key<Score>>(score);
  return bits & kTopBit<Score> ? ~bits : bits | kTopBit<Score>;
}

// A warp bisects the keys, a bit at a time, until just k of them are at or under its limit.
template <class Score>
VQ_DEVICE Score kth_least(const Score* values, int count, int k) {
  Key<Score> decided = 0, limit = ~decided;
  for (Key<Score> bit = kTopBit<Score>; bit; bit >>= 1) {
    const Key<Score> trial = decided | (bit - 1);
    int under = 0;
    for (int i = lane(); i < count; i += kWarp) under += key_of(values[i]) <= trial;
    under = warp_reduce(under, Add{});
    if (under < k) {
      decided |= bit;
    } else {
      limit = trial;
      if (under == k) break;
    }
  }
  Score largest = -INFINITY;
  for (int i = lane(); i < count; i += kWarp) {
    if (key_of(values[i]) <= limit) largest = greater(largest, values[i]);
  }
  return warp_reduce(largest, Greatest{});
}

// A threshold is infinite for a row that this path cannot screen, and NaN for one that none need.
VQ_DEVICE float threshold_on(TensorPath, const Search& search, int64_t problem, int64_t flat,
                             float upper) {
  const RowTerms row = search.packed_rows.terms[flat];
  if (row.square == RowTerms::kZero) return NAN;
  return is_finite(row.square) ? tensor_threshold(search, problem, row, upper) : row.square;
}

template <class Real>
VQ_DEVICE Real threshold_on(PlainPath<Real>, const Search& search, int64_t problem, int64_t,
                            Real upper) {
  return plain_threshold<Real>(search, problem, upper);
}

// One warp a row.
template <class Path, class Score = typename Path::Score>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    select_top_k_kernel(Search search, RowList rows, const Score* minima, int groups,
                        Score* thresholds, CandidateLists lists, int blocks_per_problem) {
  const int64_t problem = blockIdx.x / blocks_per_problem;
  const int entries = rows.size(search, problem);
  for (int entry = blockIdx.x % blocks_per_problem * kBlockWarps + warp_in_block(); entry < entries;
       entry += blocks_per_problem * kBlockWarps) {
    const Score upper =
        kth_least(minima + search.flat(problem, entry) * groups, groups, search.question.k);
    if (lane() != 0) continue;
    const int row = rows.row(search, problem, entry);
    const int64_t flat = search.flat(problem, row);
    const Score threshold = threshold_on(Path{}, search, problem, flat, upper);
    thresholds[flat] = is_finite(threshold) ? threshold : NAN;
    lists.lengths[flat] = is_finite(threshold) ? 0 : lists.capacity + 1;
    if (threshold == INFINITY && lists.overflow) lists.overflow.add(search, problem, row);
  }
}

}  // namespace

template <class Path>
void select_top_k(const Search& search, const RowList& rows, const typename Path::Score* minima,
                  int groups, typename Path::Score* thresholds, const CandidateLists& lists,
                  void* stream) {
  const int64_t blocks =
      lesser(ceil_div(search.x.count, kBlockWarps),
             ceil_div(kBlocksPerMultiprocessor * current_device().multiprocessors, search.x.batch));
  launch(select_top_k_kernel<Path>, search.x.batch * blocks, kBlock, 0, stream, search, rows,
         minima, groups, thresholds, lists, int(blocks));
}

#define VQCORE_COMPILE(Path)                                                               \
  template void select_top_k<Path>(const Search&, const RowList&, const Path::Score*, int, \
                                   Path::Score*, const CandidateLists&, void*);
VQCORE_COMPILE(TensorPath)
VQCORE_COMPILE(PlainPath<float>)
VQCORE_COMPILE(PlainPath<double>)

}  // namespace vqcore::cuda
