#include <cmath>

#include "cpu/index.h"
#include "cpu/ops.h"

namespace vqcore::cpu {

void nearest(const NearestParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  if (x.count == 0) return;
  with_working_type(x.dtype, params.codebook.dtype, [&](auto real) {
    using Real = decltype(real);
    for_each_problem(runtime, x.batch, [&](int64_t problem) {
      int64_t* indices = params.indices + problem * x.count;
      Real* distances = static_cast<Real*>(params.distances) + problem * x.count;
      Index<Real>(params.codebook.problem(problem), runtime)
          .assign(
              x.problem(problem), [](int64_t) { return kNoLimit; },
              [&](int64_t row, const Query<Real>& found) {
                indices[row] = found.best.index;
                distances[row] = found.best.index < 0 ? Real(NAN) : Real(found.best.distance);
                if (params.contested)
                  params.contested[problem * x.count + row] = found.is_ambiguous;
              });
    });
  });
}

}  // namespace vqcore::cpu
