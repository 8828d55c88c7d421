#include "torch/arguments.h"

#include <algorithm>
#include <cctype>

namespace vqcore {
namespace {

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

// The stable ABI throws on a dtype that it has no name for, such as uint4.
ScalarType type_of(const Tensor& tensor) {
  try {
    return tensor.scalar_type();
  } catch (const std::exception&) {
    return ScalarType::Undefined;
  }
}

// As Python spells it.
std::string type_name(ScalarType type) {
  constexpr std::pair<ScalarType, const char*> kRenamed[] = {
      {ScalarType::Half, "float16"},
      {ScalarType::Float, "float32"},
      {ScalarType::Double, "float64"},
      {ScalarType::Byte, "uint8"},
      {ScalarType::Char, "int8"},
      {ScalarType::Short, "int16"},
      {ScalarType::Int, "int32"},
      {ScalarType::Long, "int64"},
      {ScalarType::ComplexHalf, "complex32"},
      {ScalarType::ComplexFloat, "complex64"},
      {ScalarType::ComplexDouble, "complex128"},
      {ScalarType::Undefined, "another dtype"}};
  for (const auto& [renamed, name] : kRenamed) {
    if (renamed == type) return name;
  }
  std::string name = torch::headeronly::toString(type);
  for (char& letter : name) letter = char(std::tolower(letter));
  return name;
}

// The C interface's number for a dtype that an op returns.
int32_t shim_dtype(ScalarType type) {
  constexpr std::pair<ScalarType, int32_t (*)()> kNumbers[] = {
      {ScalarType::Long, aoti_torch_dtype_int64},
      {ScalarType::Float, aoti_torch_dtype_float32},
      {ScalarType::Double, aoti_torch_dtype_float64},
      {ScalarType::Half, aoti_torch_dtype_float16},
      {ScalarType::BFloat16, aoti_torch_dtype_bfloat16},
      {ScalarType::Bool, aoti_torch_dtype_bool},
      {ScalarType::Char, aoti_torch_dtype_int8},
      {ScalarType::Byte, aoti_torch_dtype_uint8}};
  for (const auto& [each, number] : kNumbers) {
    if (each == type) return number();
  }
  throw std::logic_error("no op returns " + type_name(type));
}

bool is_integer(ScalarType type) {
  constexpr ScalarType kIntegers[] = {ScalarType::Long,   ScalarType::Int,    ScalarType::Short,
                                      ScalarType::Char,   ScalarType::UInt64, ScalarType::UInt32,
                                      ScalarType::UInt16, ScalarType::Byte};
  return std::find(std::begin(kIntegers), std::end(kIntegers), type) != std::end(kIntegers);
}

bool is_empty(const Shape& shape) {
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

// A tensor keeps its shape when its storage is resized, which is how FSDP frees a parameter.
void require_stored(const Tensor& tensor, const Shape& shape, const char* name) {
  if (is_empty(shape)) return;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  // The elements after the first, less those that each axis reaches over.
  int64_t spare = bytes / int64_t(tensor.element_size()) - tensor.storage_offset() - 1;
  const auto strides = tensor.strides();
  for (size_t axis = 0; axis < shape.size() && spare >= 0; ++axis) {
    int64_t span;
    spare = __builtin_mul_overflow(shape[axis] - 1, strides[axis], &span) ? -1 : spare - span;
  }
  require(spare >= 0, name, "'s storage has ", bytes, " bytes, too few for its shape ", shape,
          ": it was freed or resized");
}

void require_shape(const Tensor& tensor, const Shape& shape, const char* name) {
  const auto sizes = tensor.sizes();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    refuse(name, " must have shape ", shape, ", got ", shape_of(tensor));
  }
  require_within_limit(shape, name);
  require_stored(tensor, shape, name);
}

// The stride from row to row, if the axes from `first` up to the last but one merge into one.
std::optional<int64_t> merged_row_stride(const Tensor& tensor, const Shape& sizes, int64_t first) {
  if (is_empty(sizes)) return sizes.back();  // no storage bounds its strides
  const auto strides = tensor.strides();
  const int64_t last = int64_t(sizes.size()) - 1;
  if (sizes[last] > 1 && strides[last] != 1) return std::nullopt;
  int64_t rows = 1, row_stride = sizes[last];
  for (int64_t axis = last - 1; axis >= first; --axis) {
    if (sizes[axis] == 1) continue;
    if (rows == 1) row_stride = strides[axis];
    if (strides[axis] != rows * row_stride) return std::nullopt;
    rows *= sizes[axis];
  }
  return row_stride;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '(';
  for (size_t axis = 0; axis < shape.size(); ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << (shape.size() == 1 ? ",)" : ")");
}

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

ScalarType scalar_type_of(Dtype dtype) {
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::Double, ScalarType::BFloat16,
                                   ScalarType::Half,  ScalarType::Byte,   ScalarType::Char};
  return kTypes[int(dtype)];
}

Dtype floating_dtype(const Tensor& tensor, const char* name) {
  const ScalarType type = type_of(tensor);
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64, Dtype::kBFloat16, Dtype::kFloat16}) {
    if (scalar_type_of(dtype) == type) return dtype;
  }
  refuse(name, " must be float32, bfloat16, float16 or float64, got ", type_name(type));
}

void require_within_limit(const Shape& shape, const char* name) {
  int64_t elements = 1;
  for (int64_t size : shape) {
    const bool wraps = __builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements);
    require(!wraps && elements <= kMaxElements, name, " may have at most ", kMaxElements,
            " elements, got shape ", shape);
  }
}

void require_few_enough_codes(int64_t count, const char* name) {
  require(count <= kMaxCodes, name, " may have at most ", kMaxCodes, " rows, got ", count);
}

