// A quantizer's moving-average step. As a dozen small torch calls it costs as much as a small
// search.
#include <algorithm>

#include "cpu/k_means/groups.h"
#include "cpu/runtime/ops.h"

namespace vqcore::cpu {
namespace {

void step(const MovingAverageParams& params, int64_t problem, Runtime& runtime) {
  const Rows x = params.x.problem(problem);
  const int64_t* indices = params.indices + problem * x.count;
  const auto is_code = [&](int64_t index) { return index >= 0 && index < params.k; };
  if (std::none_of(indices, indices + x.count, is_code)) return;

  const Groups groups(x.count, params.k, [&](int64_t row) { return indices[row]; });
  const auto accumulate = kernels<float>().accumulate;
  const double rate = 1 - params.decay;
  for_each_range(runtime, params.k, groups.groups_per_task(x.dim), [&](int64_t code, int64_t end) {
    const RowReader<float> read(x);
    const Array<double> sum(x.dim);
    for (; code < end; ++code) {
      const int64_t at = problem * params.k + code;
      const double count = double(groups.size(code));
      params.recent_counts[at] = float(params.decay * params.recent_counts[at] + rate * count);
      params.idle_steps[at] = count > 0 ? 0 : params.idle_steps[at] + 1;
      if (!params.codebook) continue;

      const double weight =
          std::max(params.decay * params.weights[at] + rate * count, params.kSmallestWeight);
      params.weights[at] = float(weight);
      if (count == 0) continue;
      std::fill(sum.begin(), sum.end(), 0.0);
      groups.for_each_member(code, read, [&](int64_t, const float* row) {
        accumulate(row, nullptr, 1, x.dim, sum.data());
      });
      float* values = params.codebook + at * x.dim;
      const double share = rate / weight;
      for (int64_t i = 0; i < x.dim; ++i) {
        values[i] = float(values[i] + share * (sum[i] - count * values[i]));
      }
    }
  });
}

}  // namespace

void moving_averages(const MovingAverageParams& params, Runtime& runtime) {
  for_each_problem(runtime, params.x.batch, [&](int64_t i) { step(params, i, runtime); });
  *params.longest_idle =
      *std::max_element(params.idle_steps, params.idle_steps + params.x.batch * params.k);
}

}  // namespace vqcore::cpu
