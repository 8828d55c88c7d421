#include "cuda/runtime/ops.h"

namespace vqcore {

const Backend& backend() {
#define VQCORE_ENTRY(name, Params) cuda::name,
  static const Backend table{VQCORE_OPS(VQCORE_ENTRY)};
  return table;
}

}  // namespace vqcore
