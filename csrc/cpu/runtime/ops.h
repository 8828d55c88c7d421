// The CPU's launchers. Each may throw Interrupted.
#pragma once

#include "common/backend.h"

namespace vqcore::cpu {

VQCORE_OPS(VQCORE_DECLARE_LAUNCHER)

}  // namespace vqcore::cpu
