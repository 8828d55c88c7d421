// Registers the quantizers' ops: check, allocate, launch. The schemas are in vqcore/ops.
#include <tuple>

#include "torch/database.h"

namespace vqcore {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> quantize(Tensor x, Tensor codebook, OptionalTensor mask,
                                                    OptionalTensor packed, int64_t metric) {
  const SearchOperands in(x, codebook, packed, metric);
  mask = in.x.matching(mask, "mask", in.x.row_shape(), ScalarType::Bool);
  Tensor quantized = in.x.make(in.x.shape(), x.scalar_type());
  Tensor indices = in.x.make(in.x.row_shape(), ScalarType::Long);
  Tensor commitment_loss = in.x.make({}, scalar_type_of(in.working));
  Tensor codebook_loss = in.x.make({}, scalar_type_of(in.working));
  launch(backend().quantize, in.x,
         {in.x.rows(), in.database(), in.metric, data_or_null<bool>(mask),
          quantized.mutable_data_ptr(), indices.mutable_data_ptr<int64_t>(),
          commitment_loss.mutable_data_ptr(), codebook_loss.mutable_data_ptr()});
  return {quantized, indices, commitment_loss, codebook_loss};
}

// A gradient that nothing flows into comes back with shape (0,).
std::tuple<Tensor, Tensor> quantize_backward(Tensor x, Tensor codebook, OptionalTensor mask,
                                             Tensor indices, OptionalTensor grad_quantized,
                                             OptionalTensor grad_commitment,
                                             OptionalTensor grad_codebook_loss) {
  const Operands in(x, codebook, "codebook");
  const ScalarType real = scalar_type_of(in.working);
  mask = in.x.matching(mask, "mask", in.x.row_shape(), ScalarType::Bool);
  indices = *in.x.matching(indices, "indices", in.x.row_shape(), ScalarType::Long);
  grad_commitment = in.x.matching(grad_commitment, "grad_commitment_loss", {}, real);
  grad_codebook_loss = in.x.matching(grad_codebook_loss, "grad_codebook_loss", {}, real);
  std::optional<RowsArgument> upstream;
  if (grad_quantized) {
    in.x.require_same_device(*grad_quantized, "grad_quantized");
    upstream.emplace(*grad_quantized, "grad_quantized", codebook.dim() == 3);
    require(upstream->shape() == in.x.shape() && upstream->rows().dtype == in.x.rows().dtype,
            "grad_quantized must have x's dtype and shape, ", in.x.shape());
  }

  const bool reaches_x = grad_quantized || grad_commitment;
  Tensor grad_x = in.x.make(reaches_x ? in.x.shape() : Shape{0}, x.scalar_type());
  Tensor grad_codebook =
      in.x.make(grad_codebook_loss ? in.codebook.shape() : Shape{0}, codebook.scalar_type());
  launch(
      backend().quantize_backward, in.x,
      {in.x.rows(), in.codebook.rows(), data_or_null<bool>(mask), indices.const_data_ptr<int64_t>(),
       upstream ? upstream->rows() : Rows{}, data_or_null<void>(grad_commitment),
       data_or_null<void>(grad_codebook_loss), reaches_x ? grad_x.mutable_data_ptr() : nullptr,
       grad_codebook_loss ? grad_codebook.mutable_data_ptr() : nullptr});
  return {grad_x, grad_codebook};
}

std::tuple<Tensor, Tensor> cluster_sums(Tensor x, Tensor indices, int64_t k, bool batched) {
  const RowsArgument in(x, "x", batched);
  require(k >= 1, "k must be at least 1, got ", k);
  indices = *in.matching(indices, "indices", in.row_shape(), ScalarType::Long);
  const ScalarType real = scalar_type_of(working_dtype(in.dtype(), Dtype::kFloat32));
  Tensor sums = in.make(in.problem_shape({k, in.dim()}), real);
  Tensor counts = in.make(in.problem_shape({k}), real);
  launch(backend().cluster_sums, in,
         {in.rows(), indices.const_data_ptr<int64_t>(), k, sums.mutable_data_ptr(),
          counts.mutable_data_ptr()});
  return {sums, counts};
}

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

// Each of `codebooks` is one stage (K, d), or several (Q, K, d). `packed` is for a single one.
// Unless it `decodes`, the last two results have shape (0,).
std::tuple<Tensor, Tensor, Tensor, Tensor> residual_search(Tensor x_tensor,
                                                           std::vector<Tensor> codebooks,
                                                           OptionalTensor packed, int64_t number,
                                                           int64_t beam, bool decodes) {
  const RowsArgument x(x_tensor, "x", false);
  const MetricKind metric = metric_kind(number);
  require(beam >= 1 && beam <= kMaxBeam, "beam must be from 1 to ", kMaxBeam, ", got ", beam);
  require(beam == 1 || metric == MetricKind::kEuclidean,
          "a beam is Euclidean, but the codebooks were prepared for '", kMetricNames[number], "'");
  std::vector<RowsArgument> groups;
  groups.reserve(codebooks.size());
  Dtype real = working_dtype(x.dtype(), x.dtype());
  int64_t depth = 0;
  for (const Tensor& codebook : codebooks) {
    const RowsArgument& group = groups.emplace_back(codebook_argument(codebook, "codebooks"));
    x.require_same_device(codebook, "codebooks");
    require(x.dim() == group.dim(), "x and codebooks must have the same last size, got shapes ",
            x.shape(), " and ", group.shape());
    real = working_dtype(real, group.dtype());
    depth += group.batch();
  }
  require(depth >= 1 && depth <= kMaxStages, "codebooks must have from 1 to ", kMaxStages,
          " stages, got ", depth);
  packed = groups.size() == 1 ? usable_packed(groups[0], packed, real) : std::nullopt;

  const ScalarType type = scalar_type_of(real);
  Shape each_stage = x.shape();
  each_stage.back() = depth;
  Tensor indices = x.make(each_stage, ScalarType::Long), distances = x.make(x.row_shape(), type);
  Tensor stage_distances = x.make(decodes ? each_stage : Shape{0}, type);
  Tensor quantized = x.make(decodes ? x.shape() : Shape{0}, type);

  std::vector<Database> stages;
  for (const RowsArgument& group : groups) {
    const Database all = database_of(group, packed);
    for (int64_t stage = 0; stage < group.batch(); ++stage) stages.push_back(all.problem(stage));
  }
  launch(backend().residual_nearest, x,
         {x.rows(), stages.data(), depth, metric, beam, real, indices.mutable_data_ptr<int64_t>(),
          distances.mutable_data_ptr(), decodes ? stage_distances.mutable_data_ptr() : nullptr,
          decodes ? quantized.mutable_data_ptr() : nullptr});
  return {indices, distances, stage_distances, quantized};
}

}  // namespace

VQCORE_REGISTER(VQCORE_LIBRARY, VQCORE_DISPATCH_KEY, library) {
  library.impl("_quantize", TORCH_BOX(&quantize));
  library.impl("_quantize_backward", TORCH_BOX(&quantize_backward));
  library.impl("_cluster_sums", TORCH_BOX(&cluster_sums));
  library.impl("_moving_averages", TORCH_BOX(&moving_averages));
  library.impl("_residual_search", TORCH_BOX(&residual_search));
}

}  // namespace vqcore
