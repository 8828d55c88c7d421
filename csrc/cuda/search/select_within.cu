// Before the screen of a search by radius: turns the radius into each row's threshold.
#include "cuda/search/products/float16_bound.h"
#include "cuda/search/products/plain_bound.h"
#include "cuda/search/screen.h"
#include "cuda/search/within.h"

namespace vqcore::cuda {
namespace {

// No threshold is under this, so that the codes that are not screened are always candidates.
constexpr double kLeastLimit = kUnscreenedCodeScore / 2;

template <class Real>
VQ_DEVICE double score_limit(const Search& search, const Transform& transform,
                             const EmbeddedRow& row, double radius) {
  double limit = NAN;
  visit_metric<Real>(search.question.metric, transform,
                     [&](const auto& metric) { limit = metric.score_limit(row, radius); });
  return limit < kLeastLimit ? kLeastLimit : limit;
}

// A threshold is NaN for a row that the path cannot screen. A limit that is NaN proves nothing, and
// lets in every code that is not absent.
template <class Real>
VQ_DEVICE float threshold_on(TensorPath, const Search& search, int row, EmbeddedRow embedded,
                             double radius) {
  const double square = search.packed_rows.terms[row].square;
  if (!is_finite(square)) return NAN;
  embedded.least_square = square / kTensorCushion * (1 - tensor_square_error(search.x.dim));
  embedded.most_square = square;
  const double limit = score_limit<Real>(search, *search.packed.transforms[0], embedded, radius);
  return limit < kAbsentCodeScore / 2 ? rounded_up<float>(limit) : kAbsentCodeScore / 2;
}

// As in differences_limit, a sum of squared differences is twice the score under a transform that
// is centred on the row, with the scale that takes it near 1.
template <class Real>
VQ_DEVICE Real threshold_on(PlainPath<Real>, const Search& search, int, EmbeddedRow embedded,
                            double radius) {
  constexpr int kLimit = kMaxScaleExponent<Real>;
  double limit;
  if (search.embedding.centres_rows) {
    const int exponent =
        greater(-kLimit, lesser(-ilogb(fabs(radius) + kPlainUnderflow<Real>) / 2, kLimit));
    limit = score_limit<Real>(search, {search.x.dim, ldexp(1.0, exponent), 0}, {0, 0}, radius);
    limit = ldexp(limit, 1 - 2 * exponent) * (1 + plain_sum_error<Real>(search.x.dim)) +
            kPlainUnderflow<Real>;
  } else {
    limit = score_limit<Real>(search, *search.packed.transforms[0], embedded, radius);
  }
  return limit <= kLargestPlainLimit<Real> ? rounded_up<Real>(greater(limit, kLeastLimit))
                                           : Real(INFINITY);
}

// One team a row.
template <class Real, class Path, class Score = typename Path::Score>
__global__ void __launch_bounds__(kBlock, 2)
    select_within_kernel(Search search, double radius, Score* thresholds, CandidateLists lists) {
  if (team_in_grid() >= search.x.count) return;
  const int row = int(team_in_grid());
  const Vector x = vector_at(search.x, 0, row);
  EmbeddedRow embedded{NAN, NAN, embedding_factor<Real>(x, search.embedding.unit_rows)};

  Score threshold = NAN;
  bool can_have_pairs = is_finite_vector<Real>(x);
  if (can_have_pairs && is_finite(embedded.normalizer)) {
    if (!search.embedding.centres_rows) {
      embedded.centre_dot = TeamInOrder<Real>{x, Centring<Real>(search, 0).centre}.dot();
    }
    threshold = threshold_on<Real>(Path{}, search, row, embedded, radius);
  } else if (is_zero_vector<Real>(x)) {
    // It is as far from every code as from itself.
    visit_metric<Real>(search.question.metric, {x.dim, 1, 0}, [&](const auto& metric) {
      can_have_pairs = metric.distance(TeamInOrder<Real>{x, x}) <= radius;
    });
  }

  if (member() != 0) return;
  const bool overflows = can_have_pairs && threshold != threshold;
  thresholds[row] = threshold;
  lists.lengths[row] = overflows ? lists.capacity + 1 : 0;
  if (overflows) lists.overflow.add(search, 0, row);
}

}  // namespace

template <class Path>
void select_within(const Search& search, double radius, typename Path::Score* thresholds,
                   const CandidateLists& lists, void* stream) {
  auto kernel = select_within_kernel<typename Path::Score, Path>;
  if constexpr (std::is_same_v<Path, TensorPath>) {
    if (search.real() == Dtype::kFloat64) kernel = select_within_kernel<double, Path>;
  }
  launch(kernel, ceil_div(search.x.count, kBlockTeams), kBlock, 0, stream, search, radius,
         thresholds, lists);
}

#define VQCORE_COMPILE(Path)                                                                    \
  template void select_within<Path>(const Search&, double, Path::Score*, const CandidateLists&, \
                                    void*);
VQCORE_COMPILE(TensorPath)
VQCORE_COMPILE(PlainPath<float>)
VQCORE_COMPILE(PlainPath<double>)

}  // namespace vqcore::cuda
