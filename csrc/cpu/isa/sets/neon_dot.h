// NEON with sdot, as in Graviton 2 and Apple's chips: 16 bytes to an instruction.
#pragma once

#include "cpu/isa/sets/xmm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/byte_dots.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<ByteDots, Real>

namespace vqcore::cpu::VQCORE_ISA {

constexpr bool kAreDotsUnsigned = false;

VQ_INLINE Ints dot_bytes(Ints sums, Ints codes, Ints row) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(row)));
}

}  // namespace vqcore::cpu::VQCORE_ISA
