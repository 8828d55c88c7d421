// What the two instruction sets with 256-bit vectors share.
#pragma once

#include <immintrin.h>

#include "cpu/isa/vectors.h"

namespace vqcore::cpu::VQCORE_ISA {

// With six rows, 12 accumulators of the 16 registers.
constexpr int kTileVectors = 2;

VQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
VQ_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }

VQ_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
VQ_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

VQ_INLINE Floats rough_root(Floats x) { return x * _mm256_rsqrt_ps(x); }

VQ_INLINE Floats blend_bits(Floats values, Ints bits, int32_t mask) {
  return Floats((Ints(values) & ~mask) | bits);
}

VQ_INLINE Floats load_first(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
}

VQ_INLINE Doubles load_doubles(const float* from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }

VQ_INLINE uint64_t lanes_at_most(Floats values, Floats limits) {
  return uint32_t(_mm256_movemask_ps(_mm256_cmp_ps(values, limits, _CMP_LE_OQ)));
}

VQ_INLINE Ints round_to_ints(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

// Unsigned by signed, with neighbours added.
VQ_INLINE Shorts multiply_bytes(Ints a, Ints b) {
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

VQ_INLINE Ints add_halves(Shorts pairs) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}

}  // namespace vqcore::cpu::VQCORE_ISA
