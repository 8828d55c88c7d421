// Runs the stages that find each row's k nearest codes: one screen for a threshold, one for the
// candidates under it, and then their exact order.
#include "cuda/search/top_k.h"

#include "cuda/search/collectors/group_minima.h"
#include "cuda/search/collectors/under_threshold.h"
#include "cuda/search/database.h"
#include "cuda/search/products/float16.h"

namespace vqcore::cuda {
namespace {

// The threshold lets in about 1.2 k codes. The rest is room for near ties.
int64_t list_capacity(int64_t k) { return 2 * k + 32; }

// The host cannot see how few rows overflowed, so it splits their codes this many ways at least.
constexpr int kLeastOverflowSplits = 8;

// Fills the lists of `rows`, which is null for all of them.
template <class Path>
void list_candidates(const Search& search, const RowList& rows, const CandidateLists& lists,
                     Runtime& runtime) {
  using Score = typename Path::Score;
  void* stream = runtime.stream();
  const Tiling tiling = Path::tiling(search);
  int splits = tiling.best_splits(search);
  if (rows) splits = greater(splits, lesser(kLeastOverflowSplits, tiling.code_tiles(search)));
  const Groups groups(search, tiling, splits);

  const int64_t count = search.x.batch * search.x.count;
  Score *minima, *thresholds;
  const Workspace workspace =
      allocate(runtime, array(minima, count * groups.per_row), array(thresholds, count));

  Pass first = tiling.every_row(search, splits), second = first;
  if (rows) {
    first = tiling.listed_rows(search, rows, 1, splits);
    first.wanted_jobs = INT32_MAX;  // the groups are made for just these splits
    second = tiling.listed_rows(search, rows, UnderThreshold<Score>::kJobsABlock);
  }
  Path::screen(search, first, GroupMinima<Score>{groups, minima}, stream);
  select_top_k<Path>(search, rows, minima, groups.per_row, thresholds, lists, stream);
  Path::screen(search, second, UnderThreshold<Score>{thresholds, lists}, stream);
}

void search_slab(Search search, bool on_tensor_cores, Runtime& runtime) {
  const int64_t rows = search.x.batch * search.x.count, packed_rows = on_tensor_cores ? rows : 0;
  CandidateLists lists{int(list_capacity(search.question.k)), nullptr, nullptr, {}};
  RowList overflow;
  const Workspace workspace =
      allocate(runtime, array(lists.lengths, rows), array(lists.codes, rows * lists.capacity),
               array(search.packed_rows.pieces, packed_rows * piece_count(search.x.dim)),
               array(search.packed_rows.terms, packed_rows), array(overflow.sizes, search.x.batch),
               array(overflow.rows, packed_rows));

  RowList plain_rows{};
  if (on_tensor_cores) {
    fill_bytes(overflow.sizes, 0, search.x.batch * sizeof(int), runtime.stream());
    pack_float16_rows(search, runtime.stream());
    list_candidates<TensorPath>(search, {}, {lists.capacity, lists.lengths, lists.codes, overflow},
                                runtime);
    plain_rows = overflow;
  }
  with_working_type(search.x.dtype, search.database.codes.dtype, [&](auto real) {
    list_candidates<PlainPath<decltype(real)>>(search, plain_rows, lists, runtime);
  });
  refine_top_k(search, lists, runtime);
}

}  // namespace

void find_top_k(Search search, Runtime& runtime) {
  const int64_t rows = search.x.batch * search.x.count;
  if (rows == 0) return;
  if (search.ambiguous) fill_bytes(search.ambiguous, 0, rows, runtime.stream());
  const bool screens = search.database.codes.count > list_capacity(search.question.k);
  const bool on_tensor_cores = takes_tensor_path(search) && screens;
  const Workspace packed = pack_codes(search, on_tensor_cores, runtime);
  if (!screens) {
    return Slabs(search.x, 0).for_each([&](const Slab& slab) {
      refine_top_k(slab.of(search), {}, runtime);
    });
  }

  // Rounding the groups' size down can double their number, and each of the overflow's splits adds
  // one for each of the 16 threads that share a row.
  search.order = CodeOrder::scattered(search.database.codes.count);
  const int64_t groups = 2 * Groups::wanted(search.question.k) + 16 * kLeastOverflowSplits;
  const int64_t row_bytes = groups * element_size(search.real()) +
                            list_capacity(search.question.k) * sizeof(int) +
                            (on_tensor_cores ? float16_row_bytes(search.x.dim) : 0);
  Slabs(search.x, row_bytes).for_each([&](const Slab& slab) {
    search_slab(slab.of(search), on_tensor_cores, runtime);
  });
}

}  // namespace vqcore::cuda
