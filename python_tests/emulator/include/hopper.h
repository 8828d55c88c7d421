// Hopper's asynchronous instructions. Each takes effect as late as it may, and what it will write
// holds poison until then. csrc/cuda/ptx_hopper.h says what they do.
#pragma once

#include "emulator.h"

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

// test_cute.py holds these two to NVIDIA's own layouts. Vectors have their depth contiguous.
constexpr uint32_t operand_address(uint64_t descriptor, int vector, int depth) {
  const auto field = [=](int first_bit) { return uint32_t(descriptor >> first_bit & 0x3fff) * 16; };
  const int mode = int(descriptor >> 62), width = mode ? 256 >> mode : 16;
  const uint32_t address = field(0) + vector / 8 * field(32) + vector % 8 * width +
                           (mode ? 2 * depth : depth / 8 * field(16) + depth % 8 * 2);
  return address ^ (address >> 3 & (width - 16));
}

struct Place {
  int row, column;
};

constexpr Place place_of_sum(int thread, int i) {
  return {thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2};
}

}  // namespace emulator

#pragma GCC visibility pop
