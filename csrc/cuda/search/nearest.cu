#include "cuda/runtime/ops.h"
#include "cuda/search/best.h"
#include "cuda/search/top_k.h"

namespace vqcore::cuda {

void nearest(const NearestParams& params, Runtime& runtime) {
  Search search(params.x, params.codebook, params.indices);
  search.k = int(params.k);
  search.distances = params.distances;
  search.ambiguous = params.ambiguous;
  params.k == 1 ? find_best(search, runtime) : find_top_k(search, runtime);
}

}  // namespace vqcore::cuda
