// The search for each row's k nearest codes, and its stages. Nothing here synchronises.
#pragma once

#include "common/backend.h"
#include "cuda/search/search.h"

namespace vqcore::cuda {

void find_top_k(Search search, Runtime& runtime);

// Gives each of `rows` a threshold, from its `groups` least upper bounds on `Path`, and an empty
// list. A row that the path cannot screen gets a list that has overflowed.
template <class Path>
void select_top_k(const Search& search, const RowList& rows, const typename Path::Score* minima,
                  int groups, typename Path::Score* thresholds, const CandidateLists& lists,
                  void* stream);

// Writes each row's indices and distances, from its candidates. Where its list has overflowed, or
// the lists are null, every code is one.
void refine_top_k(const Search& search, const CandidateLists& lists, Runtime& runtime);

}  // namespace vqcore::cuda
