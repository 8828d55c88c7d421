// Bytes, with Arm's smmla: two rows by two codes by eight elements at once, or twice an sdot.
#pragma once

#include "cpu/isa/products/rounded.h"

namespace vqcore::cpu::VQCORE_ISA {

struct ByteMatrices : Bytes {
  static constexpr int kWordPadding = 2, kLeastRows = 2;

  // A code's words lie in pairs.
  static VQ_INLINE void place_code(const uint32_t* from, int64_t words, int lane, uint32_t* panel) {
    for (int64_t word = 0; word < words; word += 2) {
      store(panel + word * rounded::kPanelCodes + 2 * lane, load<uint64_t>(from + word));
    }
  }

  static VQ_INLINE int64_t first_word_of(int lane) { return 2 * lane; }

  // While it runs, sums[r][v] and sums[r + 1][v] hold both rows' sums, for two codes each.
  template <class, int kRows, int kVectors, class Fetch>
  static VQ_INLINE void multiply(rounded::Panel in, Fetch fetch, Ints (&sums)[kRows][kVectors]) {
    rounded::for_each_sum<kRows, kVectors>([&](int r, int v) {
      const uint32_t* starts = in.row_starts + r / 2 * 2;
      sums[r][v] = Ints(Vector<uint32_t>{starts[0], starts[0], starts[1], starts[1]});
    });
    int64_t word = 0;
    do {
      rounded::for_each_sum<kVectors, kRows>([&](int v, int r) {
        const uint32_t* pair = in.row_words + r / 2 * 2 * in.stride + word;
        const Vector<uint64_t, 2> rows{load<uint64_t>(pair), load<uint64_t>(pair + in.stride)};
        sums[r][v] =
            dot(sums[r][v], load<Ints>(in.code_words + (2 * v + r % 2) * kLanes), Ints(rows));
      });
      in.code_words += 2 * rounded::kPanelCodes;
      fetch(), fetch();
    } while ((word += 2) < in.words);

    rounded::for_each_sum<kRows / 2, kVectors>([&](int pair, int v) {
      const int64x2_t first = int64x2_t(sums[2 * pair][v]),
                      second = int64x2_t(sums[2 * pair + 1][v]);
      sums[2 * pair][v] = Ints(vzip1q_s64(first, second));
      sums[2 * pair + 1][v] = Ints(vzip2q_s64(first, second));
    });
  }

  static constexpr int kProductsPerLane = 8;

  static VQ_INLINE Ints dot(Ints sums, Ints codes, Ints rows) {
    return Ints(vmmlaq_s32(int32x4_t(sums), int8x16_t(rows), int8x16_t(codes)));
  }
};

}  // namespace vqcore::cpu::VQCORE_ISA
