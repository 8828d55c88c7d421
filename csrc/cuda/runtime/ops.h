// The launchers of the backend table. The structs in common/ have their contracts.
#pragma once

#include "common/backend.h"

namespace vqcore::cuda {

VQCORE_OPS(VQCORE_DECLARE_LAUNCHER)

}  // namespace vqcore::cuda
