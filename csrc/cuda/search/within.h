// The stages of a search by radius, which has one problem.
#pragma once

#include "cuda/search/search.h"

namespace vqcore::cuda {

// Gives each row a threshold on `Path`, and an empty list. A row that the path cannot screen gets a
// list that has overflowed.
template <class Path>
void select_within(const Search& search, double radius, typename Path::Score* thresholds,
                   const CandidateLists& lists, void* stream);

struct alignas(16) FoundPair {
  int row, code;
  double distance;
};

struct FoundPairs {
  Counter* count;  // from 0; once it passes `most`, it may fall short of the true count
  Counter most;
  FoundPair* pairs;  // out (most), in any order; if null, they are only counted
};

// Finds the pairs among the candidates. Where a list has overflowed, every code is one.
void refine_within(const Search& search, double radius, int64_t first_row,
                   const CandidateLists& lists, const FoundPairs& found, void* stream);

}  // namespace vqcore::cuda
