// Embeds vectors, rounds them to a format, and measures what that loses.
#pragma once

#include <type_traits>

#include "cpu/isa/sweep.h"

namespace vqcore::cpu::VQCORE_ISA {

// Each is added to every element of a row, or of a code. A vector's peak is scaled to its levels.
template <class Format, bool kIsCode>
struct Side {
  static constexpr int kOffset = kIsCode ? Format::kCodeOffset : Format::kRowOffset;
  static constexpr float kLevels = kIsCode ? Format::kCodeLevels : Format::kRowLevels;
};

// A 32-bit word holds one element, two or four.
template <class Format>
VQ_INLINE int64_t row_words(int64_t dim) {
  return round_up(ceil_div(dim * int64_t(sizeof(typename Format::Element)), 4),
                  Format::kWordPadding);
}

// Words from one rounded vector to the next in scratch memory.
template <class Format>
VQ_INLINE int64_t word_stride(int64_t dim) {
  return row_words<Format>(round_up(dim, kDimPadding));
}

// Up to kLanes vectors, each to become (vector * normalizer - centre) * scale.
template <class Real>
struct Vectors {
  const Real* const* vectors;
  const Real* normalizers;  // 0 for a vector that is not to be screened
  int count;
  int64_t dim;
  const Real* centre;
  Real scale;

  // Calls visit(i, part) with vector r as embedded, from element i on, padded with zeros.
  template <class Visit>
  VQ_INLINE void for_each_part(int r, Visit visit) const {
    const Real *vector = vectors[r], normalizer = normalizers[r];
    const auto embedded = [&](int64_t i, Floats part) {
      return multiply_add(part, splat(float(normalizer)), -load<Floats>(centre + i)) * float(scale);
    };
    int64_t i = 0;
    if constexpr (std::is_same_v<Real, float>) {
      for (; i + kLanes <= dim; i += kLanes) visit(i, embedded(i, load<Floats>(vector + i)));
      if (i < dim) visit(i, embedded(i, load_first(vector + i, dim - i)));
    } else {
      for (; i + kLanes <= dim; i += kLanes) {
        Vector<double> part, middle;
        __builtin_memcpy(&part, vector + i, sizeof(part));
        __builtin_memcpy(&middle, centre + i, sizeof(middle));
        visit(i, __builtin_convertvector((part * normalizer - middle) * scale, Floats));
      }
      if (i == dim) return;
      Floats part{};
      for (int64_t j = i; j < dim; ++j) {
        part[j - i] = float((vector[j] * normalizer - centre[j]) * scale);
      }
      visit(i, part);
    }
  }
};

// What rounding found, with a lane for each vector. Norms and residuals are upper bounds, in the
// vector's own unit. One that is too large or not finite is not screened: it has zeros throughout.
struct Rounded {
  Floats unit, norm, residual;
  Floats least_square, most_square;  // bounds on the embedded vector's squared norm
  Ints element_sum;                  // for the integer formats
};

// A smaller vector is scaled as if this were its peak. Its unit stays normal, and two units'
// product underflows only where the scores are far under kUnderflowSlack.
constexpr float kLeastPeak = 0x1p-60f;

// Each lane becomes the sum of those that are in the same half of their word, once they are bytes.
template <int kStep = 1>
VQ_INLINE Floats sum_halves(Floats values) {
  if constexpr (kStep < kLanes) {
    const auto swapped = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Floats{values[kLane ^ kStep]...};
    };
    return sum_halves<kStep == 1 ? 4 : 2 * kStep>(
        values + swapped(std::make_integer_sequence<int, kLanes>()));
  } else {
    return values;
  }
}

// Its largest lane is what vector r must be divided by to fit the format, times the levels.
template <class Format, bool kIsCode, class Real>
VQ_INLINE Floats peak_of(const Vectors<Real>& given, int r) {
  constexpr int64_t kRun = 4 * Format::kRunWords;
  Floats peak = splat(kLeastPeak), squares{}, longest{};
  given.for_each_part(r, [&](int64_t i, Floats part) {
    peak = maximum(magnitude(part), peak);
    if constexpr (kRun > 0) {
      squares = multiply_add(part, part, squares);
      if ((i + kLanes) % kRun != 0 && i + kLanes < given.dim) return;
      longest = maximum(sum_halves(squares), longest);
      squares = Floats{};
    }
  });
  if constexpr (kRun == 0) return peak;
  // The floor covers squares that underflow, and the factor rough_root's error.
  constexpr float kFactor = Side<Format, kIsCode>::kLevels / Format::kRunNorm * (1 + 0x1p-10f);
  return maximum(rough_root(longest + kLeastPeak * kLeastPeak) * kFactor, peak);
}

