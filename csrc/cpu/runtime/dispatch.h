// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/kernels.h"

namespace vqcore::cpu {

// Those that were built and that this machine runs, fastest first.
std::vector<std::string> available_isas();

const char* current_isa();

// Uses the fastest available one that is no higher than `name`. Not while an op is running.
void limit_isa(const std::string& name);

// For tests, whose inputs mostly have so few codes that they would never reach the screen.
inline bool always_screens = false;

// The same for the sketch, which they would be too small to pay for.
inline bool always_sketches = false;

const KernelTable& kernel_table();

template <class Real>
const Kernels<Real>& kernels() {
  if constexpr (sizeof(Real) == 8) {
    return kernel_table().float64;
  } else {
    return kernel_table().float32;
  }
}

}  // namespace vqcore::cpu
