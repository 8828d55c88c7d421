#pragma once

// Shared functions are always inlined. An out-of-line copy compiled for one instruction set could
// be the one that the linker keeps for all of them.
#define VQ_HOST_INLINE inline __attribute__((always_inline))
#ifdef __CUDACC__
#define VQ_INLINE __host__ __device__ __forceinline__
#else
#define VQ_INLINE VQ_HOST_INLINE
#endif

#include <cstdint>

namespace vqcore {

template <class T>
VQ_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
VQ_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

VQ_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

VQ_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To, class From>
VQ_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace vqcore
