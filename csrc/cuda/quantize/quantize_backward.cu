// The backward of quantize: one pass over the rows for x, and cluster sums for the codebook.
#include "cuda/k_means/clusters.h"
#include "cuda/runtime/ops.h"

namespace vqcore::cuda {
namespace {

constexpr int64_t kMaxCountingBlocks = 256;

__global__ void __launch_bounds__(kBlock)
    count_kept_kernel(const bool* mask, int64_t rows, Counter* kept) {
  Counter count = 0;
  for (int64_t row = thread_in_grid(); row < rows; row += gridDim.x * kBlock) count += mask[row];
  count = block_reduce(count, Add{});
  if (threadIdx.x == 0) atomicAdd(kept, count);
}

// The gradient of a loss times 2 / (kept * d). `kept` is null if there is no mask.
VQ_DEVICE double loss_scale(const QuantizeBackwardParams& params, const void* grad_loss,
                            const Counter* kept) {
  const Rows& x = params.x;
  const double rows = kept ? double(*kept) : double(x.batch * x.count);
  const Vector gradient{grad_loss, working_dtype(x.dtype, params.codebook.dtype), 1};
  return rows > 0 ? 2 / (rows * x.dim) * load_element<double>(gradient, 0) : 0;
}

// One team a row.
template <class Real>
__global__ void __launch_bounds__(kBlock)
    grad_x_kernel(QuantizeBackwardParams params, const Counter* kept_rows) {
  const Rows& x = params.x;
  const int64_t flat = team_in_grid(), problem = flat / x.count, row = flat % x.count;
  if (problem >= x.batch) return;
  const bool kept = !params.mask || params.mask[flat];
  const bool commits = kept && params.grad_commitment_loss;
  const Real scale = commits ? Real(loss_scale(params, params.grad_commitment_loss, kept_rows)) : 0;
  const int64_t index = params.indices[flat];

  for (int64_t start = 0; start < x.dim; start += Strip<Real>::kWidth) {
    Strip<Real> gradient = strip_of<Real>(0);
    if (kept && params.grad_quantized.data) {
      gradient = load_strip<Real>(vector_at(params.grad_quantized, problem, row), start);
    }
    if (commits) {
      const Strip<Real> values = load_strip<Real>(vector_at(x, problem, row), start);
      const Strip<Real> code =
          index >= 0 && index < params.codebook.count
              ? load_strip<Real>(vector_at(params.codebook, problem, index), start)
              : strip_of<Real>(NAN);
#pragma unroll
      for (int i = 0; i < Strip<Real>::kSize; ++i) {
        gradient.at[i] += scale * (values.at[i] - code.at[i]);
      }
    }
    store_strip(params.grad_x, x.dtype, x.dim, flat, start, gradient);
  }
}

// One thread an element. The clusters hold sums of x - c.
__global__ void __launch_bounds__(kBlock)
    grad_codebook_kernel(QuantizeBackwardParams params, Clusters all, const Counter* kept_rows) {
  const int64_t element = thread_in_grid(), number = element / all.dim;
  if (number >= all.batch * all.k) return;
  const double sum = 0 - all.sum(all.clusters[number], element % all.dim);
  store_element(params.grad_codebook, params.codebook.dtype, element,
                loss_scale(params, params.grad_codebook_loss, kept_rows) * sum);
}

}  // namespace

void quantize_backward(const QuantizeBackwardParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  const int64_t rows = x.batch * x.count, k = params.codebook.count;
  void* stream = runtime.stream();

  Counter* kept = nullptr;
  Workspace workspace;
  if (params.mask) {
    workspace = allocate(runtime, array(kept, 1));
    fill_bytes(kept, 0, sizeof(Counter), stream);
    launch(count_kept_kernel, lesser(ceil_div(rows, kBlock), kMaxCountingBlocks), kBlock,
           sizeof(ReductionShared), stream, params.mask, rows, kept);
  }
  if (params.grad_x) {
    with_working_type(x.dtype, params.codebook.dtype, [&](auto real) {
      launch(grad_x_kernel<decltype(real)>, ceil_div(rows, kBlockTeams), kBlock, 0, stream, params,
             kept);
    });
  }
  if (params.grad_codebook) {
    ClusterSummer summer(x, k, runtime);
    const Clusters& clusters =
        summer.sum({params.indices, nullptr, params.mask, nullptr}, Origin::kCode, params.codebook);
    launch(grad_codebook_kernel, ceil_div(x.batch * k * x.dim, kBlock), kBlock, 0, stream, params,
           clusters, kept);
  }
}

}  // namespace vqcore::cuda
