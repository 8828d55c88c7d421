// Bytes without an instruction that sums them in 32 bits.
//
// vpmaddubsw multiplies unsigned by signed bytes and adds pairs in 16 bits. With codes of 7 bits no
// pair saturates, and vpaddw can go on summing in 16 bits: wrapping does no harm as long as the
// true sum fits. So each vector is scaled until the elements that meet in one sum have a norm under
// 181, whose square is under 2^15. Once a run of words, the two halves are widened and added.
#pragma once

#include "cpu/isa/products/rounded.h"

namespace vqcore::cpu::VQCORE_ISA {

struct ShortSums : Bytes {
  static constexpr int kRowOffset = 128;
  static constexpr float kCodeLevels = 64;

  // Rounding 32 elements adds at most 2.83 to their norm.
  static constexpr int kRunWords = 16;
  static constexpr float kRunNorm = 178;

  // Each run of a code starts with a word that takes back the rows' offset.
  static VQ_INLINE int64_t words_per_code(int64_t words) {
    return words + ceil_div(words, kRunWords);
  }

  static VQ_INLINE void place_code(const uint32_t* from, int64_t words, int lane, uint32_t* panel) {
    uint32_t* to = panel + lane;
    for (int64_t first = 0; first < words; first += kRunWords) {
      uint32_t* const start = to;
      int halves[2] = {};
      for (int64_t word = first; word < lesser(first + kRunWords, words); ++word) {
        const uint32_t bytes = *(to += rounded::kPanelCodes) = load<uint32_t>(from + word);
        for (int i = 0; i < 4; ++i) halves[i / 2] -= kRowOffset * int8_t(bytes >> 8 * i);
      }
      *start = uint16_t(halves[0]) | uint32_t(halves[1]) << 16;
      to += rounded::kPanelCodes;
    }
  }

  template <class, int kRows, int kVectors, class Fetch>
  static VQ_INLINE void multiply(rounded::Panel in, Fetch fetch, Ints (&sums)[kRows][kVectors]) {
    // In memory: the short sums take all the registers.
    Ints earlier[kRows][kVectors];
    for (int64_t word = 0;;) {
      const bool is_first = word == 0;
      const int64_t end = lesser(word + kRunWords, in.words);
      Shorts shorts[kRows][kVectors];
      rounded::for_each_sum<kRows, kVectors>(
          [&](int r, int v) { shorts[r][v] = load<Shorts>(in.code_words + v * kLanes); });
      do {
        in.code_words += rounded::kPanelCodes;
        rounded::for_each_sum<kRows, kVectors>([&](int r, int v) {
          const Ints row = splat(load<int32_t>(in.row_words + r * in.stride + word));
          shorts[r][v] += multiply_bytes(row, load<Ints>(in.code_words + v * kLanes));
        });
        fetch();
      } while (++word < end);
      in.code_words += rounded::kPanelCodes;

      rounded::for_each_sum<kRows, kVectors>([&](int r, int v) {
        sums[r][v] = add_halves(shorts[r][v]) +
                     (is_first ? splat(load<int32_t>(in.row_starts + r)) : earlier[r][v]);
      });
      if (word == in.words) return;
      rounded::for_each_sum<kRows, kVectors>([&](int r, int v) { earlier[r][v] = sums[r][v]; });
      asm("" : "+m"(earlier));
    }
  }

  static VQ_INLINE Shorts dot(Shorts sums, Ints codes, Ints row) {
    return sums + multiply_bytes(row, codes);
  }
};

}  // namespace vqcore::cpu::VQCORE_ISA
