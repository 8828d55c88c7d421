#include "cpu/index.h"

#include <bit>
#include <limits>

namespace vqcore::cpu {
namespace {

// Blocks that go straight to the wide screen after one has needed it.
constexpr int kWideBlocks = 32;

// Past this, the direct search's rounding leaves many rows undecided.
constexpr int64_t kMaxDirectDim = 1024;

// Whether the direct search is quicker than the screen: fitted to timings on all instruction sets.
bool are_few(int64_t codes, int64_t dim) {
  const int64_t steps = round_up(codes, kDirectTile) * (dim + 3) / kernel_table().lanes;
  return codes <= kMaxDirectCodes && dim <= kMaxDirectDim && steps <= 160 + dim / 2;
}

}  // namespace

template <class Real>
Index<Real>::Index(const Rows& codes, Runtime& runtime)
    : runtime_(runtime),
      codes_{static_cast<const Real*>(codes.data), codes.count, codes.dim, codes.row_stride} {
  if (codes.dtype != kDtypeOf<Real>) {
    converted_ = Array<Real>(codes.count * codes.dim);
    for (int64_t i = 0; i < codes.count; ++i) {
      kernels<Real>().widen(codes.row(0, i), codes.dtype, codes.dim, &converted_[i * codes.dim]);
    }
    codes_.data = converted_.data();
    codes_.row_stride = codes.dim;
  }
  first_.emplace(codes_, metric_, PackedCodes<Real>::first_product(codes.dim), runtime);
}

template <class Real>
void Index<Real>::search(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming) {
  if constexpr (std::is_same_v<Real, float>) {
    if (!always_screens && !first_->has_copies() && are_few(codes_.count, codes_.dim)) {
      const uint64_t undecided =
          kernel_table().search_directly(codes_, queries, count, wanted == Wanted::kRunnerUpToo,
                                         upcoming, screen_scratch(codes_.dim));
      if (undecided) search_undecided(queries, undecided, wanted);
      return;
    }
  }
  search_screened(queries, count, wanted, upcoming);
}

template <class Real>
void Index<Real>::search_undecided(Query<Real>* queries, uint64_t undecided, Wanted wanted) {
  Query<Real> gathered[kBlockRows];
  int count = 0;
  for (uint64_t left = undecided; left; left &= left - 1) {
    gathered[count++] = queries[std::countr_zero(left)];
  }
  search_screened(gathered, count, wanted, {});
  for (const Query<Real>* next = gathered; undecided; undecided &= undecided - 1) {
    queries[std::countr_zero(undecided)] = *next++;
  }
}

template <class Real>
void Index<Real>::search_screened(Query<Real>* queries, int count, Wanted wanted,
                                  Upcoming upcoming) {
  // A copy is never refined, though it is the runner-up to its original.
  const Collectors<Real>& collectors = kernels<Real>().collectors;
  const auto collector = wanted == Wanted::kRunnerUpToo && !first_->has_copies()
                             ? collectors.best_and_runner_up
                             : collectors.best[int(metric_)];
  const int64_t dim = codes_.dim, unlimited = std::numeric_limits<int64_t>::max();
  const auto run = [&](const PackedCodes<Real>& packed, int64_t budget) {
    return collector({packed.screen(), 0, codes_.count, count, upcoming, screen_scratch(dim)},
                     queries, budget);
  };
  const TileProduct<Real>& wide = kernels<Real>().products.wide;
  if (wide_blocks_left_.load(std::memory_order_relaxed) > 0) {
    --wide_blocks_left_;
  } else {
    // Refining this many codes takes about as long as the wide screen would add.
    const int64_t budget = count * (8 + codes_.count * dim / (8 * dim + 800));
    if (run(*first_, first_->screen().product->pack == wide.pack ? unlimited : budget)) return;
    wide_blocks_left_ = kWideBlocks;
  }
  std::call_once(wide_packed_, [&] { wide_.emplace(codes_, metric_, wide, runtime_); });
  run(*wide_, unlimited);
}

// Half the embedded distance. Four roundings cover its own and the sum that it is compared with.
template <class Real>
float Index<Real>::screen_radius(double distance) const {
  const double half = distance * reported_margin<Real>(codes_.dim) * scale() * scale() / 2;
  return float(
      lesser<double>(kOpenThreshold / 2, half * (1 + 4 * kFloatRounding) + kUnderflowSlack));
}

template <class Real>
void Index<Real>::try_rows(const Trials<Real>& trials, int64_t begin, int64_t end,
                           double* gains) const {
  kernels<Real>().collectors.try_rows(
      {first_->screen(), begin, end, trials.count, {}, screen_scratch(codes_.dim)}, trials, gains);
}

// Fewer steps only weaken the bounds, and the cap keeps their product with a length finite.
template <class Real>
void Index<Real>::bound_rows(TableRow<Real>* rows, int count, double steps_per_length,
                             Upcoming upcoming) const {
  kernels<Real>().collectors.bound_rows(
      {first_->screen(), 0, codes_.count, count, upcoming, screen_scratch(codes_.dim)}, rows,
      float(lesser(0x1p60, steps_per_length / scale())));
}

template class Index<float>;
template class Index<double>;

}  // namespace vqcore::cpu
