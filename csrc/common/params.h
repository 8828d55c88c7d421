// What the launchers of all features share. Their own structs are in the *_params.h beside this.
// B problems, N rows, K codes, d dimensions. B and N may be 0, and K and d are at least 1.
// Pointers are aligned to their element and no more. Plain pointers are to contiguous arrays.
// "Real" is float, or double when either operand is: see working_dtype.
#pragma once

#include "common/dtypes.h"

namespace vqcore {

// The longest row for which the float32 error bounds hold.
constexpr int64_t kMaxDim = 1 << 22;

// Kernels number the codes with 32 bits, and pad a codebook by less than 1024 of them.
constexpr int64_t kMaxCodes = (int64_t(1) << 31) - 1024;

// Of one tensor. It is more than any memory holds, and a size in bytes stays far below 2^63 however
// it is padded. vqcore/ops/arguments.py has the same three limits.
constexpr int64_t kMaxElements = int64_t(1) << 40;

// A (batch, count, dim) array whose last axis is contiguous. Strides are in elements and may be 0.
struct Rows {
  const void* data;
  Dtype dtype;
  int64_t batch, count, dim;
  int64_t batch_stride, row_stride;

  VQ_INLINE const void* row(int64_t problem, int64_t index) const {
    return static_cast<const char*>(data) +
           (problem * batch_stride + index * row_stride) * element_size(dtype);
  }

  // One problem, as a batch of one.
  VQ_INLINE Rows problem(int64_t index) const {
    return {row(index, 0), dtype, 1, count, dim, 0, row_stride};
  }
};

}  // namespace vqcore
