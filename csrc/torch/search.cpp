// Registers the linked backend's kernels: check, allocate, launch. Schemas are in vqcore/ops.
#include <tuple>

#include "torch/codebooks.h"

namespace vqcore {
namespace {

// x with a codebook to search.
struct SearchOperands : Operands {
  SearchOperands(const Tensor& x, const Tensor& codes, const OptionalTensor& given, int64_t number)
      : Operands(x, codes, "codebook"),
        metric(metric_kind(number)),
        packed(usable_packed(codebook, given, working)) {}

  Codebook searched() const { return {codebook.rows(), metric, data_or_null<void>(packed)}; }

  MetricKind metric;
  OptionalTensor packed;
};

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
         {in.x.rows(), in.searched(), k.value_or(1), indices.mutable_data_ptr<int64_t>(),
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
         {in.x.rows(), in.searched(), 1, indices.mutable_data_ptr<int64_t>(),
          distances.mutable_data_ptr(), static_cast<bool*>(flags.mutable_data_ptr())});
  return flags;
}

// A copy of the codes as Real, and their packed form.
std::tuple<Tensor, Tensor> prepare(Tensor codebook, int64_t metric) {
  const RowsArgument given = codebook_argument(codebook, "codebook");
  const MetricKind kind = metric_kind(metric);
  Tensor copy =
      given.copy_of(codebook, scalar_type_of(working_dtype(given.dtype(), given.dtype())));
  const RowsArgument codes = codebook_argument(copy, "codebook");
  Tensor packed = codes.make(codes.problem_shape({packed_size(codes)}), ScalarType::Byte);
  launch(backend().prepare, codes, {codes.rows(), kind, packed.mutable_data_ptr()});
  return {copy, packed};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> quantize(Tensor x, Tensor codebook, OptionalTensor mask,
                                                    OptionalTensor packed, int64_t metric) {
  const SearchOperands in(x, codebook, packed, metric);
  mask = in.x.matching(mask, "mask", in.x.row_shape(), ScalarType::Bool);
  Tensor quantized = in.x.make(in.x.shape(), x.scalar_type());
  Tensor indices = in.x.make(in.x.row_shape(), ScalarType::Long);
  Tensor commitment_loss = in.x.make({}, scalar_type_of(in.working));
  Tensor codebook_loss = in.x.make({}, scalar_type_of(in.working));
  launch(backend().quantize, in.x,
         {in.x.rows(), in.searched(), data_or_null<bool>(mask), quantized.mutable_data_ptr(),
          indices.mutable_data_ptr<int64_t>(), commitment_loss.mutable_data_ptr(),
          codebook_loss.mutable_data_ptr()});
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
  library.impl("_quantize", TORCH_BOX(&quantize));
  library.impl("_quantize_backward", TORCH_BOX(&quantize_backward));
  library.impl("_tensor_core_sums", TORCH_BOX(&tensor_core_sums));
  library.impl("_cluster_sums", TORCH_BOX(&cluster_sums));
}

}  // namespace vqcore
