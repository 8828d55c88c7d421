// Hopper's asynchronous instructions. Each takes effect as late as it may, and what it will write
// holds poison until then. csrc/cuda/runtime/ptx_hopper.h says what they do.
#pragma once

#include "emulator.h"
#include "wgmma_layouts.h"

#pragma GCC visibility push(default)

namespace emulator {

// Dynamic shared memory is aligned to no more than CUDA promises.
constexpr uint32_t kFirstSharedAddress = 1024 + 128;

uint32_t shared_address(const void* shared);

void mbarrier_init(uint64_t* barrier, int arrivals, Site site = {});
void mbarrier_arrive(uint64_t* barrier, int expected_bytes, Site site);
void mbarrier_wait(uint64_t* barrier, uint32_t parity, Site site = {});
void copy_bulk(void* shared, const void* global, int bytes, uint64_t* barrier, Site site = {});
void fence_async_proxy();
void set_registers(int count, Site site);

void wgmma_fence(Site site = {});
void wgmma_m64n128k16(float (&sums)[64], uint64_t a, uint64_t b, Site site = {});
void wgmma_commit(Site site = {});
void wgmma_wait(int pending_groups, Site site);

}  // namespace emulator

#pragma GCC visibility pop
