// Cuts a search into slabs, few enough rows at a time to bound its scratch memory.
#pragma once

#include "cuda/search/search.h"

namespace vqcore::cuda {

// Some whole problems, or some rows of one.
struct Slab {
  int64_t problem, problems, row, rows;

  int64_t size() const { return problems * rows; }

  Search of(const Search& whole) const {
    const auto advance = [](auto*& array, int64_t count) { array += array ? count : 0; };
    const int64_t first = problem * whole.x.count + row;
    Search part = whole;
    part.x.data = whole.x.row(problem, row);
    part.x.count = rows;
    part.database.codes.data = whole.database.codes.row(problem, 0);
    part.x.batch = part.database.codes.batch = problems;
    part.packed = whole.packed.from(problem);
    advance(part.indices, first * part.question.k);
    if (part.distances) {
      part.distances =
          static_cast<char*>(part.distances) + first * part.question.k * element_size(part.real());
    }
    advance(part.ambiguous, first);
    advance(part.active, problem);
    advance(part.mask, first);
    advance(part.packed_rows.pieces, first * piece_count(whole.x.dim));
    advance(part.packed_rows.terms, first);
    return part;
  }
};

class Slabs {
 public:
  // Slabs whose rows each need `row_bytes` of scratch memory.
  Slabs(const Rows& x, int64_t row_bytes) : batch_(x.batch), count_(x.count) {
    const int64_t tiles = row_bytes ? tiles_that_fit(kTileRows * row_bytes) : kMostRows / kTileRows;
    const int64_t problems = greater<int64_t>(1, tiles / ceil_div(count_, kTileRows));
    largest_ = {0, lesser(problems, batch_), 0, lesser(tiles * kTileRows, count_)};
  }

  const Slab& largest() const { return largest_; }

  template <class Function>
  void for_each(Function function) const {
    for (int64_t problem = 0; problem < batch_; problem += largest_.problems) {
      for (int64_t row = 0; row < count_; row += largest_.rows) {
        function(Slab{problem, lesser(largest_.problems, batch_ - problem), row,
                      lesser(largest_.rows, count_ - row)});
      }
    }
  }

 private:
  static constexpr int64_t kTileRows = 128;
  static constexpr int64_t kMostRows = 1 << 30;  // kernels number a slab's rows with 32 bits

  // For each multiprocessor, so that a slab is whole waves of blocks.
  static constexpr int64_t kMostTiles = 32, kMostBytes = 2 << 20;

  static int64_t tiles_that_fit(int64_t tile_bytes) {
    const int64_t processors = current_device().multiprocessors;
    if (tile_bytes <= kMostBytes) return processors * lesser(kMostBytes / tile_bytes, kMostTiles);
    return greater<int64_t>(1, processors * kMostBytes / tile_bytes);
  }

  int64_t batch_, count_;
  Slab largest_;
};

}  // namespace vqcore::cuda
