// The inline PTX that only sm_90a has, one instruction a wrapper.
#pragma once

#include <cstdint>

// Code for other targets never reaches these instructions: see Device::has_wgmma.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define VQ_ASM_SM90A(...) __trap()
#else
#define VQ_ASM_SM90A(...) asm volatile(__VA_ARGS__)
#endif

namespace vqcore::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return uint32_t(__cvta_generic_to_shared(shared));
}

// A phase ends once it has had `arrivals` arrivals, and all the bytes that they said to expect.
__device__ __forceinline__ void mbarrier_init(uint64_t* barrier, int arrivals) {
  VQ_ASM_SM90A("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(barrier)),
               "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint64_t* barrier) {
  VQ_ASM_SM90A(
      "mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expecting(uint64_t* barrier, int bytes) {
  VQ_ASM_SM90A(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(shared_address(barrier)),
      "r"(bytes) : "memory");
}

// Waits for the end of the phase of this parity. The phase before the first counts as odd.
__device__ __forceinline__ void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  VQ_ASM_SM90A(
      "{\n"
      ".reg .pred done;\n"
      "WAIT:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra WAIT;\n"
      "}" : : "r"(shared_address(barrier)),
      "r"(parity) : "memory");
}

// Has the tensor memory accelerator copy a multiple of 16 aligned bytes, and count them to
// `barrier`.
__device__ __forceinline__ void copy_bulk(void* shared, const void* global, int bytes,
                                          uint64_t* barrier) {
  VQ_ASM_SM90A(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" : : "r"(
          shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes),
      "r"(shared_address(barrier)) : "memory");
}

// Lets bulk copies and wgmma see this thread's ordinary writes to shared memory, after a barrier.
__device__ __forceinline__ void fence_async_proxy() {
  VQ_ASM_SM90A("fence.proxy.async.shared::cta;" : : : "memory");
}

// Every thread of a warpgroup, four aligned warps, calls each of the rest.
template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  VQ_ASM_SM90A("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  VQ_ASM_SM90A("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

// Comes between other instructions' use of some sums and a wgmma's.
__device__ __forceinline__ void wgmma_fence() {
  VQ_ASM_SM90A("wgmma.fence.sync.aligned;" : : : "memory");
}

// Starts sums (64 x 128) += a (64 x 16) * b (128 x 16) transposed, float16 into float32. Both are
// in shared memory, as their descriptors say. For warp w, g = lane / 4 and t = lane % 4:
//   sums[i]  row 16w + g + 8 (i / 2 % 2), column 8 (i / 4) + 2t + i % 2
__device__ __forceinline__ void wgmma_m64n128k16(float (&sums)[64], uint64_t a, uint64_t b) {
#define VQ_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define VQ_SIXTEEN(i) VQ_FOUR(i), VQ_FOUR(i + 4), VQ_FOUR(i + 8), VQ_FOUR(i + 12)
  VQ_ASM_SM90A(
      "{\n"
      ".reg .pred adds;\n"
      "setp.eq.u32 adds, 0, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, %64, %65, adds, 1, 1, 0, 0;\n"
      "}" : VQ_SIXTEEN(0),
      VQ_SIXTEEN(16), VQ_SIXTEEN(32), VQ_SIXTEEN(48) : "l"(a), "l"(b) : "memory");
#undef VQ_SIXTEEN
#undef VQ_FOUR
}

__device__ __forceinline__ void wgmma_commit() {
  VQ_ASM_SM90A("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Waits for all but the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  VQ_ASM_SM90A("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// No instruction. It keeps the compiler from moving its own use of the sums past a fence or a wait.
__device__ __forceinline__ void pin(float (&sums)[64]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum) : : "memory");
}

}  // namespace vqcore::cuda::ptx
