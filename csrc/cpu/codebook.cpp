#include "cpu/codebook.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/bound.h"

namespace vqcore::cpu {
namespace {

// Codes that the frame is estimated from. Their mean is off by a sixth of the spread.
constexpr int64_t kFrameSample = 32;

// Past this, a dot product of bytes could overflow 32 bits.
constexpr int64_t kMaxNarrowDim = 1 << 15;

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
Codebook<Real>::Codebook(const Rows& codes, Runtime& runtime)
    : runtime_(runtime),
      centre_(round_up(codes.dim, kDimPadding)),
      codes_{static_cast<const Real*>(codes.data),
             codes.count,
             codes.dim,
             codes.row_stride,
             centre_.data(),
             1} {
  if (codes.dtype != kDtypeOf<Real>) {
    converted_ = Array<Real>(codes.count * codes.dim);
    for (int64_t i = 0; i < codes.count; ++i) {
      kernels<Real>().widen(codes.row(0, i), codes.dtype, codes.dim, &converted_[i * codes.dim]);
    }
    codes_.data = converted_.data();
    codes_.row_stride = codes.dim;
  }
  choose_frame();
  find_duplicates();
  pack(codes.dim <= kMaxNarrowDim ? kernels<Real>().narrow : kernels<Real>().wide, first_);
}

// Any frame gives the right answer; a good one gives it fast. The centre is the mean of a sample,
// less the codes so far out that they would drag it away from the rest.
template <class Real>
void Codebook<Real>::choose_frame() {
  const Kernels<Real>& kernel = kernels<Real>();
  const int64_t dim = codes_.dim, size = lesser(codes_.count, kFrameSample);
  std::fill(centre_.begin(), centre_.end(), Real(0));

  // Of three codes, take the one that has the others nearest: it is no outlier.
  const Real* sample[kFrameSample];
  for (int64_t i = 0; i < size; ++i) sample[i] = code(i * codes_.count / size);
  double typical = kNoLimit, distances[kFrameSample] = {};
  for (const Real* pivot : {sample[0], sample[size / 2], sample[size - 1]}) {
    double from_pivot[kFrameSample], sorted[kFrameSample];
    for (int64_t i = 0; i < size; ++i) {
      from_pivot[i] = sorted[i] = lesser(kNoLimit, kernel.reported_distance(sample[i], pivot, dim));
    }
    std::nth_element(sorted, sorted + size / 2, sorted + size);
    if (sorted[size / 2] < typical) {
      typical = sorted[size / 2];
      std::copy_n(from_pivot, size, distances);
    }
  }
  if (typical == kNoLimit) return;

  const auto is_near = [&](double distance) { return distance / 64 <= typical; };
  const double share = 1 / double(std::count_if(distances, distances + size, is_near));
  std::vector<double> mean(dim);
  for (int64_t i = 0; i < size; ++i) {
    if (is_near(distances[i])) kernel.accumulate(sample[i], nullptr, share, dim, mean.data());
  }
  std::copy(mean.begin(), mean.end(), centre_.begin());
  if (typical > 0) {
    const int limit = kMaxScaleExponent<Real>;
    codes_.zoom = std::ldexp(Real(1), std::clamp(-std::ilogb(typical) / 2, -limit, limit));
  }
}

template <class Real>
void Codebook<Real>::find_duplicates() {
  struct Slot {
    int64_t code = -1;
    uint32_t hash = 0;
  };
  int64_t slots = 1;
  while (slots < 2 * codes_.count) slots *= 2;
  std::vector<Slot> table(slots);
  const auto hash_of = kernels<Real>().hash;
  for (int64_t index = 0; index < codes_.count; ++index) {
    const uint32_t hash = hash_of(code(index), codes_.dim);
    for (int64_t at = hash;; ++at) {
      Slot& slot = table[at & (slots - 1)];
      if (slot.code < 0) {
        slot = {index, hash};
        break;
      }
      if (slot.hash == hash &&
          std::memcmp(code(slot.code), code(index), codes_.dim * sizeof(Real)) == 0) {
        duplicates_.push_back(index);
        break;
      }
    }
  }
}

template <class Real>
void Codebook<Real>::pack(const ScreenKernels<Real>& kernels, Packed& packed) {
  const int64_t padded = round_up(codes_.count, kCodePadding);
  packed.kernels = &kernels;
  packed.words = Array<uint32_t>(padded * kernels.words_per_row(codes_.dim));
  packed.units = Array<float>(padded);
  packed.half_squares = Array<float>(padded);
  Screen& screen = packed.screen;
  screen = {packed.words.data(), packed.units.data(), packed.half_squares.data(), {}};

  std::mutex merging;
  const int64_t size = task_size(60 + codes_.dim, kCodePadding);
  for_each_range(runtime_, padded, size, [&](int64_t begin, int64_t end) {
    const Extent extent = kernels.pack(codes_, screen, begin, end, screen_scratch(codes_.dim));
    const std::lock_guard lock(merging);
    screen.extent = {greater(screen.extent.norm, extent.norm),
                     greater(screen.extent.residual, extent.residual)};
  });
  for (int64_t index : duplicates_) screen.half_squares[index] = kNeverSettle;
}

template <class Real>
void Codebook<Real>::search(Query<Real>* queries, int count, Wanted wanted, Upcoming upcoming) {
  if constexpr (std::is_same_v<Real, float>) {
    if (!always_screens && duplicates_.empty() && are_few(codes_.count, codes_.dim)) {
      const uint64_t undecided = kernel_table().search_directly(
          codes_, queries, count, wanted, upcoming, screen_scratch(codes_.dim));
      if (undecided) search_undecided(queries, undecided, wanted);
      return;
    }
  }
  search_screened(queries, count, wanted, upcoming);
}

template <class Real>
void Codebook<Real>::search_undecided(Query<Real>* queries, uint64_t undecided, Wanted wanted) {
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
void Codebook<Real>::search_screened(Query<Real>* queries, int count, Wanted wanted,
                                     Upcoming upcoming) {
  // A duplicate is never settled, though it is the runner-up to its original.
  if (!duplicates_.empty()) wanted = Wanted::kNearest;
  const int64_t dim = codes_.dim, unlimited = std::numeric_limits<int64_t>::max();
  const auto run = [&](const Packed& packed, int64_t budget) {
    return packed.kernels->search[int(wanted)](codes_, packed.screen, queries, count, budget,
                                               upcoming, screen_scratch(dim));
  };
  const ScreenKernels<Real>& wide = kernels<Real>().wide;
  if (wide_blocks_left_.load(std::memory_order_relaxed) > 0) {
    --wide_blocks_left_;
  } else {
    // Settling this many codes takes about as long as the wide screen would add.
    const int64_t budget = count * (8 + codes_.count * dim / (8 * dim + 800));
    if (run(first_, first_.kernels->pack == wide.pack ? unlimited : budget)) return;
    wide_blocks_left_ = kWideBlocks;
  }
  std::call_once(wide_packed_, [&] { pack(wide, wide_); });
  run(wide_, unlimited);
}

template <class Real>
float Codebook<Real>::screen_reach(double distance) const {
  const double half = distance * reported_margin<Real>(codes_.dim) * codes_.zoom * codes_.zoom / 2;
  return float(lesser(0x1p125, half * (1 + 4 * kFloatRounding) + kUnderflowSlack));
}

template <class Real>
void Codebook<Real>::try_rows(const Trials<Real>& trials, int64_t begin, int64_t end,
                              double* gains) const {
  first_.kernels->try_rows(codes_, first_.screen, trials, begin, end, gains,
                           screen_scratch(codes_.dim));
}

template <class Real>
void Codebook<Real>::bound_rows(TableRow<Real>* rows, int count, double steps_per_length,
                                Upcoming upcoming) const {
  const float steps_per_unit = float(lesser(0x1p60, steps_per_length / codes_.zoom));
  first_.kernels->bound_rows(codes_, first_.screen, rows, count, steps_per_unit, upcoming,
                             screen_scratch(codes_.dim));
}

template class Codebook<float>;
template class Codebook<double>;

}  // namespace vqcore::cpu
