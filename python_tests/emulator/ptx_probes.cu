// One kernel for each wrapper in ptx.h, built for a GPU or for the emulator. Each hands registers
// over as they are, by thread, so that the layouts are stated in test_ptx.py alone.
#include <cstdio>

#include "cuda/runtime/launch.h"
#include "cuda/runtime/ptx.h"

namespace {

using namespace vqcore::cuda;

constexpr int kLanes = 32, kProblems = 64, kStages = 3;

struct alignas(16) Row {
  uint32_t words[4];
};

__device__ int thread_index() { return blockIdx.x * kLanes + threadIdx.x; }

__global__ void mma_kernel(const uint32_t (*a)[4], const uint32_t (*b)[2], float (*sums)[4]) {
  const int i = thread_index();
  ptx::mma_m16n8k16(sums[i], a[i], b[i][0], b[i][1]);
}

__global__ void mma_bf16_kernel(const uint32_t (*a)[4], const uint32_t (*b)[2], float (*sums)[4]) {
  const int i = thread_index();
  ptx::mma_m16n8k16_bf16(sums[i], a[i], b[i][0], b[i][1]);
}

__device__ const Row* stage_and_choose(const Row* rows, const int* chosen) {
  auto& tile = shared_memory<Row[kLanes]>();
  const int i = thread_index();
  tile[threadIdx.x] = rows[i];
  __syncwarp();
  return &tile[chosen[i]];
}

__global__ void ldmatrix_kernel(const Row* rows, const int* chosen, uint32_t (*fragments)[4]) {
  ptx::ldmatrix_x4(fragments[thread_index()], stage_and_choose(rows, chosen));
}

__global__ void ldmatrix_trans_kernel(const Row* rows, const int* chosen,
                                      uint32_t (*fragments)[4]) {
  ptx::ldmatrix_x4_trans(fragments[thread_index()], stage_and_choose(rows, chosen));
}

// Three groups in flight. After each wait, a lane reads what the opposite lane copied.
__global__ void cp_async_kernel(const Row (*rows)[kStages], Row (*seen)[kStages]) {
  auto& tile = shared_memory<Row[kStages][kLanes]>();
  const int i = thread_index();
  for (int stage = 0; stage < kStages; ++stage) {
    ptx::cp_async_16(&tile[stage][threadIdx.x], &rows[i][stage]);
    ptx::cp_async_commit();
  }
  const auto read = [&](int stage) {
    __syncwarp();
    seen[i][stage] = tile[stage][kLanes - 1 - threadIdx.x];
  };
  ptx::cp_async_wait<2>();
  read(0);
  ptx::cp_async_commit();  // an empty group counts too
  ptx::cp_async_wait<2>();
  read(1);
  ptx::cp_async_wait<0>();
  read(2);
}

__global__ void pack_halves_kernel(const float (*values)[2], uint32_t* pairs) {
  const int i = thread_index();
  pairs[i] = ptx::pack_halves(values[i][0], values[i][1]);
}

__global__ void half_to_float_kernel(const uint16_t* bits, float* values) {
  values[thread_index()] = ptx::half_to_float(bits[thread_index()]);
}

template <class... Arrays, size_t... kIndices>
void run(void (*kernel)(Arrays...), void* const* arrays, void* stream,
         std::index_sequence<kIndices...>) try {
  launch(kernel, kProblems, kLanes, kStages * kLanes * sizeof(Row), stream,
         static_cast<Arrays>(arrays[kIndices])...);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());  // it cannot cross ctypes
}

}  // namespace

#define PROBE(name, array_count)                                                                   \
  extern "C" __attribute__((visibility("default"))) void name(void* const* arrays, void* stream) { \
    run(name##_kernel, arrays, stream, std::make_index_sequence<array_count>());                   \
  }

PROBE(mma, 3)
PROBE(mma_bf16, 3)
PROBE(ldmatrix, 3)
PROBE(ldmatrix_trans, 3)
PROBE(cp_async, 2)
PROBE(pack_halves, 2)
PROBE(half_to_float, 2)
