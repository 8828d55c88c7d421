// Bytes, with an instruction that adds four products to each 32-bit sum: vpdpbusd or sdot.
#pragma once

#include "cpu/isa/products/rounded.h"

namespace vqcore::cpu::VQCORE_ISA {

struct ByteDots : Bytes {
  static constexpr int kCodeOffset = kAreDotsUnsigned ? 128 : 0;

  static VQ_INLINE Ints dot(Ints sums, Ints codes, Ints row) { return dot_bytes(sums, codes, row); }
};

}  // namespace vqcore::cpu::VQCORE_ISA
