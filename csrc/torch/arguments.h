// Checks an op's tensors and turns them into the plain views that launchers take.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "common/backend.h"

namespace vqcore {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

std::ostream& operator<<(std::ostream& out, const Shape& shape);

template <class... Parts>
[[noreturn]] void refuse(const Parts&... message) {
  std::ostringstream text;
  (text << ... << message);
  throw InvalidArgument(text.str());
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) refuse(message...);
}

Shape shape_of(const Tensor& tensor);
ScalarType scalar_type_of(Dtype dtype);
Dtype floating_dtype(const Tensor& tensor, const char* name);

// Refuses a shape of more than kMaxElements. An empty axis counts as 1, since the others are still
// multiplied and looped over.
void require_within_limit(const Shape& shape, const char* name);

// Refuses a codebook, or a matrix of weights, with more than kMaxCodes rows.
void require_few_enough_codes(int64_t count, const char* name);

// A floating tensor seen as (B, N, d). Making one checks the tensor and allocates nothing.
class RowsArgument {
 public:
  RowsArgument(const Tensor& tensor, const char* name, bool batched, bool or_bytes = false);

  // The first call makes a copy if the strides need one, so checks use the four below instead.
  const Rows& rows() const;

  Dtype dtype() const { return rows_.dtype; }
  int64_t batch() const { return rows_.batch; }
  int64_t count() const { return rows_.count; }
  int64_t dim() const { return rows_.dim; }

  const Tensor& tensor() const { return tensor_; }
  const Shape& shape() const { return shape_; }

  // The shape of a result with one value a row.
  Shape row_shape() const { return {shape_.begin(), shape_.end() - 1}; }

  // The shape of a result with `each` for every problem.
  Shape problem_shape(Shape each) const;

  void require_same_device(const Tensor& other, const char* name) const;

  // An uninitialised tensor on the same device.
  Tensor make(const Shape& shape, ScalarType type) const;

  // A contiguous copy of a tensor on the same device, with no gradient.
  Tensor copy_of(const Tensor& other, ScalarType type) const;

  // `other`, contiguous, once it is known to have this shape and type and to be on this device.
  OptionalTensor matching(const OptionalTensor& other, const char* name, const Shape& shape,
                          ScalarType type) const;

  // As `matching`, but any integer type is converted to int64, and any floating one to `type`.
  OptionalTensor converted(const OptionalTensor& other, const char* name, const Shape& shape,
                           ScalarType type) const;

 private:
  mutable Tensor tensor_;
  const char* name_;
  Shape shape_;
  bool batched_;
  mutable Rows rows_;
  mutable bool needs_copy_;
};

// (K, d), or (B, K, d) for a batch of problems. It may hold bytes.
RowsArgument codebook_argument(const Tensor& codebook, const char* name);

// x with its codebook: (..., d) with (K, d), or (B, N, d) with (B, K, d).
struct Operands {
  Operands(const Tensor& x, const Tensor& codebook, const char* codebook_name);

  RowsArgument codebook, x;
  Dtype working;
};

template <class T>
const T* data_or_null(const OptionalTensor& tensor) {
  return tensor ? static_cast<const T*>(tensor->const_data_ptr()) : nullptr;
}

}  // namespace vqcore
