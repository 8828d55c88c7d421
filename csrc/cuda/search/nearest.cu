#include "cuda/runtime/ops.h"
#include "cuda/search/best.h"
#include "cuda/search/top_k.h"

namespace vqcore::cuda {

void nearest(const SearchParams& params, Runtime& runtime) {
  const Search search(params);
  params.question.k == 1 ? find_best(search, runtime) : find_top_k(search, runtime);
}

}  // namespace vqcore::cuda
