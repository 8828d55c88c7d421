// Chooses the path of a search, and packs its codes for that path: for one call, or to be kept.
#pragma once

#include "cuda/runtime/workspace.h"
#include "cuda/search/search.h"

namespace vqcore::cuda {

bool takes_tensor_path(const Search& search);

// Fills in search.packed, for as long as the result lives, and gives tensor cores their order. It
// uses a prepared codebook, and keeps a transform that is already there.
[[nodiscard]] Workspace pack_codes(Search& search, bool for_tensor_cores, Runtime& runtime);

// Writes the transforms and centres of search.packed. They centre on `centred`, and scale so that
// neither it nor the search's rows, if it has any, leave float16's range.
void find_transform(const Search& search, const Rows& centred, void* stream);

// Writes the summaries of search.packed.
void summarise_codes(const Search& search, void* stream);

}  // namespace vqcore::cuda
