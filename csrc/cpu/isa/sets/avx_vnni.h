// AVX2 with AVX-VNNI, as in Intel's laptops from 2021: 32 bytes to an instruction.
#pragma once

#include "cpu/isa/sets/ymm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/byte_dots.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<ByteDots, Real>

namespace vqcore::cpu::VQCORE_ISA {

constexpr bool kAreDotsUnsigned = true;

VQ_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints row) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(row)));
}

}  // namespace vqcore::cpu::VQCORE_ISA
