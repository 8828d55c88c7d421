// Sums over all the rows of each problem, in a fixed order.
#pragma once

#include "common/backend.h"

namespace vqcore::cuda {

constexpr int kSpanRows = 1024;

// `sums` is (B, ceil(N / kSpanRows)): weight * value, summed over each span of rows. Either array
// may be null for ones. The value of a row with no weight is not read.
void weighted_span_sums(const double* weights, const double* values, int64_t batch, int64_t count,
                        double* sums, void* stream);

// The same over whole problems: `totals` is (B).
void weighted_totals(const double* weights, const double* values, int64_t batch, int64_t count,
                     double* totals, Runtime& runtime);

// `variances` is (B): the mean variance of the columns, over the rows with a positive weight.
void mean_variances(const Rows& x, const double* weights, double* variances, Runtime& runtime);

}  // namespace vqcore::cuda
