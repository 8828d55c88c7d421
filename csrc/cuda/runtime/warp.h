// Where a thread stands, and reductions in a fixed order. Every thread gets the result.
#pragma once

#include <cmath>

#include "common/inline.h"
#include "cuda/runtime/launch.h"

#define VQ_DEVICE __device__ __forceinline__

namespace vqcore::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

// The block size of every kernel that does not name its own.
constexpr int kBlock = 256;
constexpr int kBlockWarps = kBlock / kWarp;

// The 64-bit integer that atomicAdd takes.
using Counter = unsigned long long;

VQ_DEVICE int lane() { return threadIdx.x % kWarp; }
VQ_DEVICE int warp_in_block() { return threadIdx.x / kWarp; }
VQ_DEVICE int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
VQ_DEVICE int64_t warp_in_grid() { return thread_in_grid() / kWarp; }

// How many of the lanes before this one are in `lanes`.
VQ_DEVICE int rank_among(unsigned lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

// `active` is null, or says for each problem of a batch whether it is still being solved.
VQ_DEVICE bool is_active(const int* active, int64_t problem) { return !active || active[problem]; }

template <class T>
VQ_DEVICE bool is_finite(T value) {
  return value - value == 0;
}

struct Add {
  template <class T>
  VQ_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Least {
  template <class T>
  VQ_DEVICE T operator()(T a, T b) const {
    return lesser(a, b);
  }
};

struct Greatest {
  template <class T>
  VQ_DEVICE T operator()(T a, T b) const {
    return greater(a, b);
  }
};

// Combines the lanes that are a multiple of kStride apart.
template <int kStride = 1, class T, class Combine>
VQ_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int step = kWarp / 2; step >= kStride; step /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

// Combines this lane with those before it.
template <class T, class Combine>
VQ_DEVICE T warp_scan(T value, Combine combine) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T before = __shfl_up_sync(kWholeWarp, value, step);
    if (lane() >= step) value = combine(value, before);
  }
  return value;
}

template <class T>
VQ_DEVICE T warp_running_sum(T value) {
  return warp_scan(value, Add{});
}

// Replaces each value by the sum of those before it, and returns the total.
template <class T>
VQ_DEVICE T warp_accumulate(T* values, int64_t count) {
  T total = 0;
  for (int64_t i = lane(); i - lane() < count; i += kWarp) {
    const T value = i < count ? values[i] : 0;
    const T running = total + warp_running_sum(value);
    if (i < count) values[i] = running - value;
    total = __shfl_sync(kWholeWarp, running, kWarp - 1);
  }
  return total;
}

VQ_DEVICE double warp_total(const double* values, int64_t count) {
  double sum = 0;
  for (int64_t i = lane(); i < count; i += kWarp) sum += values[i];
  return warp_reduce(sum, Add{});
}

// The shared memory of a kernel that calls block_reduce.
struct ReductionShared {
  uint64_t warps[kWarp];
};

// For 8-byte types. It begins and ends with the block's writes visible to all its threads.
template <class T, class Combine>
VQ_DEVICE T block_reduce(T value, Combine combine) {
  ReductionShared& shared = shared_memory<ReductionShared>();
  value = warp_reduce(value, combine);
  if (lane() == 0) shared.warps[warp_in_block()] = bit_cast<uint64_t>(value);
  __syncthreads();
  value = bit_cast<T>(shared.warps[0]);
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
    value = combine(value, bit_cast<T>(shared.warps[warp]));
  }
  __syncthreads();
  return value;
}

VQ_DEVICE double block_total(const double* values, int64_t count) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += values[i];
  return block_reduce(sum, Add{});
}

}  // namespace vqcore::cuda
