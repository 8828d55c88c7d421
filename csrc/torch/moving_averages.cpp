// Registers the moving-average step. The schema is in vqcore/ops/sums.py.
#include "torch/registration.h"

namespace vqcore {
namespace {

// Returns the largest of the idle steps.
Tensor moving_averages(Tensor x, Tensor indices, OptionalTensor codebook, Tensor weights,
                       Tensor recent_counts, Tensor idle_steps, double decay) {
  const RowsArgument in(x, "x", x.dim() == 3);
  require(in.rows().dtype != Dtype::kFloat64, "x must not be float64");
  require(weights.dim() > 0 && weights.numel() > 0, "weights must have shape (K,) or (B, K), got ",
          shape_of(weights));
  const int64_t k = weights.size(weights.dim() - 1);
  indices = *in.matching(indices, "indices", in.row_shape(), ScalarType::Long);
  const auto writable = [&](const Tensor& state, const char* name, Shape each, ScalarType type) {
    require(state.is_contiguous(), name, " must be contiguous");
    return in.matching(state, name, in.problem_shape(each), type)->mutable_data_ptr();
  };
  const auto floats = [&](const Tensor& state, const char* name, Shape each) {
    return static_cast<float*>(writable(state, name, each, ScalarType::Float));
  };
  auto* idle = static_cast<int64_t*>(writable(idle_steps, "idle_steps", {k}, ScalarType::Long));
  Tensor longest = in.make({}, ScalarType::Long);
  launch(backend().moving_averages, in,
         {in.rows(), indices.const_data_ptr<int64_t>(), k, decay,
          codebook ? floats(*codebook, "codebook", {k, in.rows().dim}) : nullptr,
          floats(weights, "weights", {k}), floats(recent_counts, "recent_counts", {k}), idle,
          longest.mutable_data_ptr<int64_t>()});
  return longest;
}

}  // namespace

VQCORE_REGISTER(VQCORE_LIBRARY, VQCORE_DISPATCH_KEY, library) {
  library.impl("_moving_averages", TORCH_BOX(&moving_averages));
}

}  // namespace vqcore
