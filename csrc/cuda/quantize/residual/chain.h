// What every route of a residual search works on, and the step from one stage to the next.
#pragma once

#include "common/backend.h"
#include "cuda/search/pairs.h"

namespace vqcore::cuda {

// One slab of rows, with one path through the stages for each.
struct Chain : ResidualParams {
  // (2, N, d) Real. The stages write the two in turn. The last writes neither, so its input stays.
  char* residuals;

  VQ_INLINE int64_t last() const { return stage_count - 1; }

  VQ_INLINE void* output(int64_t stage) const {
    return residuals + stage % 2 * x.count * x.dim * element_size(real);
  }

  VQ_INLINE Rows input(int64_t stage) const {
    return stage == 0 ? x : Rows{output(stage - 1), real, 1, x.count, x.dim, 0, x.dim};
  }
};

// A missing code is all NaN, so that every later stage misses too.
template <class Real>
VQ_DEVICE Real code_element(const Rows& codes, int code, int64_t column) {
  return code < 0 ? Real(NAN) : load_element<Real>(vector_at(codes, 0, code), column);
}

// Writes all that follows from a row's code in one stage, but for the index itself. `threads`
// neighbouring threads, in whole teams, make the call together.
template <class Real>
VQ_DEVICE void take_code(const Chain& chain, int64_t stage, const Rows& codes, int64_t row,
                         int code, int thread, int threads) {
  const Vector input = vector_at(chain.input(stage), 0, row);
  const bool is_last = stage == chain.last();
  for (int64_t column = thread; column < input.dim; column += threads) {
    const Real taken = code_element<Real>(codes, code, column);
    const int64_t at = row * input.dim + column;
    if (!is_last) {
      static_cast<Real*>(chain.output(stage))[at] = load_element<Real>(input, column) - taken;
    }
    if (Real* total = static_cast<Real*>(chain.quantized)) {
      total[at] = (stage == 0 ? Real(0) : total[at]) + taken;
    }
  }

  Real* const ends = is_last ? static_cast<Real*>(chain.distances) : nullptr;
  Real* const each_stage = static_cast<Real*>(chain.stage_distances);
  if (thread >= kTeam || !(ends || each_stage)) return;
  double distance = NAN;
  if (code >= 0) distance = reported_squared_distance<Real>(input, vector_at(codes, 0, code));
  if (thread != 0) return;
  if (ends) ends[row] = Real(distance);
  if (each_stage) each_stage[row * chain.stage_count + stage] = Real(distance);
}

}  // namespace vqcore::cuda
