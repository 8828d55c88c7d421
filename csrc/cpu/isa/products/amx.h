// Bytes on Intel's matrix unit, which multiplies 12 rows by 16 codes by 64 elements at once. It
// reads the panels of ByteDots as they are, and leaves tiles of few rows to that.
#pragma once

#include "cpu/isa/products/byte_dots.h"

namespace vqcore::cpu::VQCORE_ISA::matrix_unit {

// Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 codes.
constexpr int kRegisterRows = 12, kStepWords = 16;
constexpr int kRows = 2 * kRegisterRows, kCodes = 2 * kLanes;
static_assert(kRows <= kMaxTileRows && kBlockRows % kRows == 0);

struct Format : ByteDots {
  static constexpr int kWordPadding = kStepWords;
};

// GCC's own intrinsics do not tell it which memory they touch.
template <int kRegister>
VQ_INLINE void load_register(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride), "i"(kRegister)
               : "memory");
}

template <int kRegister>
VQ_INLINE void store_register(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(stride), "i"(kRegister)
               : "memory");
}

template <int kSums, int kRowRegister, int kCodeRegister>
VQ_INLINE void multiply() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
               :
               : "i"(kSums), "i"(kRowRegister), "i"(kCodeRegister));
}

template <int kRegister>
VQ_INLINE void clear_register() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

VQ_INLINE void set_shapes() {
  struct alignas(64) Shapes {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  constexpr uint8_t kHigh = kRegisterRows;
  static constexpr Shapes kShapes{
      {1},
      {64, 64, 64, 64, 64, 64, 64, 64},
      {kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kStepWords, kStepWords}};
  asm volatile("ldtilecfg %0" : : "m"(kShapes));
}

// Shapes are set for each block, since other libraries on this thread set their own.
template <class Real>
void round_rows(const Screen<Real>& screen, RowBlock<Real>& block) {
  if (block.count > kTileRows) set_shapes();
  VQCORE_ISA::round_rows<Format, Real>(screen, block);
}

// Rows past the block's last hold anything, and their sums are not read.
template <class Fetch>
VQ_INLINE void multiply_panel(const rounded::Panel& in, Fetch fetch) {
  clear_register<0>(), clear_register<1>(), clear_register<2>(), clear_register<3>();
  for (int64_t word = 0; word < in.words; word += kStepWords) {
    const uint32_t *rows = in.row_words + word,
                   *codes = in.code_words + word * rounded::kPanelCodes;
    load_register<4>(rows, 4 * in.stride);
    load_register<6>(codes, 4 * rounded::kPanelCodes);
    multiply<0, 4, 6>();
    load_register<7>(codes + kLanes, 4 * rounded::kPanelCodes);
    multiply<1, 4, 7>();
    load_register<5>(rows + kRegisterRows * in.stride, 4 * in.stride);
    multiply<2, 5, 6>();
    multiply<3, 5, 7>();
    fetch();
  }
}

__attribute__((noinline)) inline void score_rows(const rounded::Operands in, Upcoming upcoming,
                                                 Tile& tile) {
  const int rows = tile.rows, count = tile.codes;
  const int64_t steps = ceil_div(count, kCodes) * row_words<Format>(in.dim) / kStepWords;
  const int64_t lines = ceil_div(ceil_div(upcoming.bytes, 64), steps);
  const auto fetch = [&] {
    for (int64_t line = 0; line < lines; ++line, upcoming.address += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming.address), 0, 2);
    }
  };
  for (int r = 0; r < rows; ++r) store(tile.minima[r], splat(kNeverRefine));

  // One panel is multiplied while the one before it is turned into scores.
  Ints sums[kRows][2];
  multiply_panel(rounded::panel_at<Format>(in, 0), fetch);
  for (int place = 0; place < count; place += kCodes) {
    store_register<0>(&sums[0][0], sizeof(sums[0]));
    store_register<1>(&sums[0][1], sizeof(sums[0]));
    store_register<2>(&sums[kRegisterRows][0], sizeof(sums[0]));
    store_register<3>(&sums[kRegisterRows][1], sizeof(sums[0]));
    if (place + kCodes < count)
      multiply_panel(rounded::panel_at<Format>(in, place + kCodes), fetch);
    const rounded::Scorer<2> scorer(tile, place);
    for (int r = 0; r < rows; ++r) {
      const Ints start = splat(load<int32_t>(in.row_starts + r));
      const Ints started[2] = {sums[r][0] + start, sums[r][1] + start};
      scorer.write(started, in.row_units[r], r, tile);
    }
  }
}

template <class Real>
void score(const Screen<Real>& screen, const RowBlock<Real>& block, Upcoming upcoming, Tile& tile) {
  if (tile.rows <= kTileRows) return rounded::score<Format, Real>(screen, block, upcoming, tile);
  score_rows(rounded::operands<Format>(screen, block, tile), upcoming, tile);
}

inline double spin(int64_t steps) {
  set_shapes();
  for (int64_t step = 0; step < steps / 4; ++step) {
    multiply<0, 4, 6>(), multiply<1, 4, 7>(), multiply<2, 5, 6>(), multiply<3, 5, 7>();
  }
  return 2.0 * double(steps / 4) * kRows * kCodes * 4 * kStepWords;
}

// Short chunks keep a tile's scores in the L1 cache. Waiting for the codes holds the unit to a
// fifth of its 1,024 multiplies a cycle, and prefetching them gains nothing.
template <class Real>
constexpr TileProduct<Real> kProduct{kRows,
                                     kChunkCodes / 2,
                                     rounded::words_per_code<Format>,
                                     rounded::pack<Format, Real>,
                                     round_rows<Real>,
                                     score<Real>,
                                     spin,
                                     200};

// For shorter rows, turning the sums into scores takes longer than the products.
template <class Real>
const TileProduct<Real>& product_for(int64_t dim) {
  return dim > 32 ? kProduct<Real> : rounded::kProduct<ByteDots, Real>;
}

}  // namespace vqcore::cpu::VQCORE_ISA::matrix_unit
