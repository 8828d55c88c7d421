#include "cpu/runtime/ops.h"
#include "cpu/runtime/parallel.h"

namespace vqcore {
namespace {

template <auto kLauncher, class Params>
void until_interrupted(const Params& params, Runtime& runtime) {
  try {
    kLauncher(params, runtime);
  } catch (const cpu::Interrupted&) {
    // The runtime has queued the exception that the user will see.
  }
}

}  // namespace

const Backend& backend() {
#define VQCORE_ENTRY(name, Params) until_interrupted<cpu::name>,
  static const Backend kBackend{VQCORE_OPS(VQCORE_ENTRY)};
  return kBackend;
}

}  // namespace vqcore
