// All inline PTX, one instruction a wrapper. Below, g = lane / 4 and t = lane % 4.
#pragma once

#include <cstdint>

// Code for sm_75 never reaches these instructions: see Device::has_tensor_path.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define VQ_ASM_SM80(...) __trap()
#else
#define VQ_ASM_SM80(...) asm volatile(__VA_ARGS__)
#endif

namespace vqcore::cuda::ptx {

// sums (16 x 8) += a (16 x 16) * b (16 x 8), float16 into float32. The whole warp calls it.
//   a[i]     row g + 8 (i % 2), columns 2t + 8 (i / 2) and the next
//   b0, b1   column g, rows 2t and the next; rows 2t + 8 and the next
//   sums[i]  row g + 8 (i / 2), column 2t + i % 2
__device__ __forceinline__ void mma_m16n8k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  VQ_ASM_SM80(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]),
      "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
      "r"(b0), "r"(b1));
}

// The same from bfloat16.
__device__ __forceinline__ void mma_m16n8k16_bf16(float (&sums)[4], const uint32_t (&a)[4],
                                                  uint32_t b0, uint32_t b1) {
  VQ_ASM_SM80(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]),
      "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
      "r"(b0), "r"(b1));
}

// Lane 8j + r points at row r of matrix j: 16 aligned bytes of shared memory. fragment[j] gets
// bytes 4t to 4t + 3 of matrix j's row g. The whole warp calls it.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(uint32_t(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// The same, but fragment[j] gets 16-bit element g of matrix j's rows 2t and 2t + 1.
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(uint32_t(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// Starts a copy of 16 bytes. Both addresses are aligned to 16.
__device__ __forceinline__ void cp_async_16(void* shared, const void* global) {
  VQ_ASM_SM80("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(
                  uint32_t(__cvta_generic_to_shared(shared))),
              "l"(__cvta_generic_to_global(global)) : "memory");
}

// Closes this thread's copies since the last commit into a group, which may be empty.
__device__ __forceinline__ void cp_async_commit() {
  VQ_ASM_SM80("cp.async.commit_group;" : : : "memory");
}

// Waits for all but this thread's latest kPending groups. Other threads need a barrier as well.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  VQ_ASM_SM80("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Two float16 values in one word, each rounded to nearest even.
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  uint32_t pair = 0;
  VQ_ASM_SM80("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace vqcore::cuda::ptx
