#include <algorithm>

#include "cpu/k_means/groups.h"
#include "cpu/runtime/ops.h"

namespace vqcore::cpu {

void cluster_sums(const ClusterSumsParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  with_working_type(x.dtype, x.dtype, [&](auto real) {
    using Real = decltype(real);
    const auto accumulate = kernels<Real>().accumulate;
    const auto store = kernels<double>().store;
    for_each_problem(runtime, x.batch, [&](int64_t problem) {
      const int64_t* indices = params.indices + problem * x.count;
      Real* sums = static_cast<Real*>(params.sums) + problem * params.k * x.dim;
      Real* counts = static_cast<Real*>(params.counts) + problem * params.k;
      const Groups groups(x.count, params.k, [&](int64_t row) { return indices[row]; });
      const int64_t size = groups.groups_per_task(x.dim);
      for_each_range(runtime, params.k, size, [&](int64_t cluster, int64_t end) {
        const RowReader<Real> read(x.problem(problem));
        const Array<double> sum(x.dim);
        for (; cluster < end; ++cluster) {
          std::fill(sum.begin(), sum.end(), 0.0);
          groups.for_each_member(cluster, read, [&](int64_t, const Real* row) {
            accumulate(row, nullptr, 1, x.dim, sum.data());
          });
          store(sum.data(), x.dim, kDtypeOf<Real>, sums + cluster * x.dim);
          counts[cluster] = Real(groups.size(cluster));
        }
      });
    });
  });
}

}  // namespace vqcore::cpu
