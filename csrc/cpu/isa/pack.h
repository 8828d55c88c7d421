// Rounds codes and lays them out in the order that score_panel reads them.
#pragma once

#include "cpu/isa/screen.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Format, class Real>
Extent pack(const Codes<Real>& codes, const Screen& screen, int64_t begin, int64_t end,
            void* scratch) {
  const int64_t dim = codes.dim, words = words_per_row<Format>(dim);
  const int64_t stride = word_stride<Format>(dim);
  uint32_t* rounded_words = static_cast<uint32_t*>(scratch);
  Floats norms{}, residuals{};
  for (int64_t first = begin; first < end; first += kLanes) {
    const int count = int(greater<int64_t>(0, lesser<int64_t>(codes.count - first, kLanes)));
    const auto code_at = [&](int r) { return codes.data + (first + r) * codes.row_stride; };
    const Rounded rounded =
        round_vectors<Format, Format::kCodeOffset>(codes, count, code_at, rounded_words);
    norms = maximum(norms, rounded.norm);
    residuals = maximum(residuals, rounded.residual);
    store(screen.units + first, rounded.unit);
    store(screen.half_squares + first, rounded.least_square / 2);

    uint32_t* columns = screen.words + (first & -kTileCodes) * words + first % kTileCodes;
    for (int r = 0; r < kLanes; ++r) {
      if (rounded.unit[r] == 0) {
        const bool is_huge = r < count && is_finite(code_at(r), dim);
        screen.half_squares[first + r] = is_huge ? kAlwaysSettle : kNeverSettle;
      }
      for (int64_t word = 0; word < words; ++word) {
        columns[word * kTileCodes + r] = load<uint32_t>(rounded_words + r * stride + word);
      }
    }
  }
  return {fold<float>(norms, kMax), fold<float>(residuals, kMax)};
}

}  // namespace vqcore::cpu::VQCORE_ISA
