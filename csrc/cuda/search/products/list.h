// The tile products on tensor cores, best first. All multiply the operands of float16.h.
//
// Each has a plan, made from a search and a device. It says whether it serves() them, and gives
// its tiling() and launches its screen().
#pragma once

#include "cuda/search/products/mma.h"
#include "cuda/search/products/wgmma.h"

#define VQCORE_TENSOR_PLANS(PLAN) PLAN(WgmmaPlan) PLAN(MmaPlan)

namespace vqcore::cuda {

// Calls `function` with the first plan that serves this device.
template <class Function>
void with_tensor_plan(const Search& search, Function function) {
  const Device device = current_device();
#define VQCORE_CASE(Plan) \
  if (Plan::serves(search, device)) return function(Plan(search, device));
  VQCORE_TENSOR_PLANS(VQCORE_CASE)
#undef VQCORE_CASE
  throw std::logic_error("vqcore has no tile product for this GPU's tensor cores");
}

}  // namespace vqcore::cuda
