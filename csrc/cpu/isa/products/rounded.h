// The tile product of codes rounded and packed ahead, in any format. Each lane holds a code, and a
// row's words are broadcast to all of them. docs/exactness.md explains why its scores are lower
// bounds.
#pragma once

#include "cpu/isa/products/rounding.h"

namespace vqcore::cpu::VQCORE_ISA::rounded {

// Codes are packed in panels: (padded count / kPanelCodes, words a row, kPanelCodes).
constexpr int kPanelCodes = kTileVectors * kLanes;
static_assert(kCodePadding % kPanelCodes == 0);

// What the inner loop reads of a tile's rows and of its chunk of codes.
struct Operands {
  int64_t dim;
  const uint32_t *row_words, *row_starts, *code_words;
  const float* row_units;
};

// The same for a few vectors of codes. Each row has `words` words, and they lie `stride` apart.
struct Panel {
  int64_t words, stride;
  const uint32_t *row_words, *row_starts, *code_words;
};

template <int kRows, int kVectors, class Visit>
VQ_INLINE void for_each_sum(Visit visit) {
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) __attribute__((always_inline)) {
    (visit(kAt / kVectors, kAt % kVectors), ...);
  }(std::make_integer_sequence<int, kRows * kVectors>());
}

// A format names its Element and its Sum, its levels, how to round() and the dot() instruction. It
// may replace any of what follows.
struct WordByWord {
  static constexpr int kRowOffset = 0, kCodeOffset = 0;  // see Side
  static constexpr int kWordPadding = 1;                 // a vector's words are a multiple of this
  static constexpr int kLeastRows = 1;                   // that `multiply` takes

  // If a run has words, no half of them may have a norm above kRunNorm.
  static constexpr int kRunWords = 0;
  static constexpr float kRunNorm = 1;

  static VQ_INLINE int64_t words_per_code(int64_t words) { return words; }
  static VQ_INLINE int64_t first_word_of(int lane) { return lane; }

  static VQ_INLINE void place_code(const uint32_t* from, int64_t words, int lane, uint32_t* panel) {
    for (int64_t word = 0; word < words; ++word) {
      panel[word * kPanelCodes + lane] = load<uint32_t>(from + word);
    }
  }

  template <class Format, int kRows, int kVectors, class Sums, class Fetch>
  static VQ_INLINE void multiply(Panel in, Fetch fetch, Sums (&sums)[kRows][kVectors]) {
    using Sum = typename Format::Sum;
    for_each_sum<kRows, kVectors>(
        [&](int r, int v) { sums[r][v] = splat(load<Sum>(in.row_starts + r)); });
    int64_t word = 0;
    do {
      for_each_sum<kRows, kVectors>([&](int r, int v) {
        const Sums row = splat(load<Sum>(in.row_words + r * in.stride + word));
        sums[r][v] = Format::dot(sums[r][v], load<Sums>(in.code_words + v * kLanes), row);
      });
      in.code_words += kPanelCodes;
      fetch();
    } while (++word < in.words);
  }
};

template <class Format>
VQ_INLINE int64_t words_per_code(int64_t dim) {
  return Format::words_per_code(row_words<Format>(dim));
}

template <class Format>
VQ_INLINE Panel panel_at(const Operands& in, int place) {
  const int64_t first = (place & -kPanelCodes) * words_per_code<Format>(in.dim) +
                        Format::first_word_of(place % kPanelCodes);
  return {row_words<Format>(in.dim), word_stride<Format>(in.dim), in.row_words, in.row_starts,
          in.code_words + first};
}

template <class Format, class Real>
NormBounds pack(const Screen<Real>& screen, int64_t begin, int64_t end, Scratch scratch) {
  const Rows& codes = screen.codes;
  const int64_t words = row_words<Format>(codes.dim), stride = word_stride<Format>(codes.dim);
  uint32_t* rounded_words = scratch.words;
  Floats norms{}, residuals{};
  for (int64_t first = begin; first < end; first += kLanes) {
    const int count = int(greater<int64_t>(0, lesser<int64_t>(codes.count - first, kLanes)));
    const Codes<Real> own =
        read_codes(codes, count ? first : 0, count, static_cast<Real*>(scratch.widened));
    const Real* vectors[kLanes];
    Real normalizers[kLanes];
    for (int r = 0; r < count; ++r) {
      vectors[r] = own[r];
      normalizers[r] = screen.embedding.unit_codes ? normalizer<Real>(screen.norms[first + r]) : 1;
    }
    const Rounded rounded = round_vectors<Format, true, Real>(
        {vectors, normalizers, count, codes.dim, screen.centre, Real(screen.transform.scale)},
        rounded_words);
    norms = maximum(norms, rounded.norm);
    residuals = maximum(residuals, rounded.residual);
    store(screen.units + first, rounded.unit);
    store(screen.biases + first,
          screen.embedding.centres_rows ? rounded.least_square / 2 : Floats{});

    uint32_t* panel = screen.words + (first & -kPanelCodes) * Format::words_per_code(words);
    for (int r = 0; r < kLanes; ++r) {
      if (rounded.unit[r] == 0) {
        const bool is_present = r < count && is_finite(vectors[r], codes.dim);
        screen.biases[first + r] = is_present ? kAlwaysRefine : kNeverRefine;
      }
      Format::place_code(rounded_words + r * stride, words, int(first % kPanelCodes) + r, panel);
    }
  }
  return {fold<float>(norms, kMax), fold<float>(residuals, kMax)};
}

