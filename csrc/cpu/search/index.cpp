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

// Codes that are stored in another type are widened as they are read. It is quicker to do so once
// if most will be read often, as a quantizer's are, or if the tree or the direct search needs it.
bool suits_widening(int64_t rows, int64_t codes, int64_t dim) {
  constexpr int64_t kMostElements = 1 << 22;
  return codes * dim <= kMostElements &&
         (codes <= rows || CodeTree::suits(rows, codes, dim) || are_few(codes, dim));
}

// What handing work to threads that are awake costs, and merging what they find.
constexpr int64_t kSplitCycles = 8'000;

}  // namespace

template <class Real>
Index<Real>::Index(const Database& database, int64_t problem, MetricKind metric, int64_t rows,
                   Runtime& runtime)
    : runtime_(runtime), codes_(database.codes.problem(problem)) {
  const int64_t count = codes_.count, dim = codes_.dim;
  if (codes_.dtype != kDtypeOf<Real> && suits_widening(rows, count, dim)) {
    widened_ = Array<Real>(count * dim);
    for_each_range(runtime, count, task_size(dim / 2), [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        kernels<Real>().widen(codes_.row(0, i), codes_.dtype, dim, &widened_[i * dim]);
      }
    });
    codes_ = rows_of(widened_.data(), count, dim);
  }
  if (database.packed) {
    const int64_t offset = problem * PackedCodes<Real>::bytes(count, dim);
    first_ =
        PackedCodes<Real>::load(codes_, metric, static_cast<const char*>(database.packed) + offset);
  }
  if (!first_ && (rows > most_unpacked_rows() || always_screens)) {
    first_.emplace(codes_, metric, PackedCodes<Real>::first_product(dim), runtime);
  }
  may_skip_screen_ =
      metric == MetricKind::kEuclidean && codes_.dtype == Dtype::kFloat32 && !always_screens;
  suits_tree_ = may_skip_screen_ && CodeTree::suits(rows, count, dim);
}

template <class Real>
const CodeTree* Index<Real>::tree_for(const Question& question) {
  if constexpr (std::is_same_v<Real, float>) {
    if (!suits_tree_ || question.k > 1) return nullptr;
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
void Index<Real>::search(const Question& question, Answer<Real>* answers, int count, int parts,
                         Upcoming upcoming) {
  if constexpr (std::is_same_v<Real, float>) {
    if (const CodeTree* tree = tree_for(question)) {
      const uint64_t undecided = kernel_table().search_tree(
          tree->boxes(), answers, count, question.bounds_runner_up && !first_->has_copies());
      if (undecided) search_undecided(question, answers, undecided, parts);
      return;
    }
    if (may_skip_screen_ && question.k == 1 && !(first_ && first_->has_copies()) &&
        are_few(codes_.count, codes_.dim)) {
      const uint64_t undecided = kernel_table().search_directly(
          codes_of<float>(codes_), answers, count, question.bounds_runner_up, upcoming,
          scratch_for<Real>(codes_));
      if (undecided) search_undecided(question, answers, undecided, parts);
      return;
    }
  }
  search_screened(question, answers, count, parts, upcoming);
}

template <class Real>
void Index<Real>::search_undecided(const Question& question, Answer<Real>* answers,
                                   uint64_t undecided, int parts) {
  Answer<Real> gathered[kBlockRows];
  int count = 0;
  for (uint64_t left = undecided; left; left &= left - 1) {
    gathered[count++] = answers[std::countr_zero(left)];
  }
  search_screened(question, gathered, count, parts, {});
  for (const Answer<Real>* next = gathered; undecided; undecided &= undecided - 1) {
    answers[std::countr_zero(undecided)] = *next++;
  }
}

template <class Real>
bool Index<Real>::search_unpacked(const Question& question, Answer<Real>* answers, int count,
                                  int parts) {
  const std::vector<Real> origin(round_up(codes_.dim, kDimPadding));
  Screen<Real> screen{};
  screen.product = &kernels<Real>().products.unpacked;
  screen.codes = codes_;
  screen.metric = question.metric;
  screen.embedding = embedding_of(question.metric);
  screen.transform = {codes_.dim, 1, 0};
  screen.centre = screen.origin = origin.data();
  screen.bounds = screen.product->pack(screen, 0, 0, {});
  // Refining half of the codes takes about as long as packing them all.
  return collect(screen, question, answers, count, parts, 8 * count + codes_.count / 2, {},
                 runtime_);
}

template <class Real>
void Index<Real>::search_screened(Question question, Answer<Real>* answers, int count, int parts,
                                  Upcoming upcoming) {
  const int64_t dim = codes_.dim, unlimited = std::numeric_limits<int64_t>::max();
  if (!first_) {
    if (search_unpacked(question, answers, count, parts)) return;
    first_.emplace(codes_, question.metric, PackedCodes<Real>::first_product(dim), runtime_);
  }

  // A copy is never refined, though it is the runner-up to its original.
  question.bounds_runner_up &= !first_->has_copies();
  const auto run = [&](const PackedCodes<Real>& packed, int64_t budget) {
    if (!collect(packed.screen(), question, answers, count, parts, budget, upcoming, runtime_))
      return false;
    for (int r = 0; r < count && question.k > 1 && packed.has_copies(); ++r) {
      Answer<Real>& answer = answers[r];
      answer.found = insert_copies(packed.next_copy(), answer.neighbours, answer.found, question.k);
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
  std::call_once(wide_packed_, [&] { wide_.emplace(codes_, question.metric, wide, runtime_); });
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
      {first_->screen(), begin, end, trials.count, {}, scratch_for<Real>(codes_)}, trials, gains);
}

// Fewer steps only weaken the bounds, and the cap keeps their product with a length finite.
template <class Real>
void Index<Real>::bound_rows(TableRow<Real>* rows, int count, double steps_per_length,
                             Upcoming upcoming) const {
  kernels<Real>().collectors.bound_rows(
      {first_->screen(), 0, codes_.count, count, upcoming, scratch_for<Real>(codes_)}, rows,
      float(lesser(0x1p60, steps_per_length / scale())));
}

template class Index<float>;
template class Index<double>;

}  // namespace vqcore::cpu
