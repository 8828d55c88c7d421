// AVX-512 without VNNI, as in Skylake: 64 bytes take two instructions.
#pragma once

#include "cpu/isa/sets/zmm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/short_sums.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<ShortSums, Real>
