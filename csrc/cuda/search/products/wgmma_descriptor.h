// How wgmma is told where an operand lies in shared memory.
#pragma once

#include "common/inline.h"

namespace vqcore::cuda::wgmma {

// For vectors of 64 bytes, one after another from a multiple of 512, with their pieces swizzled as
// in search/packed.h. `address` is that of the first vector's first or third piece, unswizzled.
VQ_INLINE constexpr uint64_t descriptor(uint32_t address) {
  constexpr uint64_t kUnusedStride = 1, kEightVectors = 512 / 16, kSwizzleOf64Bytes = 2;
  return (address & 0x3ffff) / 16 | kUnusedStride << 16 | kEightVectors << 32 |
         kSwizzleOf64Bytes << 62;
}

}  // namespace vqcore::cuda::wgmma
