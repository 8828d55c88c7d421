// The tile product of codes rounded and packed ahead, in any format with a dot instruction that
// works word by word. Each lane holds a code, and a row's words are broadcast to all of them.
// docs/exactness.md explains why its scores are lower bounds.
#pragma once

#include "cpu/isa/products/rounding.h"

namespace vqcore::cpu::VQCORE_ISA::rounded {

// Codes are packed in panels: (padded count / kPanelCodes, words a row, kPanelCodes).
constexpr int kPanelCodes = kTileVectors * kLanes;
static_assert(kCodePadding % kPanelCodes == 0);

VQ_INLINE int64_t first_word(int64_t code, int64_t words) {
  return (code & -kPanelCodes) * words + code % kPanelCodes;
}

template <class Format, class Real>
NormBounds pack(const Screen<Real>& screen, int64_t begin, int64_t end, void* scratch) {
  const Codes<Real> codes = screen.codes;
  const int64_t words = words_per_row<Format>(codes.dim), stride = word_stride<Format>(codes.dim);
  uint32_t* rounded_words = static_cast<uint32_t*>(scratch);
  Floats norms{}, residuals{};
  for (int64_t first = begin; first < end; first += kLanes) {
    const int count = int(greater<int64_t>(0, lesser<int64_t>(codes.count - first, kLanes)));
    const Real* vectors[kLanes];
    Real normalizers[kLanes];
    for (int r = 0; r < count; ++r) {
      vectors[r] = codes[first + r];
      normalizers[r] = screen.embedding.unit_codes ? normalizer<Real>(screen.norms[first + r]) : 1;
    }
    const Rounded rounded = round_vectors<Format, Format::kCodeOffset, Real>(
        {vectors, normalizers, count, codes.dim, screen.centre, Real(screen.transform.scale)},
        rounded_words);
    norms = maximum(norms, rounded.norm);
    residuals = maximum(residuals, rounded.residual);
    store(screen.units + first, rounded.unit);
    store(screen.biases + first,
          screen.embedding.centres_rows ? rounded.least_square / 2 : Floats{});

    uint32_t* columns = screen.words + first_word(first, words);
    for (int r = 0; r < kLanes; ++r) {
      if (rounded.unit[r] == 0) {
        const bool is_present = r < count && is_finite(vectors[r], codes.dim);
        screen.biases[first + r] = is_present ? kAlwaysRefine : kNeverRefine;
      }
      for (int64_t word = 0; word < words; ++word) {
        columns[word * kPanelCodes + r] = load<uint32_t>(rounded_words + r * stride + word);
      }
    }
  }
  return {fold<float>(norms, kMax), fold<float>(residuals, kMax)};
}

// What the inner loop reads of a tile's rows and of its chunk of codes.
struct Operands {
  int64_t dim;
  const uint32_t *row_words, *row_starts, *code_words;
  const float* row_units;
};

// Scores kRows rows against kVectors * kLanes codes from `place` in the chunk on.
template <class Format, int kRows, int kVectors, class Fetch>
VQ_INLINE void score_panel(const Operands& in, int place, Fetch fetch, Tile& tile) {
  using Sum = typename Format::Sum;
  const int64_t words = words_per_row<Format>(in.dim), stride = word_stride<Format>(in.dim);
  const uint32_t *row_words = in.row_words, *code_words = in.code_words + first_word(place, words);
  const float *units = tile.units + place, *biases = tile.biases + place;

  Vector<Sum> sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[r][v] = splat(load<Sum>(in.row_starts + r));
  }

  int64_t word = 0;
  do {
    Vector<Sum> codes[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) codes[v] = load<Vector<Sum>>(code_words + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector<Sum> row = splat(load<Sum>(row_words + r * stride + word));
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Format::dot(sums[r][v], codes[v], row);
    }
    code_words += kPanelCodes;
    fetch();
  } while (++word < words);

#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    const Floats row_unit = splat(-in.row_units[r]);
    Floats minima = load<Floats>(tile.minima[r]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const int at = v * kLanes;
      const Floats scores = multiply_add(to_floats(sums[r][v]) * load<Floats>(units + at), row_unit,
                                         load<Floats>(biases + at));
      store(tile.scores[r] + place + at, scores);
      minima = minimum(minima, blend_bits(scores, lane_numbers() + place + at, Tile::kIndexMask));
    }
    store(tile.minima[r], minima);
  }
}

// Kept out of line so that it has all the registers.
template <class Format, int kRows>
__attribute__((noinline)) void score_rows(const Operands in, Upcoming upcoming, Tile& tile) {
  const int count = tile.codes;
  const uint32_t steps = uint32_t(ceil_div(count, kPanelCodes) * words_per_row<Format>(in.dim));
  const uint32_t fetch_step = lesser<uint32_t>((uint32_t(upcoming.bytes) + steps - 1) / steps, 64);
  const auto fetch = [&] {
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming.address += fetch_step), 0, 2);
  };
  for (int r = 0; r < kRows; ++r) store(tile.minima[r], splat(kNeverRefine));

  int at = 0;
  for (; count - at > kPanelCodes - kLanes; at += kPanelCodes) {
    score_panel<Format, kRows, kTileVectors>(in, at, fetch, tile);
  }
  for (; at < count; at += kLanes) score_panel<Format, kRows, 1>(in, at, fetch, tile);
}

template <class Format, class Real>
void score(const Screen<Real>& screen, const RowBlock<Real>& block, Upcoming upcoming, Tile& tile) {
  const int64_t dim = screen.codes.dim;
  const Operands in{
      dim, block.words + tile.first_row * word_stride<Format>(dim), block.start + tile.first_row,
      screen.words + tile.first_code * words_per_row<Format>(dim), block.unit + tile.first_row};
  tile.units = screen.units + tile.first_code;
  tile.biases = screen.biases + tile.first_code;
  with_row_count(
      tile, [&](auto rows) { score_rows<Format, decltype(rows)::kValue>(in, upcoming, tile); });
}

// The multiply-adds and nothing else: the ceiling that the profiler compares with.
template <class Format>
double spin(int64_t steps) {
  using Sum = typename Format::Sum;
  Vector<Sum> sums[kTileRows][kTileVectors] = {};
  Sum zeros[kPanelCodes + kTileRows] = {};
  for (int64_t step = 0; step < steps; ++step) {
    // The compiler must take the operands for new at each step, and the sums for wanted.
    asm volatile("" : "+m"(zeros));
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) {
        const auto codes = load<Vector<Sum>>(zeros + v * kLanes);
        sums[r][v] = Format::dot(sums[r][v], codes, splat(zeros[kPanelCodes + r]));
      }
    }
  }
  Vector<Sum> total{};
#pragma GCC unroll 32
  for (int i = 0; i < kTileRows * kTileVectors; ++i)
    total += sums[i / kTileVectors][i % kTileVectors];
  asm volatile("" : : "m"(total));
  return 2.0 * double(steps) * kTileRows * kPanelCodes * (4 / sizeof(typename Format::Element));
}

template <class Format, class Real>
constexpr TileProduct<Real> kProduct{words_per_row<Format>, pack<Format, Real>,
                                     round_rows<Format, Real>, score<Format, Real>, spin<Format>};

}  // namespace vqcore::cpu::VQCORE_ISA::rounded
