// AVX2 with FMA: the narrow screen multiplies 16-bit integers, 16 to an instruction. Bytes would
// need two multiplies to do twice that, and would lose a bit to saturation.
#pragma once

#include "cpu/isa/sets/ymm.h"

namespace vqcore::cpu::VQCORE_ISA {

struct NarrowFormat {
  using Element = int16_t;
  using Sum = int32_t;

  static constexpr int kCodeOffset = 0;

  // As many as keep a dot product under 2^30, which leaves room for its error bound.
  static VQ_INLINE float levels(int64_t dim) {
    return float(int32_t(32767 / __builtin_sqrtf(float(dim))));
  }

  static VQ_INLINE Ints round(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

  static VQ_INLINE Ints dot(Ints sums, Ints codes, Ints row) {
    return sums + Ints(_mm256_madd_epi16(__m256i(codes), __m256i(row)));
  }
};

}  // namespace vqcore::cpu::VQCORE_ISA
