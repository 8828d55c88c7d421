// AVX2 with FMA: 32 bytes take two instructions.
#pragma once

#include "cpu/isa/sets/ymm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/short_sums.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<ShortSums, Real>
