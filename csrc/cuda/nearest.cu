#include "cuda/ops.h"
#include "cuda/search/best.h"

namespace vqcore::cuda {

void nearest(const NearestParams& params, Runtime& runtime) {
  Search search(params.x, params.codebook, MetricKind::kEuclidean, params.indices);
  search.distances = params.distances;
  search.ambiguous = params.contested;
  find_best(search, runtime);
}

}  // namespace vqcore::cuda