// Scales each vector so that its peak fills the format, and rounds it into `words`. Taken together,
// they share the sums across lanes, the division and the square roots.
template <class Format, bool kIsCode, class Real>
VQ_INLINE Rounded round_vectors(const Vectors<Real> given, uint32_t* words) {
  using Element = typename Format::Element;
  using Sum = typename Format::Sum;
  constexpr int kOffset = Side<Format, kIsCode>::kOffset;
  const int64_t dim = given.dim, stride = word_stride<Format>(dim);

  Floats peaks[kLanes];
  alignas(64) int32_t is_present[kLanes];
  for (int r = 0; r < kLanes; ++r) {
    peaks[r] = r < given.count ? peak_of<Format, kIsCode>(given, r) : splat(kLeastPeak);
    is_present[r] = -(r < given.count && given.normalizers[r] != 0);
  }
  const Floats scales = Side<Format, kIsCode>::kLevels / fold_each(peaks, kMax);

  Floats squares[kLanes], residuals[kLanes];
  Vector<uint32_t> sums[kLanes];  // they may wrap: a NaN rounds to the least integer
  for (int r = 0; r < kLanes; ++r) {
    Floats square{}, residual{};
    Vector<uint32_t> sum{};
    const auto round = [&, scale = splat(scales[r])](int64_t i, Floats part) {
      const Floats scaled = part * scale;
      const Vector<Sum> rounded = Format::round(scaled);
      const Floats lost = scaled - to_floats(rounded);
      square = multiply_add(scaled, scaled, square);
      residual = multiply_add(lost, lost, residual);
      sum += Vector<uint32_t>(rounded);
      store(reinterpret_cast<Element*>(words + r * stride) + i,
            __builtin_convertvector(rounded + Sum(kOffset), Vector<Element>));
    };
    if constexpr (constexpr int kPadding = Format::kWordPadding; kPadding > 1) {
      store(words + r * stride + row_words<Format>(dim) - kPadding, Vector<uint32_t, kPadding>{});
    }
    if (r < given.count) given.for_each_part(r, round);
    squares[r] = square, residuals[r] = residual, sums[r] = sum;
  }

  const float error = square_error(dim);
  const Floats unit = 1 / scales, scaled_square = fold_each(squares, kSum);
  const Floats square = scaled_square * unit * unit;
  const Ints screened = (square <= kMaxScreenedSquare) & load<Ints>(is_present);
  for (uint64_t left = lanes_at_most(-to_floats(screened), Floats{}); left; left &= left - 1) {
    __builtin_memset(words + __builtin_ctzll(left) * stride, kOffset, size_t(stride) * 4);
  }
  const auto kept = [&](auto values) { return decltype(values)(Ints(values) & screened); };
  return {kept(unit),
          kept(square_root(scaled_square) * (1 + error)),
          kept(square_root(fold_each(residuals, kSum)) * (1 + error)),
          kept(square * (1 - error)),
          kept(square * (1 + error)),
          kept(Ints(fold_each(sums, kSum)))};
}

template <class Format, class Real>
void round_rows(const Screen<Real>& screen, RowBlock<Real>& block) {
  using Sum = typename Format::Sum;
  constexpr bool kExactSums = std::is_integral_v<Sum>;
  const int64_t dim = screen.codes.dim;
  const bool centres = screen.embedding.centres_rows;
  for (int first = 0; first < round_up(block.count, kTileRows); first += kLanes) {
    const Rounded rows = round_vectors<Format, false, Real>(
        {block.rows + first, block.normalizer + first, block.count - first, dim,
         centres ? screen.centre : screen.origin, centres ? Real(screen.transform.scale) : 1},
        block.scratch.words + first * word_stride<Format>(dim));
    // A float32 sum rounds once for each element, its product and its start.
    const Floats errors =
        product_error(rows.norm, rows.residual, screen.bounds.norm, screen.bounds.residual,
                      kExactSums ? 0 : sum_error(dim + 2));
    const Vector<Sum> bounds = __builtin_convertvector(errors, Vector<Sum>) + Sum(kExactSums);
    store(block.unit + first, rows.unit);
    store(block.least_square + first, rows.least_square);
    store(block.most_square + first, rows.most_square);
    store(block.error + first, to_floats(bounds));
    const Ints offsets = Format::kCodeOffset * rows.element_sum;
    store(block.start + first, bounds - __builtin_convertvector(offsets, Vector<Sum>));
  }
}

}  // namespace vqcore::cpu::VQCORE_ISA
