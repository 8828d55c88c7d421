// Two small matrix products and a softmax. See cpu/softmax/kernels.h for what each computes.
#pragma once

#include VQCORE_ISA_HEADER
#include "cpu/isa/stream.h"
#include "cpu/softmax/kernels.h"

namespace vqcore::cpu::VQCORE_ISA::softmax {

template <class Real>
constexpr int kWidth = sizeof(Floats) / sizeof(Real);

template <class Real>
using Reals = Vector<Real, kWidth<Real>>;

// Register tiles: 24 accumulators where there are 32 registers, and 12 where there are 16.
constexpr int kDotRows = kTileVectors == 4 ? 4 : 3, kDotWeights = kTileVectors == 4 ? 6 : 4;
constexpr int kSumRows = 6;

VQ_INLINE Floats add_product(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

VQ_INLINE Reals<double> add_product(Reals<double> sum, Reals<double> a, Reals<double> b) {
  return sum + a * b;
}

// Spreads a Lookahead over the `steps` of a kernel's inner loop.
class Fetcher {
 public:
  Fetcher(const Lookahead& ahead, int64_t steps)
      : next_(ahead.rows),
        last_(ahead.rows + ahead.count),
        row_bytes_(ahead.row_bytes),
        lines_(ceil_div(ahead.count * ceil_div(row_bytes_, kLine), greater<int64_t>(steps, 1))) {}

  VQ_INLINE void step() {
    for (int64_t line = 0; line < lines_; ++line, at_ += kLine) {
      if (at_ >= end_) {
        if (next_ == last_) return void(lines_ = 0);
        at_ = uintptr_t(*next_++);
        end_ = at_ + row_bytes_;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
    }
  }

 private:
  static constexpr int64_t kLine = 64;

  const void *const *next_, *const *last_;
  int64_t row_bytes_, lines_;
  uintptr_t at_ = 0, end_ = 0;
};

// A whole vector, or its first `count` lanes and zeros.
template <bool kWhole, class Real>
VQ_INLINE Reals<Real> load_lanes(const Real* from, int64_t count) {
  if constexpr (kWhole) {
    return load<Reals<Real>>(from);
  } else if constexpr (sizeof(Real) == 4) {
    return load_first(from, count);
  } else {
    Reals<Real> vector{};
    for (int64_t lane = 0; lane < count; ++lane) vector[lane] = from[lane];
    return vector;
  }
}

template <bool kWhole, class Real>
VQ_INLINE void store_lanes(Real* to, Reals<Real> vector, int64_t count) {
  __builtin_memcpy(to, &vector, kWhole ? sizeof(vector) : count * sizeof(Real));
}

template <bool kWhole, int kRows, class Real>
VQ_INLINE void dot_step(Reals<Real> (&sums)[kRows][kDotWeights], const Real* const* x,
                        const Real* const* weights, int64_t at, int64_t lanes) {
  Reals<Real> values[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) values[i] = load_lanes<kWhole>(x[i] + at, lanes);
#pragma GCC unroll 8
  for (int j = 0; j < kDotWeights; ++j) {
    const Reals<Real> weight = load_lanes<kWhole>(weights[j] + at, lanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) sums[i][j] = add_product(sums[i][j], values[i], weight);
  }
}

// Up to kRows rows against kDotWeights weights, of which `wanted` are stored.
template <int kRows, class Real>
VQ_INLINE void dot_tile(const Real* const* x, int64_t rows, const Real* const* weights,
                        int64_t wanted, int64_t dim, Real* out, int64_t stride, Fetcher& fetcher) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return dot_tile<kRows - 1>(x, rows, weights, wanted, dim, out, stride, fetcher);
  }
  Reals<Real> sums[kRows][kDotWeights] = {};
  const int64_t whole = dim - dim % kWidth<Real>;
  if (whole < dim) dot_step<false>(sums, x, weights, whole, dim - whole);
  for (int64_t at = 0; at < whole; at += kWidth<Real>) {
    fetcher.step();
    dot_step<true>(sums, x, weights, at, 0);
  }
#pragma GCC unroll 8
  for (int j = 0; j < kDotWeights; ++j) {
    if (j == wanted) break;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
      out[i * stride + j] = fold<Real, kWidth<Real>>(sums[i][j], kSum);
  }
}

// A few weights stay in the first cache while all the rows pass them.
template <class Real>
void dot_products(RowList<Real> x, RowList<Real> weights, int64_t dim, Real* out, int64_t stride,
                  const Lookahead& ahead) {
  const int64_t tiles = ceil_div(x.count, kDotRows) * ceil_div(weights.count, kDotWeights);
  Fetcher fetcher(ahead, tiles * (dim / kWidth<Real>));
  for (int64_t first = 0; first < weights.count; first += kDotWeights) {
    const Real* tile[kDotWeights];
    for (int j = 0; j < kDotWeights; ++j) {
      tile[j] = weights.rows[lesser(first + j, weights.count - 1)];
    }
    for (int64_t i = 0; i < x.count; i += kDotRows) {
      dot_tile<kDotRows>(x.rows + i, x.count - i, tile, weights.count - first, dim,
                         out + i * stride + first, stride, fetcher);
    }
  }
}

// Columns from `at` of kRows sums: kVectors whole vectors, or one of `lanes` lanes.
template <int kRows, int kVectors, bool kWhole, class Real>
VQ_INLINE void sum_tile(Coefficients<Real> coefficients, RowList<Real> terms, int64_t at,
                        int64_t lanes, Real* const* out, Output output, Fetcher& fetcher) {
  Reals<Real> sums[kRows][kVectors] = {};
  const Real* column = coefficients.data;
  for (int64_t j = 0; j < terms.count; ++j, column += coefficients.column_stride) {
    fetcher.step();
    const Real* row = terms.rows[j] + at;
    Reals<Real> term[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      term[v] = load_lanes<kWhole>(row + v * kWidth<Real>, lanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Reals<Real> factor = column[i * coefficients.row_stride] - Reals<Real>{};
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[i][v] = add_product(sums[i][v], factor, term[v]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    Real* row = out[i] + at;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Real* to = row + v * kWidth<Real>;
      if (output == Output::kAdd) sums[i][v] += load_lanes<kWhole>(to, lanes);
      if (kWhole && output == Output::kStream) {
        stream(to, Ints(sums[i][v]));
      } else {
        store_lanes<kWhole>(to, sums[i][v], lanes);
      }
    }
  }
}

// Up to kRows sums, from left to right.
template <int kRows, class Real>
VQ_INLINE void sum_rows(Coefficients<Real> coefficients, RowList<Real> terms, int64_t dim,
                        Real* const* out, int64_t count, Output output, Fetcher& fetcher) {
  if constexpr (kRows > 1) {
    if (count < kRows)
      return sum_rows<kRows - 1>(coefficients, terms, dim, out, count, output, fetcher);
  }
  int64_t at = 0;
  for (; at + kTileVectors * kWidth<Real> <= dim; at += kTileVectors * kWidth<Real>) {
    sum_tile<kRows, kTileVectors, true>(coefficients, terms, at, 0, out, output, fetcher);
  }
  for (; at + kWidth<Real> <= dim; at += kWidth<Real>) {
    sum_tile<kRows, 1, true>(coefficients, terms, at, 0, out, output, fetcher);
  }
  if (at < dim) sum_tile<kRows, 1, false>(coefficients, terms, at, dim - at, out, output, fetcher);
}

template <class Real>
void weighted_sums(Coefficients<Real> coefficients, RowList<Real> terms, int64_t dim,
                   Real* const* out, int64_t count, Output output, const Lookahead& ahead) {
  const int64_t tiles = ceil_div(count, kSumRows) * ceil_div(dim, kTileVectors * kWidth<Real>);
  Fetcher fetcher(ahead, tiles * terms.count);
  for (int64_t i = 0; i < count; i += kSumRows) {
    sum_rows<kSumRows>(coefficients, terms, dim, out + i, count - i, output, fetcher);
    coefficients.data += kSumRows * coefficients.row_stride;
  }
  if (output == Output::kStream) finish_streams();
}

// For x <= 0, to about one unit in the last place, and exactly 1 at 0. It gives 0 below e^-60, so
// that the products made from it stay clear of subnormal numbers, which are slow.
VQ_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0x1.63p-1f, kLn2Low = -2.12194440e-4f;
  const Floats shifted = x * kLog2E + kRounder, power = shifted - kRounder;
  const Floats rest = x - power * kLn2High - power * kLn2Low;
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = splat(1 / 5040.f);
  for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  const Floats two_to_power = Floats((Vector<uint32_t>(shifted) + 127) << 23);
  return x < -60.f ? Floats{} : series * two_to_power;
}

VQ_INLINE Reals<double> exponential(Reals<double> x) {
  for (int lane = 0; lane < kWidth<double>; ++lane) x[lane] = __builtin_exp(x[lane]);
  return x;
}

// The last count % width logits, then minus infinity.
template <class Real>
VQ_INLINE Reals<Real> load_tail(const Real* logits, int64_t count) {
  const int64_t lanes = count % kWidth<Real>;
  Reals<Real> numbers;
  for (int lane = 0; lane < kWidth<Real>; ++lane) numbers[lane] = Real(lane);
  const Reals<Real> lowest = Real(-__builtin_inff()) - Reals<Real>{};
  return numbers < Real(lanes) ? load_lanes<false>(logits + count - lanes, lanes) : lowest;
}

template <class Real>
Normalizer<Real> normalizer(const Real* logits, int64_t count) {
  const Reals<Real> tail = load_tail(logits, count);
  Reals<Real> peaks = tail;
  for (int64_t at = 0; at + kWidth<Real> <= count; at += kWidth<Real>) {
    peaks = kMax(peaks, load<Reals<Real>>(logits + at));
  }
  const Real peak = fold<Real, kWidth<Real>>(peaks, kMax);
  Reals<Real> sums = exponential(tail - peak);
  for (int64_t at = 0; at + kWidth<Real> <= count; at += kWidth<Real>) {
    sums += exponential(load<Reals<Real>>(logits + at) - peak);
  }
  return {peak, Real(__builtin_log(fold<Real, kWidth<Real>>(sums, kSum)))};
}

template <class Real>
void to_probabilities(Real* logits, int64_t count, Normalizer<Real> normalizer, Real scale) {
  const auto scaled = [=](Reals<Real> values) {
    return scale * exponential(values - normalizer.peak - normalizer.log_sum);
  };
  int64_t at = 0;
  for (; at + kWidth<Real> <= count; at += kWidth<Real>) {
    store(logits + at, scaled(load<Reals<Real>>(logits + at)));
  }
  store_lanes<false>(logits + at, scaled(load_tail(logits, count)), count - at);
}

template <class Real>
constexpr SoftmaxKernels<Real> kKernels{dot_products<Real>, weighted_sums<Real>, normalizer<Real>,
                                        to_probabilities<Real>};

}  // namespace vqcore::cpu::VQCORE_ISA::softmax
