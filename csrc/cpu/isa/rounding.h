// Rounds vectors to a screen's format, and measures what that loses.
#pragma once

#include <type_traits>

#include "common/bound.h"
#include "cpu/kernels.h"
#include VQCORE_ISA_HEADER

namespace vqcore::cpu::VQCORE_ISA {

struct WideFormat {
  using Element = float;
  using Sum = float;

  static constexpr int kCodeOffset = 0;

  static VQ_INLINE float levels(int64_t) { return 1; }
  static VQ_INLINE Floats round(Floats values) { return values; }
  static VQ_INLINE Floats dot(Floats sums, Floats codes, Floats row) {
    return multiply_add(codes, row, sums);
  }
};

template <class Format>
VQ_INLINE int64_t words_per_row(int64_t dim) {
  return ceil_div(dim * int64_t(sizeof(typename Format::Element)), 4);
}

// Words from one rounded vector to the next in scratch memory.
template <class Format>
VQ_INLINE int64_t word_stride(int64_t dim) {
  return words_per_row<Format>(round_up(dim, kDimPadding));
}

// What rounding found, with a lane for each vector. Norms and residuals are upper bounds, in the
// vector's own unit. One that is too large or not finite is not screened: it has zeros throughout.
struct Rounded {
  Floats unit, norm, residual;
  Floats least_square, most_square;  // bounds on the squared norm in the frame
  Ints element_sum;                  // for the integer formats
};

// Relative error of a squared norm that round_vectors measures, and of adding it to a score.
VQ_INLINE float square_error(int64_t dim) { return sum_error(dim / kLanes + 16); }

// Calls visit(i, part) with the vector as the frame sees it, from element i on, padded with zeros.
template <class Real, class Visit>
VQ_INLINE void for_each_part(const Real* vector, const Real* centre, Real zoom, int64_t dim,
                             Visit visit) {
  using Reals = Vector<Real>;
  int64_t i = 0;
  for (; i + kLanes <= dim; i += kLanes) {
    Reals part, middle;
    __builtin_memcpy(&part, vector + i, sizeof(part));
    __builtin_memcpy(&middle, centre + i, sizeof(middle));
    visit(i, __builtin_convertvector((part - middle) * zoom, Floats));
  }
  if (i == dim) return;
  if constexpr (std::is_same_v<Real, float>) {
    visit(i, (load_first(vector + i, dim - i) - load<Floats>(centre + i)) * zoom);
  } else {
    Floats part{};
    for (int64_t j = i; j < dim; ++j) part[j - i] = float((vector[j] - centre[j]) * zoom);
    visit(i, part);
  }
}

// Scales each of up to kLanes vectors so that its peak fills the format, and rounds it into
// `words`. Taken together, they share the sums across lanes, the division and the square roots.
template <class Format, int kOffset, class Real, class VectorAt>
VQ_INLINE Rounded round_vectors(const Codes<Real>& codes, int count, VectorAt vector_at,
                                uint32_t* words) {
  using Element = typename Format::Element;
  using Sum = typename Format::Sum;
  const int64_t dim = codes.dim, stride = word_stride<Format>(dim);
  const Real *centre = codes.centre, zoom = codes.zoom;

  Floats peaks[kLanes];
  for (int r = 0; r < kLanes; ++r) {
    Floats peak = splat(0x1p-60f);
    const auto widen = [&](int64_t, Floats part) { peak = maximum(magnitude(part), peak); };
    if (r < count) for_each_part(vector_at(r), centre, zoom, dim, widen);
    peaks[r] = peak;
  }
  const Floats scales = Format::levels(dim) / fold_each(peaks, kMax);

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
    if (r < count) for_each_part(vector_at(r), centre, zoom, dim, round);
    squares[r] = square, residuals[r] = residual, sums[r] = sum;
  }

  const float error = square_error(dim);
  const Floats unit = 1 / scales, scaled_square = fold_each(squares, kSum);
  const Floats square = scaled_square * unit * unit;
  const Ints screened = (square <= kMaxScreenedSquare) & (lane_numbers() < count);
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

template <class Real>
VQ_INLINE bool is_finite(const Real* vector, int64_t dim) {
  bool finite = true;
  for (int64_t i = 0; i < dim; ++i) finite &= vector[i] - vector[i] == 0;
  return finite;
}

}  // namespace vqcore::cpu::VQCORE_ISA
