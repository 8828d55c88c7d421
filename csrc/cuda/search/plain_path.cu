// Compiles the screen for the plain tile product.
#include "cuda/search/collectors/class_leaders.h"
#include "cuda/search/collectors/list.h"
#include "cuda/search/products/plain.h"

namespace vqcore::cuda {

template <class Real>
Tiling PlainPath<Real>::tiling(const Search&) {
  return PlainProduct<Real>::tiling(current_device());
}

template <class Real>
template <class Collector>
void PlainPath<Real>::screen(const Search& search, const Pass& pass, const Collector& collector,
                             void* stream) {
  using Product = PlainProduct<Real>;
  launch(screen_kernel<Product, Collector>, search.x.batch * pass.blocks_per_problem,
         Product::kThreads, sizeof(typename Product::Shared), stream, search, pass,
         typename Product::Arguments{Collector::kBound}, collector);
}

template struct PlainPath<float>;
template struct PlainPath<double>;

#define VQCORE_COMPILE_FOR(Real, Collector) \
  template void PlainPath<Real>::screen(const Search&, const Pass&, const Collector<Real>&, void*);
#define VQCORE_COMPILE(Collector) \
  VQCORE_COMPILE_FOR(float, Collector) VQCORE_COMPILE_FOR(double, Collector)
VQCORE_COMPILE(ClassLeaders)
VQCORE_COLLECTORS(VQCORE_COMPILE)

}  // namespace vqcore::cuda
