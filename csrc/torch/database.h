// Turns an op's arguments into a database and a metric.
#pragma once

#include "torch/registration.h"

namespace vqcore {

inline MetricKind metric_kind(int64_t number) {
  require(number >= 0 && number < kMetricCount, "unknown metric ", number);
  return MetricKind(number);
}

inline int64_t packed_size(const RowsArgument& codes) {
  int64_t bytes;
  launch(backend().packed_size, codes, {codes.rows(), &bytes});
  return bytes;
}

// Nothing if it is of no use: in another precision than the search's, or not this backend's size.
inline OptionalTensor usable_packed(const RowsArgument& codes, const OptionalTensor& given,
                                    Dtype real) {
  if (!given || working_dtype(codes.dtype(), codes.dtype()) != real) return std::nullopt;
  const Shape shape = codes.problem_shape({packed_size(codes)});
  if (given->dim() == 0 || given->size(given->dim() - 1) != shape.back()) return std::nullopt;
  const OptionalTensor packed = codes.matching(given, "packed", shape, ScalarType::Byte);
  return uintptr_t(packed->const_data_ptr()) % 16 == 0 ? packed : std::nullopt;
}

// x with a codebook to search.
struct SearchOperands : Operands {
  SearchOperands(const Tensor& x, const Tensor& codes, const OptionalTensor& given, int64_t number)
      : Operands(x, codes, "codebook"),
        metric(metric_kind(number)),
        packed(usable_packed(codebook, given, working)) {}

  Database database() const { return {codebook.rows(), data_or_null<void>(packed)}; }

  MetricKind metric;
  OptionalTensor packed;
};

}  // namespace vqcore
