// One kernel that uses each wrapper in ptx_hopper.h, built for a GPU or for the emulator. It hands
// memory and registers over as they are, so that the layouts are stated in test_ptx_hopper.py
// alone.
#include <cstdio>

#include "cuda/runtime/launch.h"
#include "cuda/runtime/ptx_hopper.h"
#include "cuda/search/products/wgmma_descriptor.h"

namespace {

using namespace vqcore::cuda;

constexpr int kProblems = 16, kGroup = 128, kAlignment = 1024;

struct Operands {
  uint16_t a[64 * 32], b[128 * 32];
};

struct Shared {
  Operands operands;
  uint64_t full, empty;
};

// The last warpgroup brings two sets of operands, one after the other, to the same place. The first
// multiplies both halves of each.
__global__ void __launch_bounds__(3 * kGroup, 1)
    wgmma_kernel(const Operands (*operands)[2], float (*all_sums)[kGroup][64]) {
  char* memory = &shared_memory<char>();
  Shared& shared = *reinterpret_cast<Shared*>(memory + -ptx::shared_address(memory) % kAlignment);
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(&shared.full, 1);
    ptx::mbarrier_init(&shared.empty, kGroup);
    ptx::fence_async_proxy();
  }
  __syncthreads();

  if (threadIdx.x >= kGroup) {
    ptx::give_up_registers<40>();
    for (int lap = 0; lap < 2 && threadIdx.x == 2 * kGroup; ++lap) {
      ptx::mbarrier_wait(&shared.empty, lap ^ 1);
      ptx::mbarrier_arrive_expecting(&shared.full, sizeof(Operands));
      ptx::copy_bulk(&shared.operands, &operands[blockIdx.x][lap], sizeof(Operands), &shared.full);
    }
  } else {
    ptx::take_registers<232>();
    float sums[64];
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i] = all_sums[blockIdx.x][threadIdx.x][i];
    for (int lap = 0; lap < 2; ++lap) {
      ptx::mbarrier_wait(&shared.full, lap);
      ptx::pin(sums);
      ptx::wgmma_fence();
#pragma unroll
      for (int depth = 0; depth < 32; depth += 16) {
        ptx::wgmma_m64n128k16(sums,
                              wgmma::descriptor(ptx::shared_address(shared.operands.a + depth)),
                              wgmma::descriptor(ptx::shared_address(shared.operands.b + depth)));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      ptx::mbarrier_arrive(&shared.empty);
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) all_sums[blockIdx.x][threadIdx.x][i] = sums[i];
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void wgmma_sums(void* const* arrays,
                                                                  void* stream) try {
  launch(wgmma_kernel, kProblems, 3 * kGroup, sizeof(Shared) + kAlignment, stream,
         static_cast<const Operands(*)[2]>(arrays[0]),
         static_cast<float (*)[kGroup][64]>(arrays[1]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());  // it cannot cross ctypes
}
