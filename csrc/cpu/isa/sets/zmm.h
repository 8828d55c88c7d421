// What the instruction sets with 512-bit vectors share.
#pragma once

#include <immintrin.h>

#include "cpu/isa/vectors.h"

namespace vqcore::cpu::VQCORE_ISA {

// With six rows, 24 accumulators of the 32 registers.
constexpr int kTileVectors = 4;

VQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
VQ_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }

// Here and below, the masked forms: the plain ones trip a false warning in GCC 12.
VQ_INLINE Floats minimum(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
VQ_INLINE Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }

// Of a positive number, to within 2^-11 of it on every instruction set.
VQ_INLINE Floats rough_root(Floats x) { return x * _mm512_maskz_rsqrt14_ps(0xffff, x); }

// `values`, with the bits in `mask` taken from `bits`, which has no others.
VQ_INLINE Floats blend_bits(Floats values, Ints bits, int32_t mask) {
  return Floats(
      _mm512_ternarylogic_epi32(__m512i(values), __m512i(bits), __m512i(splat(mask)), 0xdc));
}

VQ_INLINE Floats load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
}

VQ_INLINE Doubles load_doubles(const float* from) {
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
}

VQ_INLINE uint64_t lanes_at_most(Floats values, Floats limits) {
  return _mm512_cmp_ps_mask(values, limits, _CMP_LE_OQ);
}

VQ_INLINE Ints round_to_ints(Floats values) {
  return Ints(_mm512_maskz_cvtps_epi32(0xffff, values));
}

// Unsigned by signed, with neighbours added.
VQ_INLINE Shorts multiply_bytes(Ints a, Ints b) {
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

VQ_INLINE Ints add_halves(Shorts pairs) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}

}  // namespace vqcore::cpu::VQCORE_ISA
