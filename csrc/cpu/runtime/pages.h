// Cheaper first writes to a large new array.
#pragma once

#include <sys/mman.h>

#include "common/inline.h"

namespace vqcore::cpu {

// From this size on, an array fits in no cache, and glibc takes it from the system anew each time.
constexpr int64_t kLargeArrayBytes = 32 << 20;

// From this size on, reading an array at random misses the page tables' cache.
constexpr int64_t kScatteredArrayBytes = 8 << 20;

// Or it faults once for each 4 KB, which in `vqcore bench softmax` took longer than all the
// arithmetic. A refusal is harmless.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes,
                              [[maybe_unused]] int64_t least_bytes = kLargeArrayBytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < least_bytes) return;
  const intptr_t begin = round_up(intptr_t(data), kHugePage);
  const intptr_t end = (intptr_t(data) + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace vqcore::cpu
