// Runs the stages that find each row's nearest code.
#include "cuda/search/best.h"

#include "cuda/search/collectors/class_leaders.h"
#include "cuda/search/collectors/under_threshold.h"
#include "cuda/search/database.h"
#include "cuda/search/products/float16.h"
#include "cuda/search/slabs.h"

namespace vqcore::cuda {
namespace {

// Candidates that a row can have. It also limits the plain screen's splits, which each give one.
constexpr int kCapacity = 32;

// Refills the lists that overflowed, without tensor cores.
void screen_overflow(const Search& search, const CandidateLists& lists, void* stream) {
  with_working_type(search.x.dtype, search.database.codes.dtype, [&](auto real) {
    using Path = PlainPath<decltype(real)>;
    Path::screen(search, Path::tiling(search).listed_rows(search, lists.overflow, 1, kCapacity),
                 ClassLeaders<decltype(real)>{lists}, stream);
  });
}

void search_on_tensor_cores(const Search& whole, Runtime& runtime) {
  void* stream = runtime.stream();
  const Tiling tiling = TensorPath::tiling(whole);
  const Slabs slabs = float16_slabs(whole.x);
  const bool packs_rows = !whole.packed_rows.pieces;
  int64_t leader_count = 0;
  slabs.for_each([&](const Slab& slab) {
    const int parts = TwoLeast::parts(tiling, tiling.best_splits(slab.of(whole)));
    leader_count = greater(leader_count, slab.size() * parts);
  });

  const int64_t rows = slabs.largest().size(), problems = slabs.largest().problems;
  const int64_t rows_to_pack = packs_rows ? rows : 0;
  PackedRows scratch;
  Leaders* leaders;
  RowList ambiguous;
  float* thresholds;
  CandidateLists lists{kCapacity, nullptr, nullptr, {}};
  const Workspace workspace =
      allocate(runtime, array(scratch.pieces, rows_to_pack * piece_count(whole.x.dim)),
               array(scratch.terms, rows_to_pack), array(leaders, leader_count),
               array(ambiguous.sizes, 2 * problems), array(ambiguous.rows, rows),
               array(thresholds, rows), array(lists.lengths, rows),
               array(lists.codes, rows * kCapacity), array(lists.overflow.rows, rows));
  lists.overflow.sizes = ambiguous.sizes + problems;  // one fill clears both

  slabs.for_each([&](const Slab& slab) {
    Search search = slab.of(whole);
    if (packs_rows) {
      search.packed_rows = scratch;
      pack_float16_rows(search, stream);
    }
    fill_bytes(ambiguous.sizes, 0, 2 * problems * sizeof(int), stream);
    const int splits = tiling.best_splits(search);
    TensorPath::screen(search, tiling.every_row(search, splits), TwoLeast{leaders}, stream);
    select_best(search, leaders, TwoLeast::parts(tiling, splits), ambiguous, thresholds, lists,
                stream);
    using Collector = UnderThreshold<float>;
    TensorPath::screen(search, tiling.listed_rows(search, ambiguous, Collector::kJobsABlock),
                       Collector{thresholds, lists}, stream);
    screen_overflow(search, lists, stream);
    refine_best(search, ambiguous, lists, stream);
  });
}

// With rows enough to fill the device this is one launch, and needs no scratch memory.
template <class Real>
void search_plainly(const Search& search, Runtime& runtime) {
  const Tiling tiling = PlainPath<Real>::tiling(search);
  const int64_t room = tiling.concurrent_blocks / (search.x.batch * tiling.row_tiles(search));
  const int splits = greater(1, lesser(int(room), lesser(tiling.code_tiles(search), kCapacity)));
  CandidateLists lists{splits, nullptr, nullptr, {}};
  Workspace workspace;
  if (splits > 1) {
    const int64_t rows = search.x.batch * search.x.count;
    workspace = allocate(runtime, array(lists.lengths, rows), array(lists.codes, rows * splits));
  }
  PlainPath<Real>::screen(search, tiling.every_row(search, splits), ClassLeaders<Real>{lists},
                          runtime.stream());
  if (splits > 1) refine_best(search, {}, lists, runtime.stream());
}

}  // namespace

void find_best(Search search, Runtime& runtime) {
  const int64_t rows = search.x.batch * search.x.count;
  if (rows == 0) return;
  if (search.ambiguous) fill_bytes(search.ambiguous, 0, rows, runtime.stream());
  const bool on_tensor_cores = takes_tensor_path(search);
  const Workspace packed = pack_codes(search, on_tensor_cores, runtime);
  if (on_tensor_cores) {
    search_on_tensor_cores(search, runtime);
  } else {
    with_working_type(search.x.dtype, search.database.codes.dtype, [&](auto real) {
      Slabs(search.x, 0).for_each([&](const Slab& slab) {
        search_plainly<decltype(real)>(slab.of(search), runtime);
      });
    });
  }
  if (search.distances) measure_best(search, search.real(), runtime.stream());
}

}  // namespace vqcore::cuda
