// The screen: multiplies rounded rows and codes into a lower bound on each code's score.
// docs/exactness.md explains why it is one.
#pragma once

#include "cpu/isa/rounding.h"

namespace vqcore::cpu::VQCORE_ISA {

constexpr int kTileRows = 6;
constexpr int kTileCodes = kTileVectors * kLanes;
static_assert(kBlockRows % kTileRows == 0 && kBlockRows % kLanes == 0);
static_assert(kCodePadding % kTileCodes == 0);

// A block of rows, rounded into scratch memory and padded with zero rows to whole tiles.
template <class Format>
struct RowBlock {
  using Sum = typename Format::Sum;

  // As in Rounded.
  alignas(64) float unit[kBlockRows], least_square[kBlockRows], most_square[kBlockRows];

  // Bounds the error of a row's product with any code, in the two vectors' units. Starting the sums
  // from it makes every score a lower bound at no cost.
  alignas(64) float error[kBlockRows];
  alignas(64) Sum start[kBlockRows];

  uint32_t* words;
  int64_t dim;

  template <class Real, class RowAt>
  VQ_INLINE RowBlock(const Codes<Real>& codes, Extent extent, int count, RowAt row_at,
                     void* scratch)
      : words(static_cast<uint32_t*>(scratch)), dim(codes.dim) {
    constexpr bool kExactSums = std::is_integral_v<Sum>;
    for (int first = 0; first < round_up(count, kTileRows); first += kLanes) {
      const Rounded rows = round_vectors<Format, 0>(
          codes, count - first, [&](int r) { return row_at(first + r); },
          words + first * word_stride<Format>(dim));
      const Floats errors = product_error(rows.norm, rows.residual, extent.norm, extent.residual,
                                          kExactSums ? 0 : sum_error(dim + 2));
      const Vector<Sum> bounds = __builtin_convertvector(errors, Vector<Sum>) + Sum(kExactSums);
      store(unit + first, rows.unit);
      store(least_square + first, rows.least_square);
      store(most_square + first, rows.most_square);
      store(error + first, to_floats(bounds));
      const Ints offsets = Format::kCodeOffset * rows.element_sum;
      store(start + first, bounds - __builtin_convertvector(offsets, Vector<Sum>));
    }
  }

  VQ_INLINE bool is_screened(int row) const { return unit[row] > 0; }
};

// Codes scored before any is settled. Six rows of scores then stay in the L1 cache.
constexpr int kChunkCodes = 512;

// Fewer for long rows, so that the chunk stays in the L2 cache.
template <class Format>
VQ_INLINE int64_t chunk_codes(int64_t dim) {
  const int64_t fitting = (256 << 10) / (4 * words_per_row<Format>(dim));
  return lesser<int64_t>(round_up(fitting + 1, kCodePadding), kChunkCodes);
}

struct TileScores {
  // The padding keeps the rows in different cache sets.
  alignas(64) float scores[kTileRows][kChunkCodes + 16];

  // Each lane's lowest score, with the code's place in the chunk written over its low bits.
  Floats tagged_minima[kTileRows];
};

constexpr int32_t kTagMask = kChunkCodes - 1;
static_assert((kChunkCodes & kTagMask) == 0);

// Scores six rows against kVectors * kLanes codes from `code` on, which is `place` in the chunk.
template <int kVectors, class Format, class Fetch>
VQ_INLINE void score_panel(const Screen& screen, int64_t code, int place,
                           const RowBlock<Format>& block, int first_row, Fetch fetch,
                           TileScores& out) {
  using Sum = typename Format::Sum;
  const int64_t words = words_per_row<Format>(block.dim), stride = word_stride<Format>(block.dim);
  const uint32_t* row_words = block.words + first_row * stride;
  const uint32_t* code_words = screen.words + (code & -kTileCodes) * words + code % kTileCodes;
  const float *units = screen.units + code, *half_squares = screen.half_squares + code;

  Vector<Sum> sums[kTileRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[r][v] = splat(block.start[first_row + r]);
  }

  int64_t word = 0;
  do {
    Vector<Sum> codes[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) codes[v] = load<Vector<Sum>>(code_words + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Vector<Sum> row = splat(load<Sum>(row_words + r * stride + word));
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Format::dot(sums[r][v], codes[v], row);
    }
    code_words += kTileCodes;
    fetch();
  } while (++word < words);

#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    const Floats row_unit = splat(-block.unit[first_row + r]);
    Floats minima = out.tagged_minima[r];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const int at = v * kLanes;
      const Floats scores = multiply_add(to_floats(sums[r][v]) * load<Floats>(units + at), row_unit,
                                         load<Floats>(half_squares + at));
      store(out.scores[r] + place + at, scores);
      minima = minimum(minima, blend_bits(scores, lane_numbers() + place + at, kTagMask));
    }
    out.tagged_minima[r] = minima;
  }
}

// Scores codes [begin, end) for six rows, and meanwhile fetches what is upcoming into the L2 cache.
// Kept out of line so that it has all the registers.
template <class Format>
__attribute__((noinline)) void score_tile(const Screen& screen, int64_t begin, int64_t end,
                                          const RowBlock<Format>& block, int first_row,
                                          Upcoming upcoming, TileScores& out) {
  const int count = int(end - begin);
  const uint32_t steps = uint32_t(ceil_div(count, kTileCodes) * words_per_row<Format>(block.dim));
  const uint32_t fetch_step = lesser<uint32_t>((uint32_t(upcoming.bytes) + steps - 1) / steps, 64);
  const auto fetch = [&] {
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming.address += fetch_step), 0, 2);
  };
  for (Floats& minima : out.tagged_minima) minima = splat(kNeverSettle);

  int at = 0;
  for (; count - at > kTileCodes - kLanes; at += kTileCodes) {
    score_panel<kTileVectors>(screen, begin + at, at, block, first_row, fetch, out);
  }
  for (; at < count; at += kLanes) {
    score_panel<1>(screen, begin + at, at, block, first_row, fetch, out);
  }
}

}  // namespace vqcore::cpu::VQCORE_ISA