// Turns sums into scores, for kVectors * kLanes codes from `place` in the chunk on.
template <int kVectors>
struct Scorer {
  VQ_INLINE Scorer(const Tile& tile, int place)
      : place(place), units(tile.units + place), biases(tile.biases + place) {}

  template <class Sums>
  VQ_INLINE void write(const Sums (&sums)[kVectors], float row_unit, int r, Tile& tile) const {
    Floats minima = load<Floats>(tile.minima[r]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const int at = v * kLanes;
      const Floats scores = multiply_add(to_floats(sums[v]) * load<Floats>(units + at),
                                         splat(-row_unit), load<Floats>(biases + at));
      store(tile.scores[r] + place + at, scores);
      minima = minimum(minima, blend_bits(scores, lane_numbers() + place + at, Tile::kIndexMask));
    }
    store(tile.minima[r], minima);
  }

  const int place;
  const float *units, *biases;
};

template <class Format, int kRows, int kVectors, class Fetch>
VQ_INLINE void score_panel(const Operands& in, int place, Fetch fetch, Tile& tile) {
  const Scorer<kVectors> scorer(tile, place);
  Vector<typename Format::Sum> sums[kRows][kVectors];
  Format::template multiply<Format>(panel_at<Format>(in, place), fetch, sums);
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) scorer.write(sums[r], in.row_units[r], r, tile);
}

// Kept out of line so that it has all the registers.
template <class Format, int kRows>
__attribute__((noinline)) void score_rows(const Operands in, Upcoming upcoming, Tile& tile) {
  const int count = tile.codes;
  const uint32_t steps = uint32_t(ceil_div(count, kPanelCodes) * row_words<Format>(in.dim));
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

// It also points the tile at its chunk's units and biases.
template <class Format, class Real>
VQ_INLINE Operands operands(const Screen<Real>& screen, const RowBlock<Real>& block, Tile& tile) {
  const int64_t dim = screen.codes.dim;
  tile.units = screen.units + tile.first_code;
  tile.biases = screen.biases + tile.first_code;
  return {dim, block.scratch.words + tile.first_row * word_stride<Format>(dim),
          block.start + tile.first_row,
          screen.words + tile.first_code * words_per_code<Format>(dim),
          block.unit + tile.first_row};
}

template <class Format, class Real>
void score(const Screen<Real>& screen, const RowBlock<Real>& block, Upcoming upcoming, Tile& tile) {
  const Operands in = operands<Format>(screen, block, tile);
  with_row_count(tile, [&](auto rows) {
    constexpr int kRows = decltype(rows)::kValue;
    score_rows<Format, (kRows < Format::kLeastRows ? Format::kLeastRows : kRows)>(in, upcoming,
                                                                                  tile);
  });
}

template <class Result, class... Arguments>
Result result_of(Result (*)(Arguments...));

// The multiply-adds and nothing else: the ceiling that the profiler compares with.
template <class Format>
double spin(int64_t steps) {
  using Sum = typename Format::Sum;
  using Sums = decltype(result_of(Format::dot));
  Sums sums[kTileRows][kTileVectors] = {};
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
  Sums total{};
#pragma GCC unroll 32
  for (int i = 0; i < kTileRows * kTileVectors; ++i)
    total += sums[i / kTileVectors][i % kTileVectors];
  asm volatile("" : : "m"(total));
  return 2.0 * double(steps) * kTileRows * kPanelCodes * Format::kProductsPerLane;
}

template <class Format, class Real>
constexpr TileProduct<Real> kProduct{kTileRows,
                                     kChunkCodes,
                                     words_per_code<Format>,
                                     pack<Format, Real>,
                                     round_rows<Format, Real>,
                                     score<Format, Real>,
                                     spin<Format>,
                                     7 * kLanes * Format::kProductsPerLane / 4};

}  // namespace vqcore::cpu::VQCORE_ISA::rounded

namespace vqcore::cpu::VQCORE_ISA {

struct WideFormat : rounded::WordByWord {
  using Element = float;
  using Sum = float;

  static constexpr float kRowLevels = 1, kCodeLevels = 1;
  static constexpr int kProductsPerLane = 1;  // of one dot()

  static VQ_INLINE Floats round(Floats values) { return values; }
  static VQ_INLINE Floats dot(Floats sums, Floats codes, Floats row) {
    return multiply_add(codes, row, sums);
  }
};

// What the narrow formats share.
struct Bytes : rounded::WordByWord {
  using Element = int8_t;
  using Sum = int32_t;

  static constexpr float kRowLevels = 127, kCodeLevels = 127;
  static constexpr int kProductsPerLane = 4;

  static VQ_INLINE Ints round(Floats values) { return round_to_ints(values); }
};

}  // namespace vqcore::cpu::VQCORE_ISA
