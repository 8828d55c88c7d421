#include <cmath>

#include "cpu/runtime/ops.h"
#include "cpu/search/index.h"

namespace vqcore::cpu {
namespace {

// Reported distances can be out of order by a rounding, so each is raised to the one before it.
template <class Real>
void write_neighbours(const Neighbour* list, int64_t count, int64_t k, int64_t* indices,
                      Real* distances) {
  double distance = -kNoLimit;
  for (int64_t i = 0; i < k; ++i) {
    distance = i < count ? greater(distance, list[i].distance) : NAN;
    indices[i] = i < count ? list[i].index : -1;
    distances[i] = Real(distance);
  }
}

}  // namespace

void nearest(const NearestParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  const int64_t k = params.k;
  if (x.count == 0) return;
  with_working_type(x.dtype, params.codebook.codes.dtype, [&]<class Real>(Real) {
    for_each_problem(runtime, x.batch, [&](int64_t problem) {
      const auto found = [&](int64_t row, const Query<Real>& query) {
        const int64_t at = problem * x.count + row;
        Real* distances = static_cast<Real*>(params.distances) + at * k;
        if (k == 1) {
          write_neighbours(&query.best, query.best.index >= 0, 1, params.indices + at * k,
                           distances);
        } else {
          write_neighbours(query.neighbours, query.found, k, params.indices + at * k, distances);
        }
        if (params.ambiguous) params.ambiguous[at] = query.is_ambiguous;
      };
      Index<Real>(params.codebook, problem, x.count, runtime)
          .assign(x.problem(problem), [](int64_t) { return kNoLimit; }, found, {.k = k});
    });
  });
}

void tensor_core_sums(const TensorCoreSumsParams&, Runtime&) {
  throw InvalidArgument("no search here uses tensor cores");
}

}  // namespace vqcore::cpu
