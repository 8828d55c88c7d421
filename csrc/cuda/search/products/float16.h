// Packs the operands that the tensor-core tile products multiply.
#pragma once

#include "cuda/search/slabs.h"

namespace vqcore::cuda {

inline int64_t float16_row_bytes(int64_t dim) { return piece_count(dim) * sizeof(Piece); }
inline Slabs float16_slabs(const Rows& x) { return {x, float16_row_bytes(x.dim)}; }

// Writes search.packed_rows.
void pack_float16_rows(const Search& search, void* stream);

// Writes the pieces and terms of search.packed. `seen` is (B, seen_slots(K)) zeros: the hash table
// that finds duplicates. If it is null, they all stay present.
VQ_INLINE constexpr int64_t seen_slots(int64_t codes) { return 4 * codes; }
void pack_float16_codes(const Search& search, int* seen, void* stream);

}  // namespace vqcore::cuda
