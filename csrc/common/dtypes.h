// The element types, and conversions that round as torch does.
#pragma once

#include "common/inline.h"

namespace vqcore {

// Only a database on the CPU may hold bytes.
enum class Dtype : int32_t { kFloat32, kFloat64, kBFloat16, kFloat16, kUInt8, kInt8 };

VQ_INLINE constexpr int64_t element_size(Dtype dtype) {
  return 0x112284 >> 4 * int(dtype) & 15;  // a hex digit for each, from the right
}

// What two operands are computed in, and the type of their distances, losses and centroids.
VQ_INLINE constexpr Dtype working_dtype(Dtype a, Dtype b) {
  return a == Dtype::kFloat64 || b == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
}

template <class Real>
constexpr Dtype kDtypeOf = sizeof(Real) == 8 ? Dtype::kFloat64 : Dtype::kFloat32;

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  VQ_INLINE explicit BFloat16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    bits = uint16_t(value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16);
  }
  VQ_INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  VQ_INLINE explicit Float16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    // Adding one half leaves a subnormal's rounded fraction in the low bits.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = size < (113u << 23) ? subnormal : lesser(normal, 0x7c00u);
    bits = uint16_t((size > 0x7f800000 ? 0x7e00 : finite) | ((word >> 16) & 0x8000));
  }
  VQ_INLINE operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const uint32_t is_subnormal = -uint32_t(size < 0x400);  // a mask, so that loops vectorise
    return bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                           uint32_t(bits & 0x8000) << 16);
  }
};

// Calls `function` with a value of the floating type that `dtype` names.
template <class Function>
void with_element_type(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::kFloat32:
      return function(float{});
    case Dtype::kFloat64:
      return function(double{});
    case Dtype::kBFloat16:
      return function(BFloat16{});
    default:
      return function(Float16{});
  }
}

// Calls `function` with a float or a double, whichever `a` and `b` are computed in.
template <class Function>
void with_working_type(Dtype a, Dtype b, Function function) {
  if (working_dtype(a, b) == Dtype::kFloat64) return function(double{});
  function(float{});
}

}  // namespace vqcore
