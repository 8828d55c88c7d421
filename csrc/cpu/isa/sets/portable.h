// Any CPU. It screens in float32 only.
#pragma once

#include "cpu/isa/sets/xmm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/rounded.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<WideFormat, Real>
