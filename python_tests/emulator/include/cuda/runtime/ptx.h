// The host twin of csrc/cuda/runtime/ptx.h. test_ptx.py holds both to the same results.
#pragma once

#include "common/dtypes.h"
#include "emulator.h"

namespace vqcore::cuda::ptx {

inline void mma_m16n8k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                         emulator::Site site = {}) {
  const uint32_t b[] = {b0, b1};
  emulator::multiply_accumulate(sums, a, b, emulator::Format::kFloat16, site);
}

inline void mma_m16n8k16_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                              emulator::Site site = {}) {
  const uint32_t b[] = {b0, b1};
  emulator::multiply_accumulate(sums, a, b, emulator::Format::kBFloat16, site);
}

inline void ldmatrix_x4(uint32_t (&fragment)[4], const void* shared_row, emulator::Site site = {}) {
  emulator::load_matrices(fragment, shared_row, false, site);
}

inline void ldmatrix_x4_trans(uint32_t (&fragment)[4], const void* shared_row,
                              emulator::Site site = {}) {
  emulator::load_matrices(fragment, shared_row, true, site);
}

inline void cp_async_16(void* shared, const void* global, emulator::Site site = {}) {
  emulator::start_copy(shared, global, site);
}

inline void cp_async_commit() { emulator::commit_copies(); }

template <int kPending>
void cp_async_wait() {
  emulator::wait_for_copies(kPending);
}

inline uint32_t pack_halves(float low, float high, emulator::Site site = {}) {
  emulator::require_architecture(80, "cvt.f16x2", site);
  return Float16(low).bits | uint32_t(Float16(high).bits) << 16;
}

inline float half_to_float(uint16_t bits) { return bit_cast<Float16>(bits); }

}  // namespace vqcore::cuda::ptx
