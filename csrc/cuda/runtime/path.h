// VQCORE_CUDA_PATH overrides a launcher's choice between tensor cores and plain arithmetic.
#pragma once

#include <cstdlib>

#include "common/backend.h"

namespace vqcore::cuda {

// kWgmma is kTensor, with the search on Hopper's own instructions.
enum class Path { kEither, kPlain, kTensor, kWgmma };

inline Path forced_path() {
  const char* setting = std::getenv("VQCORE_CUDA_PATH");
  const std::string forced = setting ? setting : "";
  if (forced.empty()) return Path::kEither;
  if (forced == "plain") return Path::kPlain;
  if (forced == "tensor") return Path::kTensor;
  if (forced == "wgmma") return Path::kWgmma;
  throw InvalidArgument("VQCORE_CUDA_PATH must be plain, tensor or wgmma, got " + forced);
}

inline bool forces_tensor_cores(Path path) { return path == Path::kTensor || path == Path::kWgmma; }

}  // namespace vqcore::cuda
