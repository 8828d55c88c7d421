// The search for each row's one nearest code, and its stages. Nothing here synchronises.
#pragma once

#include "common/backend.h"
#include "cuda/search/collectors/two_least.h"

namespace vqcore::cuda {

// If search.packed_rows is given, it holds each slab of float16_slabs(), packed by the transform in
// search.packed.
void find_best(Search search, Runtime& runtime);

// Writes the index of each row with a clear leader. Each other row joins `ambiguous`, and gets a
// threshold and an empty list.
void select_best(const Search& search, const Leaders* leaders, int parts, const RowList& ambiguous,
                 float* thresholds, const CandidateLists& lists, void* stream);

// Writes the index of each of `rows`, from its candidates.
void refine_best(const Search& search, const RowList& rows, const CandidateLists& lists,
                 void* stream);

// Writes search.distances in `dtype`: the reported distance from each row to its code, or NaN where
// the index is -1.
void measure_best(const Search& search, Dtype dtype, void* stream);

}  // namespace vqcore::cuda
