// Runs the stages that find every pair within a radius, a slab of rows at a time.
#include "cuda/search/within.h"

#include "cuda/runtime/ops.h"
#include "cuda/runtime/team.h"
#include "cuda/search/collectors/under_threshold.h"
#include "cuda/search/database.h"
#include "cuda/search/products/float16.h"

namespace vqcore::cuda {
namespace {

constexpr int kFirstCapacity = 32, kGrowth = 8;

// Measuring a code is taken to cost as much as screening this many.
constexpr int kMeasuringCost = 32;

// With a first row, the codes that the slabs meet rise in about this many steps.
constexpr int64_t kSteps = 8, kLeastRowsAMultiprocessor = 128;

// A slab's pairs, kept until their total is known.
struct SlabPairs {
  int64_t first_row, count;
  FoundPair* pairs;
  Workspace workspace;
};

__global__ void __launch_bounds__(kBlock)
    write_pairs_kernel(const FoundPair* found, int64_t count, int64_t first_row, Pairs pairs,
                       int64_t start, Dtype real) {
  if (thread_in_grid() >= count) return;
  const FoundPair pair = found[thread_in_grid()];
  const int64_t place = start + thread_in_grid();
  pairs.rows[place] = first_row + pair.row;
  pairs.indices[place] = pair.code;
  store_element(pairs.distances, real, place, pair.distance);
}

// The next slab from `row` on, as a search of its own among the codes that its rows can meet.
Search slab_from(const WithinParams& params, int64_t row, int capacity) {
  Rows x = params.x;
  Database database = params.database;
  const int64_t codes = database.codes.count;
  x.data = x.row(0, row);
  x.count -= row;
  x.count = Slabs(x, capacity * sizeof(int) + float16_row_bytes(x.dim)).largest().rows;
  if (params.first_row + row < codes) {
    const int64_t least = kLeastRowsAMultiprocessor * current_device().multiprocessors;
    x.count = lesser(x.count, round_up(ceil_div(codes, kSteps), least));
  }
  // A packed form has its codes scattered, so the first few have to be packed anew.
  if (const int64_t met = params.first_row + row + x.count; met <= codes - codes / kSteps) {
    database = {database.codes};
    database.codes.count = met;
  }
  // Any k above 1 keeps equal codes in the screen.
  return Search({x, database, {params.metric, 2}, nullptr});
}

template <class Path>
void list_candidates(const Search& search, double radius, const CandidateLists& lists,
                     Runtime& runtime) {
  using Collector = UnderThreshold<typename Path::Score>;
  typename Path::Score* thresholds;
  const Workspace workspace = allocate(runtime, array(thresholds, search.x.count));
  select_within<Path>(search, radius, thresholds, lists, runtime.stream());
  const Tiling tiling = Path::tiling(search);
  Path::screen(search, tiling.every_row(search, tiling.best_splits(search)),
               Collector{thresholds, lists}, runtime.stream());
}

// Whether so many lists overflowed that screening again with longer ones is the quicker way.
bool needs_longer_lists(const Search& search, const CandidateLists& lists, void* stream) {
  if (int64_t(lists.capacity) * kGrowth * kGrowth > search.database.codes.count) return false;
  int overflowed;
  copy_to_host(&overflowed, lists.overflow.sizes, sizeof overflowed, stream);
  return overflowed > kGrowth + search.x.count / kMeasuringCost;
}

}  // namespace

void within(const WithinParams& params, Runtime& runtime) {
  void* stream = runtime.stream();
  std::vector<SlabPairs> slabs;
  int64_t total = 0;
  int capacity = kFirstCapacity;
  for (int64_t row = 0; row < params.x.count;) {
    if (runtime.interrupted()) return;
    Search search = slab_from(params, row, capacity);
    const bool on_tensor_cores = takes_tensor_path(search);
    const Workspace packed = pack_codes(search, on_tensor_cores, runtime);
    const int64_t rows = search.x.count, packed_rows = on_tensor_cores ? rows : 0;
    CandidateLists lists{capacity, nullptr, nullptr, {}};
    Counter* counters;  // one to count the pairs, and one to place them
    const Workspace workspace = allocate(
        runtime, array(lists.lengths, rows), array(lists.codes, rows * capacity),
        array(lists.overflow.sizes, 1), array(lists.overflow.rows, rows), array(counters, 2),
        array(search.packed_rows.pieces, packed_rows * piece_count(search.x.dim)),
        array(search.packed_rows.terms, packed_rows));
    fill_bytes(lists.overflow.sizes, 0, sizeof(int), stream);
    fill_bytes(counters, 0, 2 * sizeof(Counter), stream);

    if (on_tensor_cores) {
      pack_float16_rows(search, stream);
      list_candidates<TensorPath>(search, params.radius, lists, runtime);
    } else {
      with_working_type(search.x.dtype, search.database.codes.dtype, [&](auto real) {
        list_candidates<PlainPath<decltype(real)>>(search, params.radius, lists, runtime);
      });
    }
    if (needs_longer_lists(search, lists, stream)) {
      capacity *= kGrowth;
      continue;
    }

    const auto refine = [&](Counter* counter, int64_t most, FoundPair* pairs) {
      refine_within(search, params.radius, params.first_row + row, lists,
                    {counter, Counter(most), pairs}, stream);
    };
    SlabPairs found{row, 0, nullptr, {}};
    refine(counters, params.max_pairs - total, nullptr);
    copy_to_host(&found.count, counters, sizeof found.count, stream);
    if ((total += found.count) > params.max_pairs) return;
    if (found.count > 0) {
      found.workspace = allocate(runtime, array(found.pairs, found.count));
      refine(counters + 1, found.count, found.pairs);
      slabs.push_back(found);
    }
    row += rows;
  }

  const Pairs pairs = params.allocate(total);
  int64_t start = 0;
  for (const SlabPairs& slab : slabs) {
    launch(write_pairs_kernel, ceil_div(slab.count, kBlock), kBlock, 0, stream, slab.pairs,
           slab.count, slab.first_row, pairs, start,
           working_dtype(params.x.dtype, params.database.codes.dtype));
    start += slab.count;
  }
}

}  // namespace vqcore::cuda
