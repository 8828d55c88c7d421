// Compiles the screen for every tensor-core tile product, and runs the one that suits the search.
#include "cuda/search/collectors/list.h"
#include "cuda/search/collectors/two_least.h"
#include "cuda/search/products/list.h"

namespace vqcore::cuda {

Tiling TensorPath::tiling(const Search& search) {
  Tiling result{};
  with_tensor_plan(search, [&](const auto& plan) { result = plan.tiling(); });
  return result;
}

template <class Collector>
void TensorPath::screen(const Search& search, const Pass& pass, const Collector& collector,
                        void* stream) {
  // A duplicate cannot be the one best code, but it counts among the best k.
  const PerProblem<CodeTerms> lower =
      search.question.k == 1 ? search.packed.distinct : search.packed.lower;
  const PerProblem<CodeTerms> terms =
      Collector::kBound == Bound::kLower ? lower : search.packed.upper;
  with_tensor_plan(search,
                   [&](const auto& plan) { plan.screen(search, pass, terms, collector, stream); });
}

template void TensorPath::screen(const Search&, const Pass&, const TwoLeast&, void*);

#define VQCORE_COMPILE(Collector) \
  template void TensorPath::screen(const Search&, const Pass&, const Collector<float>&, void*);
VQCORE_COLLECTORS(VQCORE_COMPILE)

}  // namespace vqcore::cuda
