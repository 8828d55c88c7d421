// The refill step's choice of rows.
#include <algorithm>
#include <vector>

#include "cpu/k_means/weighted_rows.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/ops.h"

namespace vqcore::cpu {

void far_rows(const FarRowsParams& params, Runtime&) {
  const WeightedRows x(params.x, params.weights, 0);
  const double* distances = params.distances;
  std::vector<int64_t> far;
  for (int64_t row = 0; row < x.count; ++row) {
    if (x.weight(row) > 0 && distances[row] > 0) far.push_back(row);
  }
  const auto is_taken_later = [&](int64_t a, int64_t b) {
    return distances[a] != distances[b] ? distances[a] < distances[b] : a > b;
  };
  std::make_heap(far.begin(), far.end(), is_taken_later);

  // Equal rows are equally far, so only those taken at the same distance need comparing.
  const RowReader<double> read(x, 2);
  int64_t *next = params.rows, *equally_far = next, *const end = next + params.count;
  for (double distance = -1; next != end && !far.empty(); far.pop_back()) {
    std::pop_heap(far.begin(), far.end(), is_taken_later);
    if (distances[far.back()] != distance) equally_far = next;
    distance = distances[far.back()];
    const double* row = read(far.back(), 0);
    const auto is_copy = [&](int64_t taken) {
      return std::equal(row, row + x.dim, read(taken, 1));
    };
    if (std::none_of(equally_far, next, is_copy)) *next++ = far.back();
  }
  std::fill(next, end, -1);
}

}  // namespace vqcore::cpu