void RowsArgument::require_same_device(const Tensor& other, const char* name) const {
  if (tensor_.device() == other.device()) return;
  refuse(name, " must be on ", name_, "'s device, ", device_name(tensor_), ", got ",
         device_name(other));
}

RowsArgument::RowsArgument(const Tensor& tensor, const char* name, bool batched, bool or_bytes)
    : tensor_(tensor), name_(name), shape_(shape_of(tensor)), batched_(batched) {
  const ScalarType type = type_of(tensor);
  const bool has_bytes = or_bytes && (type == ScalarType::Byte || type == ScalarType::Char);
  Dtype dtype = !has_bytes                 ? floating_dtype(tensor, name)
                : type == ScalarType::Byte ? Dtype::kUInt8
                                           : Dtype::kInt8;
  require(!shape_.empty() && shape_.back() > 0, name,
          " must have shape (..., d) with d at least 1, got ", shape_);
  require(shape_.back() <= kMaxDim, name, "'s last size d may be at most ", kMaxDim, ", got ",
          shape_.back());
  require(!batched || shape_.size() == 3, name,
          " must have shape (B, N, d) in a batched call, got ", shape_);
  require_within_limit(shape_, name);
  require_stored(tensor, shape_, name);
#ifndef VQCORE_READS_BYTES
  if (has_bytes) tensor_ = copy_of(tensor, scalar_type_of(dtype = Dtype::kFloat16));
#endif
  int64_t count = 1;
  for (size_t axis = batched; axis + 1 < shape_.size(); ++axis) count *= shape_[axis];

  const std::optional<int64_t> row_stride = merged_row_stride(tensor_, shape_, batched);
  needs_copy_ = !row_stride;
  rows_ = {tensor_.const_data_ptr(),
           dtype,
           batched ? shape_[0] : 1,
           count,
           shape_.back(),
           batched ? tensor_.stride(0) : 0,
           row_stride.value_or(shape_.back())};
}

const Rows& RowsArgument::rows() const {
  if (needs_copy_) {
    tensor_ = torch::stable::contiguous(tensor_);
    rows_.data = tensor_.const_data_ptr();
    rows_.batch_stride = batched_ ? tensor_.stride(0) : 0;
    needs_copy_ = false;
  }
  return rows_;
}

Shape RowsArgument::problem_shape(Shape each) const {
  if (batched_) each.insert(each.begin(), rows_.batch);
  return each;
}

Tensor RowsArgument::make(const Shape& shape, ScalarType type) const {
  require_within_limit(shape, "a result");
  // Not stable::new_empty, whose boxed call takes as long as searching a small codebook.
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor_.get(), &device_type));
  AtenTensorHandle made;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(int64_t(shape.size()), shape.data(),
                                                  strides.data(), shim_dtype(type), device_type,
                                                  tensor_.get_device_index(), &made));
  return Tensor(made);
}

Tensor RowsArgument::copy_of(const Tensor& other, ScalarType type) const {
  // Autograd would record the copy, though it does not see the op that makes it.
  struct NoGrad {
    const bool was_enabled = aoti_torch_grad_mode_is_enabled();
    NoGrad() { aoti_torch_grad_mode_set_enabled(false); }
    ~NoGrad() { aoti_torch_grad_mode_set_enabled(was_enabled); }
  } guard;
  Tensor copy = make(shape_of(other), type);
  torch::stable::copy_(copy, other);
  return copy;
}

OptionalTensor RowsArgument::matching(const OptionalTensor& other, const char* name,
                                      const Shape& shape, ScalarType type) const {
  if (!other) return std::nullopt;
  require_same_device(*other, name);
  const ScalarType given = type_of(*other);
  if (given != type) refuse(name, " must be ", type_name(type), ", got ", type_name(given));
  require_shape(*other, shape, name);
  return other->is_contiguous() ? *other : torch::stable::contiguous(*other);
}

OptionalTensor RowsArgument::converted(const OptionalTensor& other, const char* name,
                                       const Shape& shape, ScalarType type) const {
  if (!other || type_of(*other) == type) return matching(other, name, shape, type);
  require_same_device(*other, name);
  if (type != ScalarType::Long) {
    floating_dtype(*other, name);
  } else if (!is_integer(type_of(*other))) {
    refuse(name, " must be int64 or another integer dtype, got ", type_name(type_of(*other)));
  }
  require_shape(*other, shape, name);
  return copy_of(*other, type);
}

RowsArgument codebook_argument(const Tensor& codebook, const char* name) {
  const auto sizes = codebook.sizes();
  if (sizes.size() != 2 && sizes.size() != 3) {
    refuse(name, " must have shape (K, d) or (B, K, d), got ", shape_of(codebook));
  }
  const int64_t count = sizes[sizes.size() - 2];
  if (count == 0) refuse(name, " must have at least one row, got shape ", shape_of(codebook));
  require_few_enough_codes(count, name);
  return {codebook, name, sizes.size() == 3, true};
}

Operands::Operands(const Tensor& x_tensor, const Tensor& codebook_tensor, const char* name)
    : codebook(codebook_argument(codebook_tensor, name)),
      x(x_tensor, "x", codebook_tensor.dim() == 3),
      working(working_dtype(x.dtype(), codebook.dtype())) {
  x.require_same_device(codebook_tensor, name);
  require(x.dim() == codebook.dim(), "x and ", name, " must have the same last size, got shapes ",
          x.shape(), " and ", codebook.shape());
  require(x.batch() == codebook.batch(), "x and ", name,
          " must have the same batch size, got shapes ", x.shape(), " and ", codebook.shape());
}

}  // namespace vqcore
