// Element-wise loops over one row, plain enough for the compiler to vectorise.
#pragma once

#include "cpu/search/engine.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Real>
__attribute__((noinline)) void widen(const void* from, Dtype dtype, int64_t dim,
                                     Real* __restrict to) {
  const auto convert = [&](auto element) {
    const auto* elements = static_cast<const decltype(element)*>(from);
    for (int64_t i = 0; i < dim; ++i) to[i] = Real(elements[i]);
  };
#ifdef __AVX2__
  // Every CPU with AVX2 has this instruction, which not every compiler can ask a CPU about.
  for (; dtype == Dtype::kFloat16 && sizeof(Real) == 4 && dim >= 8; dim -= 8, to += 8) {
    typedef float Eight __attribute__((vector_size(32)));
    Eight floats;
    asm("vcvtph2ps %1, %0" : "=x"(floats) : "m"(*static_cast<const char (*)[16]>(from)));
    __builtin_memcpy(to, &floats, sizeof(floats));
    from = static_cast<const char*>(from) + 16;
  }
#endif
  if (dtype == Dtype::kUInt8) return convert(uint8_t{});
  if (dtype == Dtype::kInt8) return convert(int8_t{});
  with_element_type(dtype, convert);
}

// Codes [first, first + count) as Real: where they lie if they are stored so, or else in `widened`.
template <class Real>
VQ_INLINE Codes<Real> read_codes(const Rows& stored, int64_t first, int64_t count, Real* widened) {
  if (__builtin_expect(stored.dtype == kDtypeOf<Real>, 1)) {
    return {codes_of<Real>(stored)[first], count, stored.dim, stored.row_stride};
  }
  for (int64_t i = 0; i < count; ++i) {
    widen(stored.row(0, first + i), stored.dtype, stored.dim, widened + i * stored.dim);
  }
  return {widened, count, stored.dim, stored.dim};
}

template <class Real>
VQ_INLINE const Real* read_code(const Rows& stored, int64_t code, Real* widened) {
  return read_codes(stored, code, 1, widened).data;
}

template <class Real>
void store_as(const Real* from, int64_t dim, Dtype dtype, void* to) {
  with_element_type(dtype, [=](auto element) {
    using Element = decltype(element);
    for (int64_t i = 0; i < dim; ++i) static_cast<Element*>(to)[i] = Element(from[i]);
  });
}

template <class Real>
uint32_t hash(const Real* row, int64_t dim) {
  uint32_t sum = 0, salt = 0;
  for (int64_t i = 0; i < dim * int64_t(sizeof(Real) / 4); ++i, salt += 0x9E3779B9) {
    uint32_t word;
    __builtin_memcpy(&word, reinterpret_cast<const char*>(row) + 4 * i, 4);
    word = ((word ^ word >> 16) + salt) * 0x85EBCA6B;
    sum += word ^ word >> 15;
  }
  return sum;
}

template <class Real>
void accumulate(const Real* row, const Real* origin, double weight, int64_t dim,
                double* __restrict sum) {
  if (origin) {
    for (int64_t i = 0; i < dim; ++i) sum[i] += weight * (double(row[i]) - double(origin[i]));
  } else {
    for (int64_t i = 0; i < dim; ++i) sum[i] += weight * double(row[i]);
  }
}

template <class Real>
void add_difference(const Real* upstream, Real scale, const Real* x, const Real* code, int64_t dim,
                    Real* __restrict out) {
  if (upstream) {
    for (int64_t i = 0; i < dim; ++i) out[i] = upstream[i] + scale * (x[i] - code[i]);
  } else {
    for (int64_t i = 0; i < dim; ++i) out[i] = scale * (x[i] - code[i]);
  }
}

}  // namespace vqcore::cpu::VQCORE_ISA
