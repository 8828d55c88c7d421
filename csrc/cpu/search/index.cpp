#include "cpu/search/index.h"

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

// Up to this many rows, reading the codes as they are is quicker than packing them.
int64_t most_unpacked_rows() { return 8 + kernel_table().lanes; }

// What handing work to threads that are awake costs, and merging what they find.
constexpr int64_t kSplitCycles = 8'000;

}  // namespace

template <class Real>
Index<Real>::Index(const Codebook& codebook, int64_t problem, int64_t rows, Runtime& runtime)
    : runtime_(runtime), metric_(codebook.metric) {
  Rows codes = codebook.codes.problem(problem);
  if (codes.dtype != kDtypeOf<Real>) {
    converted_ = Array<Real>(codes.count * codes.dim);
    for_each_range(runtime, codes.count, task_size(codes.dim / 2), [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        kernels<Real>().widen(codes.row(0, i), codes.dtype, codes.dim, &converted_[i * codes.dim]);
      }
    });
    codes = rows_of(converted_.data(), codes.count, codes.dim);
  }
  codes_ = codes_of<Real>(codes);
  if (codebook.packed) {
    const int64_t offset = problem * PackedCodes<Real>::bytes(codes.count, codes.dim);
    first_ = PackedCodes<Real>::load(codes_, metric_,
                                     static_cast<const char*>(codebook.packed) + offset);
  }
  if (!first_ && (rows > most_unpacked_rows() || always_screens)) {
    first_.emplace(codes_, metric_, PackedCodes<Real>::first_product(codes.dim), runtime);
  }
  suits_tree_ = metric_ == MetricKind::kEuclidean && !always_screens &&
                CodeTree::suits(rows, codes.count, codes.dim);
}

template <class Real>
const CodeTree* Index<Real>::tree_for(Wanted wanted) {
  if constexpr (std::is_same_v<Real, float>) {
    if (!suits_tree_ || wanted.k > 1) return nullptr;
    std::call_once(tree_built_, [&] { tree_.emplace(first_->screen(), runtime_); });
    if (tree_->is_usable()) return &*tree_;
  }
  return nullptr;
}

// With too few blocks of rows to share out, the threads share the codes of each block instead.
template <class Real>
int Index<Real>::choose_parts(const Rows& x, int64_t k) const {
  // A row or two take as long as reading the codes, which is about what four rows multiply.
  const int64_t block = std::clamp<int64_t>(x.count, 4, kBlockRows);
  const int64_t parts = lesser<int64_t>(runtime_.threads(), block * screen_cycles() / kSplitCycles);
  if (parts < 2 || x.count > kBlockRows * runtime_.threads() * 4) return 1;
  const int64_t size = task_rows(x), rows = greater(x.count, block);
  const int64_t longest_share =
      lesser(rows, ceil_div(ceil_div(rows, size), runtime_.threads()) * size);
  const int64_t by_rows = longest_share * (row_cycles(k) + screen_cycles());
  const int64_t by_codes = rows * (row_cycles(k) + screen_cycles() / parts) +
                           ceil_div(rows, kBlockRows) * kSplitCycles / 2;
  return by_codes < by_rows ? int(parts) : 1;
}

template <class Real>
void Index<Real>::search(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming) {
  if constexpr (std::is_same_v<Real, float>) {
    if (const CodeTree* tree = tree_for(wanted)) {
      const uint64_t undecided = kernel_table().search_tree(
          tree->boxes(), queries, count, wanted.runner_up && !first_->has_copies());
      if (undecided) search_undecided(queries, undecided, wanted);
      return;
    }
    if (metric_ == MetricKind::kEuclidean && wanted.k == 1 && !always_screens &&
        !(first_ && first_->has_copies()) && are_few(codes_.count, codes_.dim)) {
      const uint64_t undecided = kernel_table().search_directly(
          codes_, queries, count, wanted.runner_up, upcoming, screen_scratch(codes_.dim));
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
bool Index<Real>::search_unpacked(Query<Real>* queries, int count, Wanted wanted) {
  const std::vector<Real> origin(round_up(codes_.dim, kDimPadding));
  Screen<Real> screen{};
  screen.product = &kernels<Real>().products.unpacked;
  screen.codes = codes_;
  screen.metric = metric_;
  screen.embedding = embedding_of(metric_);
  screen.transform = {codes_.dim, 1, 0};
  screen.centre = screen.origin = origin.data();
  screen.bounds = screen.product->pack(screen, 0, 0, nullptr);
  // Refining half of the codes takes about as long as packing them all.
  return collect(screen, queries, count, wanted, 8 * count + codes_.count / 2, {}, runtime_);
}

template <class Real>
void Index<Real>::search_screened(Query<Real>* queries, int count, Wanted wanted,
                                  Upcoming upcoming) {
  const int64_t dim = codes_.dim, unlimited = std::numeric_limits<int64_t>::max();
  if (!first_) {
    if (search_unpacked(queries, count, wanted)) return;
    first_.emplace(codes_, metric_, PackedCodes<Real>::first_product(dim), runtime_);
  }

  // A copy is never refined, though it is the runner-up to its original.
  wanted.runner_up &= !first_->has_copies();
  const auto run = [&](const PackedCodes<Real>& packed, int64_t budget) {
    if (!collect(packed.screen(), queries, count, wanted, budget, upcoming, runtime_)) return false;
    for (int r = 0; r < count && wanted.k > 1 && packed.has_copies(); ++r) {
      Query<Real>& query = queries[r];
      query.found = insert_copies(packed.next_copy(), query.neighbours, query.found, wanted.k);
    }
    return true;
  };
  const TileProduct<Real>& wide = kernels<Real>().products.wide;
  if (wide_blocks_left_.load(std::memory_order_relaxed) > 0) {
    --wide_blocks_left_;
  } else {
    // Refining this many codes takes about as long as the wide screen would add. A short block is
    // the last or the only one, and must pay for packing it too.
    const int64_t budget = count * (8 + codes_.count * dim / (8 * dim + 800)) +
                           (count < kBlockRows ? codes_.count / 2 : 0);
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
