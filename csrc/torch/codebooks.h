// The arguments that say how a codebook is searched: its metric, and its packed form.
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
  if (!given || codes.dtype() != real) return std::nullopt;
  const Shape shape = codes.problem_shape({packed_size(codes)});
  if (given->dim() == 0 || given->size(given->dim() - 1) != shape.back()) return std::nullopt;
  const OptionalTensor packed = codes.matching(given, "packed", shape, ScalarType::Byte);
  return uintptr_t(packed->const_data_ptr()) % 16 == 0 ? packed : std::nullopt;
}

}  // namespace vqcore
