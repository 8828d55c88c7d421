// AVX2 with AVX-VNNI, as in Intel's laptops from 2021: the narrow screen multiplies 32 bytes at
// once.
#pragma once

#include "cpu/isa/sets/ymm.h"

namespace vqcore::cpu::VQCORE_ISA {

struct NarrowFormat {
  using Element = int8_t;
  using Sum = int32_t;

  // The instruction takes one operand unsigned.
  static constexpr int kCodeOffset = 128;

  static VQ_INLINE float levels(int64_t) { return 127; }

  static VQ_INLINE Ints round(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

  static VQ_INLINE Ints dot(Ints sums, Ints codes, Ints row) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(row)));
  }
};

}  // namespace vqcore::cpu::VQCORE_ISA
