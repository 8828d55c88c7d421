// NEON with smmla, as in Graviton 3 and Grace: 32 products of bytes to an instruction.
#pragma once

#include "cpu/isa/sets/xmm.h"

#define VQCORE_NARROW_HEADER "cpu/isa/products/byte_matrices.h"
#define VQCORE_NARROW_PRODUCT rounded::kProduct<ByteMatrices, Real>
