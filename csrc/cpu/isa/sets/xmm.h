// The compiler's own 128-bit vectors: SSE2 on x86-64, NEON on aarch64.
#pragma once

#include "cpu/isa/vectors.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace vqcore::cpu::VQCORE_ISA {

#ifdef __aarch64__
constexpr int kTileVectors = 4;
VQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kTileVectors = 2;
VQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

VQ_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

VQ_INLINE Floats minimum(Floats a, Floats b) { return kMin(a, b); }
VQ_INLINE Floats maximum(Floats a, Floats b) { return kMax(a, b); }

VQ_INLINE Floats rough_root(Floats x) { return square_root(x); }

VQ_INLINE Floats blend_bits(Floats values, Ints bits, int32_t mask) {
  return Floats((Ints(values) & ~mask) | bits);
}

VQ_INLINE Floats load_first(const float* from, int64_t count) {
  return Floats{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

VQ_INLINE Doubles load_doubles(const float* from) { return Doubles{from[0], from[1]}; }

VQ_INLINE uint64_t lanes_at_most(Floats values, Floats limits) {
  return uint32_t(fold<int32_t>((values <= limits) & Ints{1, 2, 4, 8}, kSum));
}

#ifdef __aarch64__
VQ_INLINE Ints round_to_ints(Floats values) { return vcvtnq_s32_f32(values); }
#else
VQ_INLINE Ints round_to_ints(Floats values) { return __builtin_convertvector(values, Ints); }
#endif

}  // namespace vqcore::cpu::VQCORE_ISA
