// The metrics of common/metrics/, chosen at run time: no kernel is compiled once for each.
#pragma once

#include "cuda/search/pairs.h"
#include "cuda/search/search.h"

namespace vqcore::cuda {

#define VQCORE_CHECK(Metric)                                                                   \
  static_assert(Metric<float>::kEmbedding.centres_rows || Metric<float>::kEmbedding.unit_rows, \
                "a row that is not centred has no scale, so it must be a unit vector");
VQCORE_METRICS(VQCORE_CHECK)
#undef VQCORE_CHECK

// Calls `function` with the metric that `kind` names.
template <class Real, class Function>
VQ_DEVICE void visit_metric(MetricKind kind, const Transform& transform, Function function) {
#define VQCORE_CASE(Metric) \
  if (kind == MetricKind::k##Metric) return function(Metric<Real>(transform));
  VQCORE_METRICS(VQCORE_CASE)
#undef VQCORE_CASE
}

// `row_square` is at least |a|^2. What else a metric may ask of the row is NaN, and proves nothing.
template <class Real>
VQ_DEVICE double metric_tie_slack(MetricKind kind, const Transform& transform, double row_square,
                                  double score) {
  double slack = NAN;
  visit_metric<Real>(kind, transform, [&](const auto& metric) {
    slack = metric.tie_slack({0, row_square, NAN, NAN}, score);
  });
  return slack;
}

// A Score that is at least `value`, unless that underflows. It is raised by two roundings first.
template <class Score>
VQ_DEVICE Score rounded_up(double value) {
  return Score(value + fabs(value) * (sizeof(Score) == 8 ? 0x1p-52 : 0x1p-23));
}

// A team makes the calls from here on.

// What a vector is multiplied by before it is centred: NaN if it is to be a unit vector, and
// cannot.
template <class Real>
VQ_DEVICE Real embedding_factor(const Vector& vector, bool unit) {
  if (!unit) return 1;
  const Real factor = normalizer<Real>(norm_in_lanes<Real>(vector));
  return factor == 0 ? Real(NAN) : factor;
}

// Takes a problem's centre from a vector, and scales what is left.
template <class Real>
struct Centring {
  Vector centre;
  Real scale;

  VQ_DEVICE Centring(const Search& search, int64_t problem)
      : centre{search.packed.centres[problem], kDtypeOf<Real>, search.database.codes.dim},
        scale(Real(search.packed.transforms[problem]->scale)) {}

  VQ_DEVICE void apply(Strip<Real>& strip, int64_t start) const {
    const Strip<Real> taken = load_strip<Real>(centre, start);
#pragma unroll
    for (int i = 0; i < Strip<Real>::kSize; ++i) strip.at[i] = (strip.at[i] - taken.at[i]) * scale;
  }
};

// The distances from one row to its problem's codes.
template <class Real>
class RowDistances {
 public:
  VQ_DEVICE RowDistances(const Search& search, int64_t problem, int64_t row)
      : search_(search), problem_(problem), row_(vector_at(search.x, problem, row)) {
    if (sizeof(Real) == 4 && search.packed.summaries) norm_ = norm_in_lanes<Real>(row_);
  }

  VQ_DEVICE Estimate estimate(int code) const {
    Estimate result{NAN, NAN, NAN};
    visit([&](const auto& metric) { result = estimate_distance(metric, reported_pair(code)); });
    return result;
  }

  // Whether a code, which has this estimate, is free of NaN and infinity. Only float64 operands can
  // be so and have a distance that overflows.
  VQ_DEVICE bool is_finite_code(int code, const Estimate& estimate) const {
    if (is_finite(estimate.distance)) return true;
    return sizeof(Real) == 8 && is_finite_vector<Real>(code_at(code));
  }

  // Narrows a code's interval to its defining distance. A float64 estimate is that already.
  VQ_DEVICE void make_exact(int code, Estimate& estimate) const {
    if constexpr (sizeof(Real) == 4) {
      if (estimate.low == estimate.high) return;
      visit([&](const auto& metric) {
        estimate.low = estimate.high = metric.distance(TeamInOrder<Real>{row_, code_at(code)});
      });
    }
  }

 private:
  VQ_DEVICE Vector code_at(int code) const {
    return vector_at(search_.database.codes, problem_, code);
  }

  VQ_DEVICE auto reported_pair(int code) const {
    if constexpr (sizeof(Real) == 8) {
      return TeamInOrder<Real>{row_, code_at(code)};
    } else {
      const PerProblem<CodeSummary>& summaries = search_.packed.summaries;
      return TeamInLanes{row_, code_at(code), norm_,
                         summaries ? summaries[problem_][code].norm : 0};
    }
  }

  // A distance does not depend on the transform.
  template <class Function>
  VQ_DEVICE void visit(Function function) const {
    visit_metric<Real>(search_.question.metric, {row_.dim, 1, 0}, function);
  }

  const Search& search_;
  const int64_t problem_;
  const Vector row_;
  double norm_ = 0;
};

}  // namespace vqcore::cuda
