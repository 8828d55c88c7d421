// AVX-512 VNNI with AMX, as in Intel's servers from 2023.
#pragma once

#include "cpu/isa/sets/zmm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/amx.h"
#define VQCORE_NARROW_PRODUCT matrix_unit::product_for<Real>(dim)

namespace vqcore::cpu::VQCORE_ISA {

constexpr bool kAreDotsUnsigned = true;

VQ_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints row) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(row)));
}

}  // namespace vqcore::cpu::VQCORE_ISA
