// Summarises each code, for the metrics that do not take codes as they are.
#include "cuda/search/database.h"
#include "cuda/search/products/plain_bound.h"

namespace vqcore::cuda {
namespace {

template <class Real>
VQ_DEVICE double embedded_square(const Vector& code, Real factor, const Centring<Real>& centring) {
  double square = 0;
  for (int64_t start = 0; start < code.dim; start += Strip<Real>::kWidth) {
    Strip<Real> strip = load_strip<Real>(code, start);
#pragma unroll
    for (Real& value : strip.at) value *= factor;
    centring.apply(strip, start);
#pragma unroll
    for (double value : strip.at) square = fma(value, value, square);
  }
  return team_sum(square);
}

template <class Real>
VQ_DEVICE CodeSummary summarise(const Search& search, int64_t problem, const Vector& code) {
  const double norm = norm_in_lanes<Real>(code);
  if (!is_finite(norm) && !is_finite_vector<Real>(code)) return {norm, NAN, NAN, NAN};
  const Real factor = search.embedding.unit_codes ? normalizer<Real>(norm) : 1;
  const CodeSummary unscreened{norm, NAN, -INFINITY, INFINITY};
  if (factor == 0 && !is_zero_vector<Real>(code)) return unscreened;

  // A zero code has no direction, and is as far from a row as a unit code at right angles to it. So
  // it gets its unit length along an axis of its own, which adds 1 to its squared differences.
  if (search.embedding.centres_rows) return {norm, factor, float(factor == 0), float(factor == 0)};

  const double square = embedded_square(code, factor, Centring<Real>(search, problem));
  if (!(square <= kMaxScreenedSquare)) return unscreened;
  const float error = plain_product_error<Real>(square, code.dim);
  return {norm, factor, -error, error};
}

// One team a code.
template <class Real>
__global__ void __launch_bounds__(kBlock, 2) summaries_kernel(Search search) {
  const Rows& codes = search.database.codes;
  const int64_t problem = team_in_grid() / codes.count, code = team_in_grid() % codes.count;
  if (problem >= codes.batch || !is_active(search.active, problem)) return;
  const CodeSummary summary = summarise<Real>(search, problem, vector_at(codes, problem, code));
  if (member() == 0) search.packed.summaries[problem][code] = summary;
}

}  // namespace

void summarise_codes(const Search& search, void* stream) {
  launch(search.real() == Dtype::kFloat64 ? summaries_kernel<double> : summaries_kernel<float>,
         ceil_div(search.database.codes.batch * search.database.codes.count, kBlockTeams), kBlock,
         0, stream, search);
}

}  // namespace vqcore::cuda
