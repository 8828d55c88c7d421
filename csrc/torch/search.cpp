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

// The last result says whether there were too many pairs. The others are then empty.
std::tuple<Tensor, Tensor, Tensor, bool> within(Tensor x, Tensor codebook, OptionalTensor packed,
                                                double radius, int64_t metric, int64_t first_row,
                                                int64_t max_pairs) {
  require(codebook.dim() == 2, "codebook must have shape (K, d), got ", shape_of(codebook));
  const SearchOperands in(x, codebook, packed, metric);
  require(radius == radius, "max_distance must not be NaN");
  require(first_row >= 0 && max_pairs >= 0, "first_row and max_pairs must not be negative");
  Tensor rows, indices, distances;
  bool are_too_many = true;
  const auto make = [&](int64_t count) -> Pairs {
    rows = in.x.make({count}, ScalarType::Long), indices = in.x.make({count}, ScalarType::Long);
    distances = in.x.make({count}, scalar_type_of(in.working));
    return {rows.mutable_data_ptr<int64_t>(), indices.mutable_data_ptr<int64_t>(),
            distances.mutable_data_ptr()};
  };
  const auto allocate = [&](int64_t count) {
    are_too_many = false;
    return make(count);
  };
  launch(backend().within, in.x,
         {in.x.rows(), in.database(), in.metric, radius, lesser(first_row, in.codebook.count()),
          max_pairs, allocate});
  if (are_too_many) make(0);
  return {rows, indices, distances, are_too_many};
}

// The packed form of codes that stay where they are.
Tensor pack(Tensor codebook, int64_t metric) {
  const RowsArgument codes = codebook_argument(codebook, "codebook");
  const MetricKind kind = metric_kind(metric);
  Tensor packed;
  const auto allocate = [&](int64_t bytes) {
    packed = codes.make(codes.problem_shape({bytes}), ScalarType::Byte);
    return packed.mutable_data_ptr();
  };
  launch(backend().prepare, codes, {codes.rows(), kind, allocate});
  return packed;
}

// A copy of the codes, and their packed form.
std::tuple<Tensor, Tensor> prepare(Tensor codebook, int64_t metric) {
  Tensor copy = codebook_argument(codebook, "codebook").copy_of(codebook, codebook.scalar_type());
  return {copy, pack(copy, metric)};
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
  library.impl("_within", TORCH_BOX(&within));
  library.impl("_pack", TORCH_BOX(&pack));
  library.impl("_prepare", TORCH_BOX(&prepare));
  library.impl("_tensor_core_sums", TORCH_BOX(&tensor_core_sums));
}

}  // namespace vqcore
