// Registers the residual search: check, allocate, launch. The schema is in vqcore/ops/residual.py.
#include <tuple>

#include "torch/codebooks.h"

namespace vqcore {
namespace {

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

  std::vector<Codebook> stages;
  const int64_t stride = packed ? packed->numel() / depth : 0;
  for (const RowsArgument& group : groups) {
    for (int64_t stage = 0; stage < group.batch(); ++stage) {
      stages.push_back({group.rows().problem(stage), metric,
                        packed ? data_or_null<char>(packed) + stage * stride : nullptr});
    }
  }
  launch(backend().residual_nearest, x,
         {x.rows(), stages.data(), depth, beam, real, indices.mutable_data_ptr<int64_t>(),
          distances.mutable_data_ptr(), decodes ? stage_distances.mutable_data_ptr() : nullptr,
          decodes ? quantized.mutable_data_ptr() : nullptr});
  return {indices, distances, stage_distances, quantized};
}

}  // namespace

VQCORE_REGISTER(VQCORE_LIBRARY, VQCORE_DISPATCH_KEY, library) {
  library.impl("_residual_search", TORCH_BOX(&residual_search));
}

}  // namespace vqcore
