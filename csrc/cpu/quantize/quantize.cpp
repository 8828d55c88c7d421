// The forward writes each row's code while it is still in the cache; the backward is one pass for
// x, and one over the rows grouped by code for the codebook.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/k_means/groups.h"
#include "cpu/runtime/ops.h"
#include "cpu/search/index.h"

namespace vqcore::cpu {
namespace {

// 1 / (kept rows * d), or 0 if no row is kept.
double mean_factor(const Rows& x, const bool* mask) {
  const int64_t rows = x.batch * x.count, kept = mask ? std::count(mask, mask + rows, true) : rows;
  return kept > 0 ? 1 / (double(kept) * double(x.dim)) : 0;
}

template <class Real>
void forward(const QuantizeParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  const auto store = kernels<Real>().store;
  const auto squared_distance = kernels<Real>().reported_distance;
  const bool is_euclidean = params.metric == MetricKind::kEuclidean;
  const std::vector<Real> not_a_row(x.dim, Real(NAN));
  Array<double> distances(x.batch * x.count);

  for_each_problem(runtime, x.count > 0 ? x.batch : 0, [&](int64_t problem) {
    const int64_t first = problem * x.count;
    const auto output = [&](int64_t row) {
      return output_row(params.quantized, x.dtype, x.dim, first + row);
    };
    Index<Real> codebook(params.database, problem, params.metric, x.count, runtime);
    codebook.assign(
        x.problem(problem),
        [&](int64_t row) {
          if (!params.mask || params.mask[first + row]) return kNoLimit;
          params.indices[first + row] = -1;
          distances[first + row] = 0;
          std::memset(output(row), 0, x.dim * element_size(x.dtype));
          return kSkipRow;
        },
        [&](int64_t row, const Answer<Real>& found) {
          const int64_t index = params.indices[first + row] = found.best.index;
          distances[first + row] = index < 0 ? NAN
                                   : is_euclidean
                                       ? found.best.distance
                                       : squared_distance(found.row, codebook.code(index), x.dim);
          store(index < 0 ? not_a_row.data() : codebook.code(index), x.dim, x.dtype, output(row));
        },
        {params.metric});
  });

  const double total = std::accumulate(distances.begin(), distances.end(), 0.0);
  const Real loss = Real(total * mean_factor(x, params.mask));
  *static_cast<Real*>(params.commitment_loss) = *static_cast<Real*>(params.codebook_loss) = loss;
}

template <class Real>
void backward_to_x(const QuantizeBackwardParams& params, int64_t problem, Real scale,
                   Runtime& runtime) {
  const Kernels<Real>& kernel = kernels<Real>();
  const Rows& x = params.x;
  const bool has_upstream = params.grad_quantized.data;
  for_each_range(runtime, x.count, task_size(10 + x.dim / 2), [&](int64_t row, int64_t end) {
    const RowReader<Real> read_x(x.problem(problem)), read_code(params.codebook.problem(problem)),
        read_upstream(has_upstream ? params.grad_quantized.problem(problem) : x);
    const Array<Real> buffer(x.dim);
    for (; row < end; ++row) {
      const int64_t at = problem * x.count + row, index = params.indices[at];
      void* out = output_row(params.grad_x, x.dtype, x.dim, at);
      if (params.mask && !params.mask[at]) {
        std::memset(out, 0, x.dim * element_size(x.dtype));
      } else if (!params.grad_commitment_loss) {
        std::memcpy(out, params.grad_quantized.row(problem, row), x.dim * element_size(x.dtype));
      } else if (index < 0 || index >= params.codebook.count) {
        std::fill(buffer.begin(), buffer.end(), Real(NAN));
        kernel.store(buffer.data(), x.dim, x.dtype, out);
      } else {
        Real* gradient = x.dtype == kDtypeOf<Real> ? static_cast<Real*>(out) : buffer.data();
        kernel.add_difference(has_upstream ? read_upstream(row) : nullptr, scale, read_x(row),
                              read_code(index), x.dim, gradient);
        if (gradient != out) kernel.store(gradient, x.dim, x.dtype, out);
      }
    }
  });
}

template <class Real>
void backward_to_codebook(const QuantizeBackwardParams& params, int64_t problem, double scale,
                          Runtime& runtime) {
  const Rows &x = params.x, &codebook = params.codebook;
  const int64_t first = problem * x.count;
  const Groups groups(x.count, codebook.count, [&](int64_t row) {
    return !params.mask || params.mask[first + row] ? params.indices[first + row] : -1;
  });
  const auto accumulate = kernels<Real>().accumulate;
  const int64_t size = groups.groups_per_task(x.dim);
  for_each_range(runtime, codebook.count, size, [&](int64_t code, int64_t end) {
    const RowReader<Real> read_x(x.problem(problem)), read_code(codebook.problem(problem));
    const Array<double> sum(x.dim);
    for (; code < end; ++code) {
      std::fill(sum.begin(), sum.end(), 0.0);
      const Real* origin = read_code(code);
      groups.for_each_member(code, read_x, [&](int64_t, const Real* row) {
        accumulate(row, origin, -scale, x.dim, sum.data());
      });
      kernels<double>().store(
          sum.data(), x.dim, codebook.dtype,
          output_row(params.grad_codebook, codebook.dtype, x.dim, problem * codebook.count + code));
    }
  });
}

}  // namespace

void quantize(const QuantizeParams& params, Runtime& runtime) {
  with_working_type(params.x.dtype, params.database.codes.dtype,
                    [&](auto real) { forward<decltype(real)>(params, runtime); });
}

void quantize_backward(const QuantizeBackwardParams& params, Runtime& runtime) {
  const double slope = 2 * mean_factor(params.x, params.mask);
  with_working_type(params.x.dtype, params.codebook.dtype, [&](auto real) {
    using Real = decltype(real);
    const auto scale = [&](const void* grad) {
      return grad ? slope * *static_cast<const Real*>(grad) : 0;
    };
    for_each_problem(runtime, params.x.batch, [&](int64_t problem) {
      if (params.grad_x) {
        backward_to_x(params, problem, Real(scale(params.grad_commitment_loss)), runtime);
      }
      if (params.grad_codebook) {
        backward_to_codebook<Real>(params, problem, scale(params.grad_codebook_loss), runtime);
      }
    });
  });
}

}  // namespace vqcore::cpu
