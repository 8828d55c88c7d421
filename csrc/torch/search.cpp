// Registers the search: check, allocate, launch. The schemas are in vqcore/ops.
#include <tuple>

#include "torch/database.h"

namespace vqcore {
namespace {

std::tuple<Tensor, Tensor> search(Tensor x, Tensor codebook, OptionalTensor packed,
                                  std::optional<int64_t> k, int64_t metric) {
  const SearchOperands in(x, codebook, packed, metric);
  Shape shape = in.x.row_shape();
  if (k) {
    require(*k >= 1 && *k <= in.codebook.count(), "k must be from 1 to the codebook's ",
            in.codebook.count(), " codes, got ", *k);
    shape.push_back(*k);
  }
  Tensor indices = in.x.make(shape, ScalarType::Long);
  Tensor distances = in.x.make(shape, scalar_type_of(in.working));
  launch(backend().nearest, in.x,
         {in.x.rows(),
          in.database(),
          {in.metric, int32_t(k.value_or(1))},
          indices.mutable_data_ptr<int64_t>(),
          distances.mutable_data_ptr()});
  return {std::move(indices), std::move(distances)};
}

std::tuple<Tensor, Tensor> nearest(Tensor x, Tensor codebook) {
  return search(std::move(x), std::move(codebook), {}, {}, int64_t(MetricKind::kEuclidean));
}

Tensor ambiguous(Tensor x, Tensor codebook, int64_t metric) {
  const SearchOperands in(x, codebook, {}, metric);
  Tensor indices = in.x.make(in.x.row_shape(), ScalarType::Long);
  Tensor distances = in.x.make(in.x.row_shape(), scalar_type_of(in.working));
  Tensor flags = in.x.make(in.x.row_shape(), ScalarType::Bool);
  launch(backend().nearest, in.x,
         {in.x.rows(),
          in.database(),
          {in.metric},
          indices.mutable_data_ptr<int64_t>(),
          distances.mutable_data_ptr(),
          static_cast<bool*>(flags.mutable_data_ptr())});
  return flags;
}

// A copy of the codes, and their packed form.
std::tuple<Tensor, Tensor> prepare(Tensor codebook, int64_t metric) {
  const RowsArgument given = codebook_argument(codebook, "codebook");
  const MetricKind kind = metric_kind(metric);
  Tensor copy = given.copy_of(codebook, codebook.scalar_type());
  const RowsArgument codes = codebook_argument(copy, "codebook");
  Tensor packed = codes.make(codes.problem_shape({packed_size(codes)}), ScalarType::Byte);
  launch(backend().prepare, codes, {codes.rows(), kind, packed.mutable_data_ptr()});
  return {copy, packed};
}

Tensor tensor_core_sums(Tensor a, Tensor b, Tensor starts) {
  const RowsArgument in(a, "a", false);
  const Shape shape{in.count(), 16};
  a = *in.matching(a, "a", shape, ScalarType::Float);
  b = *in.matching(b, "b", shape, ScalarType::Float);
  starts = *in.matching(starts, "starts", {in.count()}, ScalarType::Float);
  Tensor sums = in.copy_of(starts, ScalarType::Float);
  launch(backend().tensor_core_sums, in,
         {a.const_data_ptr<float>(), b.const_data_ptr<float>(), sums.mutable_data_ptr<float>(),
          in.count()});
  return sums;
}

}  // namespace

VQCORE_REGISTER(VQCORE_LIBRARY, VQCORE_DISPATCH_KEY, library) {
  library.impl("nearest", TORCH_BOX(&nearest));
  library.impl("_search", TORCH_BOX(&search));
  library.impl("_ambiguous", TORCH_BOX(&ambiguous));
  library.impl("_prepare", TORCH_BOX(&prepare));
  library.impl("_tensor_core_sums", TORCH_BOX(&tensor_core_sums));
}

}  // namespace vqcore
