// A quantizer's moving-average step: each code's rows are summed in a fixed order, and then one
// kernel updates all the state.
#include "cuda/k_means/clusters.h"
#include "cuda/runtime/ops.h"

namespace vqcore::cuda {
namespace {

// One thread a row. `stepped` is (B) zeros, and gets a 1 for each problem in which a row has a
// code.
__global__ void __launch_bounds__(kBlock) stepped_kernel(MovingAverageParams params, int* stepped) {
  const int64_t flat = thread_in_grid();
  if (flat >= params.x.batch * params.x.count) return;
  const int64_t index = params.indices[flat];
  if (index >= 0 && index < params.k) stepped[flat / params.x.count] = 1;
}

// A warp updates one code, and returns its idle steps in lane 0.
VQ_DEVICE int64_t update_code(const MovingAverageParams& params, const Clusters& all,
                              int64_t number) {
  const Cluster cluster = all.clusters[number];
  const double count = double(cluster.size), rate = 1 - params.decay;
  double weight = 0;
  int64_t idle = 0;
  if (lane() == 0) {
    params.recent_counts[number] =
        float(params.decay * params.recent_counts[number] + rate * count);
    params.idle_steps[number] = idle = count > 0 ? 0 : params.idle_steps[number] + 1;
    if (params.codebook) {
      weight = greater(params.decay * params.weights[number] + rate * count,
                       MovingAverageParams::kSmallestWeight);
      params.weights[number] = float(weight);
    }
  }
  if (!params.codebook || count == 0) return idle;

  const double share = rate / __shfl_sync(kWholeWarp, weight, 0);
  float* values = params.codebook + number * all.dim;
  for (int64_t i = lane(); i < all.dim; i += kWarp) {
    values[i] = float(values[i] + share * (all.sum(cluster, i) - count * values[i]));
  }
  return idle;
}

// One warp a code.
__global__ void __launch_bounds__(kBlock, 2)
    update_kernel(MovingAverageParams params, Clusters all, const int* stepped) {
  const int64_t number = warp_in_grid();
  if (number >= all.batch * all.k) return;
  const int64_t idle =
      stepped[number / all.k] ? update_code(params, all, number) : params.idle_steps[number];
  if (lane() == 0 && idle > 0) {
    atomicMax(reinterpret_cast<Counter*>(params.longest_idle), Counter(idle));
  }
}

}  // namespace

void moving_averages(const MovingAverageParams& params, Runtime& runtime) {
  void* stream = runtime.stream();
  const Rows& x = params.x;
  int* stepped;
  const Workspace workspace = allocate(runtime, array(stepped, x.batch));
  fill_bytes(stepped, 0, x.batch * sizeof(int), stream);
  fill_bytes(params.longest_idle, 0, sizeof(int64_t), stream);
  launch(stepped_kernel, ceil_div(x.batch * x.count, kBlock), kBlock, 0, stream, params, stepped);

  const Membership membership{params.indices, nullptr, nullptr, nullptr};
  ClusterSummer summer(x, params.k, runtime);
  const Clusters& clusters =
      params.codebook ? summer.sum(membership, Origin::kZero) : summer.sort(membership);
  launch(update_kernel, ceil_div(x.batch * params.k, kBlockWarps), kBlock, 0, stream, params,
         clusters, stepped);
}

}  // namespace vqcore::cuda
