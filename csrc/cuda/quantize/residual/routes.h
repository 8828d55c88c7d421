// The ways through a chain's stages. Nothing here synchronises.
#pragma once

#include "cuda/quantize/residual/chain.h"

namespace vqcore::cuda {

// Whether the rows are so few that launches would take longer than the search.
bool suits_relay(const Chain& chain);

// Each of these two takes the nearest code in every stage, and writes all of the chain's outputs.
void search_by_relay(const Chain& chain, Runtime& runtime);
void search_by_stages(const Chain& chain, Runtime& runtime);

// After one of those, replaces the indices and the distance of each row where a beam ends nearer.
void improve_by_beam(const Chain& chain, Runtime& runtime);

// The scratch memory that it needs for one row, besides that of its searches.
int64_t beam_row_bytes(const ResidualParams& params);

// Writes the stages' distances and the sums of the codes, from the indices.
void decode(Chain chain, void* stream);

}  // namespace vqcore::cuda
