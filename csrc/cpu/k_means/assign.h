// The assign step, by whichever method the bounds that are kept allow.
#pragma once

#include "common/backend.h"

namespace vqcore::cpu {

// How many 16-bit bounds a row should keep, one for each centroid. It is 0 where a single bound is
// as quick, or where the table would not be well under the size of the rows.
int64_t table_width(int64_t dim, int64_t element_bytes, int64_t k);

// `assign`, for labels that are known to be in range.
void assign_rows(const AssignParams& params, Runtime& runtime);

}  // namespace vqcore::cpu
