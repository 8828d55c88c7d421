// A residual search of many rows: each stage is a whole search, and then a subtraction.
#include "cuda/quantize/residual/routes.h"
#include "cuda/runtime/workspace.h"
#include "cuda/search/best.h"

namespace vqcore::cuda {
namespace {

// One warp a row. If `found` is null, the chain has the stage's indices already.
template <class Real>
__global__ void __launch_bounds__(kBlock, 2)
    subtract_kernel(Chain chain, int64_t stage, Rows codes, const int64_t* found) {
  const int64_t row = warp_in_grid();
  if (row >= chain.x.count) return;
  int64_t& index = chain.indices[row * chain.stage_count + stage];
  const int code = int(found ? found[row] : index);
  if (found && lane() == 0) index = code;
  take_code<Real>(chain, stage, codes, row, code, lane(), kWarp);
}

void subtract(const Chain& chain, int64_t stage, const int64_t* found, void* stream) {
  launch(chain.real == Dtype::kFloat64 ? subtract_kernel<double> : subtract_kernel<float>,
         ceil_div(chain.x.count, kBlockWarps), kBlock, 0, stream, chain, stage,
         chain.stages[stage].codes, found);
}

}  // namespace

void search_by_stages(const Chain& chain, Runtime& runtime) {
  int64_t* found;
  const Workspace workspace = allocate(runtime, array(found, chain.x.count));
  for (int64_t stage = 0; stage < chain.stage_count; ++stage) {
    find_best(Search({chain.input(stage), chain.stages[stage], {chain.metric}, found}), runtime);
    subtract(chain, stage, found, runtime.stream());
  }
}

void decode(Chain chain, void* stream) {
  chain.distances = nullptr;
  for (int64_t stage = 0; stage < chain.stage_count; ++stage) {
    subtract(chain, stage, nullptr, stream);
  }
}

}  // namespace vqcore::cuda
