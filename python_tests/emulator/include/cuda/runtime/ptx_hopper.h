// The host twin of csrc/cuda/runtime/ptx_hopper.h. test_ptx_hopper.py holds both to the same
// results.
#pragma once

#include "hopper.h"

namespace vqcore::cuda::ptx {

using emulator::copy_bulk;
using emulator::fence_async_proxy;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;
using emulator::shared_address;
using emulator::wgmma_commit;
using emulator::wgmma_fence;
using emulator::wgmma_m64n128k16;

inline void mbarrier_arrive(uint64_t* barrier, emulator::Site site = {}) {
  emulator::mbarrier_arrive(barrier, 0, site);
}

inline void mbarrier_arrive_expecting(uint64_t* barrier, int bytes, emulator::Site site = {}) {
  emulator::mbarrier_arrive(barrier, bytes, site);
}

template <int kRegisters>
void give_up_registers(emulator::Site site = {}) {
  emulator::set_registers(kRegisters, site);
}

template <int kRegisters>
void take_registers(emulator::Site site = {}) {
  emulator::set_registers(kRegisters, site);
}

template <int kPending>
void wgmma_wait(emulator::Site site = {}) {
  emulator::wgmma_wait(kPending, site);
}

inline void pin(float (&)[64]) {}

}  // namespace vqcore::cuda::ptx
