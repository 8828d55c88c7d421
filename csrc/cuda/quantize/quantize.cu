// The forward of quantize: a search, then one pass that gathers, masks and sums the loss.
#include "cuda/runtime/ops.h"
#include "cuda/runtime/workspace.h"
#include "cuda/search/best.h"
#include "cuda/search/pairs.h"

namespace vqcore::cuda {
namespace {

// Not a property of the device, so that the loss is summed in one order on all of them.
constexpr int64_t kMaxBlocks = 4096;

// One team a row. Each block writes its total distance and its number of kept rows.
// Left to choose, ptxas fits a fourth block on a multiprocessor, and spills for it.
template <class Real>
__global__ void __launch_bounds__(kBlock, 3)
    gather_kernel(QuantizeParams params, double* block_distances, double* block_rows) {
  const Rows& x = params.x;
  double distances = 0, rows = 0;
  for (int64_t flat = team_in_grid(); flat < x.batch * x.count; flat += gridDim.x * kBlockTeams) {
    const int64_t problem = flat / x.count;
    const bool kept = !params.mask || params.mask[flat];
    const int64_t index = params.indices[flat];
    const Vector code = vector_at(params.database.codes, problem, greater<int64_t>(index, 0));
    if (index >= 0) {
      distances += reported_squared_distance<Real>(vector_at(x, problem, flat % x.count), code);
    } else if (kept) {
      distances = NAN;
    }
    rows += kept;
    for (int64_t start = 0; start < x.dim; start += Strip<Real>::kWidth) {
      store_strip(params.quantized, x.dtype, x.dim, flat, start,
                  index >= 0 ? load_strip<Real>(code, start) : strip_of<Real>(kept ? NAN : 0));
    }
  }
  distances = block_reduce(member() == 0 ? distances : 0, Add{});
  rows = block_reduce(member() == 0 ? rows : 0, Add{});
  if (threadIdx.x == 0) {
    block_distances[blockIdx.x] = distances;
    block_rows[blockIdx.x] = rows;
  }
}

__global__ void __launch_bounds__(kBlock)
    loss_kernel(QuantizeParams params, const double* block_distances, const double* block_rows,
                int64_t blocks) {
  const double distances = block_total(block_distances, blocks);
  const double rows = block_total(block_rows, blocks);
  if (threadIdx.x != 0) return;
  const double loss = rows > 0 ? distances / (rows * params.x.dim) : 0;
  const Dtype real = working_dtype(params.x.dtype, params.database.codes.dtype);
  store_element(params.commitment_loss, real, 0, loss);
  store_element(params.codebook_loss, real, 0, loss);
}

}  // namespace

void quantize(const QuantizeParams& params, Runtime& runtime) {
  Search search({params.x, params.database, {params.metric}, params.indices});
  search.mask = params.mask;
  find_best(search, runtime);

  const int64_t blocks = lesser(ceil_div(params.x.batch * params.x.count, kBlockTeams), kMaxBlocks);
  double *block_distances, *block_rows;
  const Workspace workspace =
      allocate(runtime, array(block_distances, blocks), array(block_rows, blocks));
  with_working_type(params.x.dtype, params.database.codes.dtype, [&](auto real) {
    launch(gather_kernel<decltype(real)>, blocks, kBlock, sizeof(ReductionShared), runtime.stream(),
           params, block_distances, block_rows);
  });
  launch(loss_kernel, 1, kBlock, sizeof(ReductionShared), runtime.stream(), params, block_distances,
         block_rows, blocks);
}

}  // namespace vqcore::cuda
