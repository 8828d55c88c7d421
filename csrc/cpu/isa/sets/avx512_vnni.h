// AVX-512 with VNNI: the narrow screen multiplies bytes, 64 to an instruction.
#pragma once

#include "cpu/isa/sets/zmm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/byte_dots.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<ByteDots, Real>

namespace vqcore::cpu::VQCORE_ISA {

constexpr bool kAreDotsUnsigned = true;

VQ_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints row) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(row)));
}

}  // namespace vqcore::cpu::VQCORE_ISA
