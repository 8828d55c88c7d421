// What the stages of a search work on, and hand each other. docs/cuda-kernels.md has the picture.
#pragma once

#include "common/search_params.h"
#include "cuda/runtime/warp.h"
#include "cuda/search/code_order.h"
#include "cuda/search/packed.h"

namespace vqcore::cuda {

// The params of some whole problems, or of some rows of one, with what the stages work out. The
// distances may be null if k is 1.
struct Search : SearchParams {
  Embedding embedding;

  // For k = 1 alone.
  const int* active = nullptr;  // (B), or null; problems marked 0 are left alone
  const bool* mask = nullptr;   // (B, N), or null; rows marked false get -1, and are not refined

  CodeOrder order;
  PackedCodes packed{};
  PackedRows packed_rows{};

  explicit Search(const SearchParams& params)
      : SearchParams(params),
        embedding(embedding_of(question.metric)),
        order(CodeOrder::natural(database.codes.count)) {}

  VQ_INLINE Dtype real() const { return working_dtype(x.dtype, database.codes.dtype); }
  VQ_DEVICE int64_t flat(int64_t problem, int row) const { return problem * x.count + row; }
  VQ_DEVICE bool is_masked(int64_t flat_row) const { return mask && !mask[flat_row]; }
};

// Some of a search's rows, in no fixed order. A place in it is an entry. If null, it is every row.
struct RowList {
  int* sizes;  // (B)
  int* rows;   // (B, N)

  VQ_INLINE explicit operator bool() const { return rows != nullptr; }

  VQ_DEVICE int size(const Search& search, int64_t problem) const {
    return rows ? sizes[problem] : int(search.x.count);
  }
  VQ_DEVICE int row(const Search& search, int64_t problem, int entry) const {
    return rows ? rows[search.flat(problem, entry)] : entry;
  }
  VQ_DEVICE void add(const Search& search, int64_t problem, int row) const {
    rows[search.flat(problem, atomicAdd(&sizes[problem], 1))] = row;
  }
};

// For each row, the codes that could be its answer.
struct CandidateLists {
  int capacity;
  int* lengths;      // (B, N); above the capacity for a row that has too many
  int* codes;        // (B, N, capacity); -1 is skipped
  RowList overflow;  // gets the rows that have too many, unless it is null
};

}  // namespace vqcore::cuda
