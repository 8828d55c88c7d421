// The screen: a tile product bounds the scores of a tile of rows against a stream of code tiles,
// and hands them, in registers, to a collector. No bound is ever stored.
//
// A tile product, in products/, has:
//
//   Score, Arguments          the type of its bounds, and what its launcher tells its kernel
//   kThreads, kLeastBlocks    its launch bounds
//   kRows, kCodes             its tile
//   kOwnRows, kOwnCodes       a thread's share of each block of bounds that it hands over
//   own_row(i), own_code(i)   where in the tile those rows are, and in the block those codes
//   kRowThreads, row_thread() how many threads share a row, and which of them this is
//   run(arguments, job, epilogue)   calls epilogue.take(bounds, first_position) for each block of
//                                   bounds, in which bounds.at(row, code) is a Score
//
// A collector, in collectors/, says where results go, and has:
//
//   kBound               whether it takes lower bounds or upper ones
//   kOneJobABlock        whether its grid always has a block for each job, which saves registers
//   Epilogue<Product>    what a thread keeps during a job: made from the collector and the job,
//                        given take() for each block of bounds, and finish() at the end
#pragma once

#include "cuda/search/search.h"

namespace vqcore::cuda {

enum class Bound { kLower, kUpper };

// Which rows a launch screens, and how it shares out the work. Each tile of rows is cut into
// splits, ranges of code tiles: as many as give `wanted_jobs` for a problem, up to `most_splits`.
struct Pass {
  RowList rows;
  int blocks_per_problem, wanted_jobs, most_splits;
};

// One tile of rows against one split.
struct Job {
  const Search& search;
  const RowList& rows;
  int64_t problem;
  int first_entry, entries;
  int split, splits, first_tile, end_tile;

  // `place` is in the tile. A tile that runs past the end repeats the last row.
  VQ_DEVICE bool has_row(int place) const { return first_entry + place < entries; }
  VQ_DEVICE int row(int place) const {
    return rows.row(search, problem, lesser(first_entry + place, entries - 1));
  }
};

// Calls visit(job) for each of this block's jobs, or for its first alone.
template <class Product, bool kOnlyOne = false, class Visit>
VQ_DEVICE void for_each_job(const Search& search, const Pass& pass, Visit visit) {
  const int64_t problem = blockIdx.x / pass.blocks_per_problem;
  if (!is_active(search.active, problem)) return;
  const int entries = pass.rows.size(search, problem);
  if (entries == 0) return;
  const int row_tiles = (entries + Product::kRows - 1) / Product::kRows;
  const int code_tiles = (int(search.database.codes.count) + Product::kCodes - 1) / Product::kCodes;
  const int splits = greater(1, lesser(pass.wanted_jobs / row_tiles, pass.most_splits));
  const int share = code_tiles / splits, extra = code_tiles % splits;

  for (int number = blockIdx.x % pass.blocks_per_problem; number < row_tiles * splits;
       number += pass.blocks_per_problem) {
    const int split = number % splits, first_entry = number / splits * Product::kRows;
    const int first = split * share + lesser(split, extra), end = first + share + (split < extra);
    visit(Job{search, pass.rows, problem, first_entry, entries, split, splits, first, end});
    if constexpr (kOnlyOne) return;
  }
}

// For a product whose threads all do the same. One with roles has a kernel of its own.
template <class Product, class Collector>
__global__ void __launch_bounds__(Product::kThreads, Product::kLeastBlocks)
    screen_kernel(Search search, Pass pass, typename Product::Arguments arguments,
                  Collector collector) {
  for_each_job<Product, Collector::kOneJobABlock>(search, pass, [&](const Job& job) {
    typename Collector::template Epilogue<Product> epilogue(collector, job);
    Product::run(arguments, job, epilogue);
    epilogue.finish();
    if constexpr (!Collector::kOneJobABlock) __syncthreads();
  });
}

// How a tile product covers a search on this device.
struct Tiling {
  int rows, codes, row_threads;  // kRows, kCodes and kRowThreads
  int concurrent_blocks;         // on the whole device
  int tile_cost, job_cost;       // of one tile, and of starting a job, in any one unit

  int64_t row_tiles(const Search& search) const { return ceil_div(search.x.count, rows); }
  int code_tiles(const Search& search) const {
    return int(ceil_div(search.database.codes.count, codes));
  }

  // Of the splits that just fill one to four waves of blocks, the one that ends first.
  int best_splits(const Search& search) const {
    const int64_t all_row_tiles = search.x.batch * row_tiles(search);
    const auto cost = [&](int64_t splits) {
      return ceil_div(all_row_tiles * splits, concurrent_blocks) *
             (ceil_div(code_tiles(search), splits) * tile_cost + job_cost);
    };
    int64_t best = 1;
    for (int64_t waves = 1; waves <= 4; ++waves) {
      const int64_t splits =
          lesser<int64_t>(waves * concurrent_blocks / all_row_tiles, code_tiles(search));
      if (splits > 1 && cost(splits) < cost(best)) best = splits;
    }
    return int(best);
  }

  // A block for each job.
  Pass every_row(const Search& search, int splits) const {
    return {{}, int(row_tiles(search) * splits), INT32_MAX, splits};
  }

  // Only the device knows how many rows are listed, so one wave of blocks takes turns at the jobs.
  Pass listed_rows(const Search& search, const RowList& list, int jobs_a_block,
                   int most_splits = INT32_MAX) const {
    most_splits = lesser(most_splits, code_tiles(search));
    const int blocks =
        int(lesser(ceil_div(concurrent_blocks, search.x.batch), row_tiles(search) * most_splits));
    return {list, blocks, jobs_a_block * blocks, most_splits};
  }
};

// The two paths. Each is compiled in a file of its own name, for the collectors in
// collectors/list.h and for the one by which it finds the best code.
struct TensorPath {
  using Score = float;

  static Tiling tiling(const Search& search);
  template <class Collector>
  static void screen(const Search& search, const Pass& pass, const Collector& collector,
                     void* stream);
};

template <class Real>
struct PlainPath {
  using Score = Real;

  static Tiling tiling(const Search& search);
  template <class Collector>
  static void screen(const Search& search, const Pass& pass, const Collector& collector,
                     void* stream);
};

}  // namespace vqcore::cuda
