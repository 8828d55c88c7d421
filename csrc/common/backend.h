// The seam between torch and the kernels: neither side includes the other's headers.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "common/k_means_params.h"
#include "common/quantize_params.h"
#include "common/search_params.h"
#include "common/softmax_params.h"

namespace vqcore {

// A caller's mistake. An exception's type does not survive every torch's dispatcher, so
// vqcore/ops/extension.py makes the ValueError from the prefix.
struct InvalidArgument : std::runtime_error {
  explicit InvalidArgument(const std::string& message)
      : std::runtime_error("invalid argument: " + message) {}
};

// What the host framework lends a launcher for the length of one call.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // Uninitialised memory on the op's device. On a GPU it may be released while kernels on
  // stream() still use it: the allocator is ordered by that stream.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;

  // Whether a tool watches the ends of allocations, so that each array should have its own.
  virtual bool checks_allocations() { return false; }

  // A cudaStream_t, or null on the CPU.
  virtual void* stream() = 0;

  virtual int threads() = 0;

  // Calls `worker` `count` times, at once where threads are free. Nested calls run in turn.
  virtual void run_workers(int count, const std::function<void()>& worker) = 0;

  // True once the user has pressed Ctrl-C; return early, with any outputs. Cheap, on any thread.
  virtual bool interrupted() = 0;
};

// Every op, with what its launcher takes. Each backend defines a function of the same name.
#define VQCORE_OPS(OP)                                   \
  OP(nearest, SearchParams)                              \
  OP(residual_nearest, ResidualParams)                   \
  OP(within, WithinParams)                               \
  OP(prepare, PrepareParams)                             \
  OP(quantize, QuantizeParams)                           \
  OP(quantize_backward, QuantizeBackwardParams)          \
  OP(cluster_sums, ClusterSumsParams)                    \
  OP(moving_averages, MovingAverageParams)               \
  OP(lloyd, LloydParams)                                 \
  OP(seed_centroids, SeedParams)                         \
  OP(reduce_candidates, ReduceCandidatesParams)          \
  OP(assign, AssignParams)                               \
  OP(tally, TallyParams)                                 \
  OP(refill, RefillParams)                               \
  OP(uniform, UniformParams)                             \
  OP(tensor_core_sums, TensorCoreSumsParams)             \
  OP(cross_entropy, CrossEntropyParams)                  \
  OP(cross_entropy_backward, CrossEntropyBackwardParams) \
  OP(top_words, TopWordsParams)

#define VQCORE_DECLARE_LAUNCHER(name, Params) void name(const Params& params, Runtime& runtime);

struct Backend {
#define VQCORE_MEMBER(name, Params) void (*name)(const Params&, Runtime&);
  VQCORE_OPS(VQCORE_MEMBER)
#undef VQCORE_MEMBER
};

// Each shared object defines this once, for its own device.
const Backend& backend();

}  // namespace vqcore
