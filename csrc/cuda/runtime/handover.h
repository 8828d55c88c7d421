// How the blocks of one launch wait for each other's work, with no cooperative launch.
//
// Blocks draw jobs from a counter, in an order in which a job needs only earlier ones. So a job
// waits only for jobs that running blocks have already drawn, however few blocks are resident.
#pragma once

#include "cuda/runtime/warp.h"

namespace vqcore::cuda {

// Afterwards the block sees all that was written before the steps that it waited for.
VQ_DEVICE void wait_for(const volatile int* progress, int steps) {
  if (threadIdx.x == 0) {
    while (*progress < steps) continue;
    __threadfence();
  }
  __syncthreads();
}

// Publishes the block's writes as one more step. If that makes `steps`, it returns true, and the
// block sees what the steps before it published.
VQ_DEVICE bool step_reaches(int* progress, int steps) {
  __syncthreads();
  bool reaches = false;
  if (threadIdx.x == 0) {
    __threadfence();
    reaches = atomicAdd(progress, 1) + 1 == steps;
    __threadfence();
  }
  return __syncthreads_or(reaches);
}

}  // namespace vqcore::cuda
