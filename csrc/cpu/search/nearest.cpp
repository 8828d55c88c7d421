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

void nearest(const SearchParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  const int64_t k = params.question.k;
  if (x.count == 0) return;
  with_working_type(x.dtype, params.database.codes.dtype, [&]<class Real>(Real) {
    for_each_problem(runtime, x.batch, [&](int64_t problem) {
      const auto found = [&](int64_t row, const Answer<Real>& answer) {
        const int64_t at = problem * x.count + row;
        Real* distances = static_cast<Real*>(params.distances) + at * k;
        if (k == 1) {
          write_neighbours(&answer.best, answer.best.index >= 0, 1, params.indices + at * k,
                           distances);
        } else {
          write_neighbours(answer.neighbours, answer.found, k, params.indices + at * k, distances);
        }
        if (params.ambiguous) params.ambiguous[at] = answer.is_ambiguous;
      };
      Index<Real>(params.database, problem, params.question.metric, x.count, runtime)
          .assign(x.problem(problem), [](int64_t) { return kNoLimit; }, found, params.question);
    });
  });
}

void tensor_core_sums(const TensorCoreSumsParams&, Runtime&) {
  throw InvalidArgument("no search here uses tensor cores");
}

}  // namespace vqcore::cpu
