// Turns an op's arguments into a database and a metric.
#pragma once

#include "torch/registration.h"

namespace vqcore {

inline MetricKind metric_kind(int64_t number) {
  require(number >= 0 && number < kMetricCount, "unknown metric ", number);
  return MetricKind(number);
}

// Nothing if it is of no use: in another precision than the search's, or not as `prepare` aligns
// it.
inline OptionalTensor usable_packed(const RowsArgument& codes, const OptionalTensor& given,
                                    Dtype real) {
  if (!given || given->dim() == 0 || working_dtype(codes.dtype(), codes.dtype()) != real)
    return std::nullopt;
  const int64_t bytes = given->size(given->dim() - 1);
  if (bytes == 0 || bytes % 256 != 0) return std::nullopt;
  const OptionalTensor packed =
      codes.matching(given, "packed", codes.problem_shape({bytes}), ScalarType::Byte);
  return uintptr_t(packed->const_data_ptr()) % 16 == 0 ? packed : std::nullopt;
}

inline Database database_of(const RowsArgument& codes, const OptionalTensor& packed) {
  return {codes.rows(), data_or_null<void>(packed), packed ? packed->size(packed->dim() - 1) : 0};
}

// x with a codebook to search.
struct SearchOperands : Operands {
  SearchOperands(const Tensor& x, const Tensor& codes, const OptionalTensor& given, int64_t number)
      : Operands(x, codes, "codebook"),
        metric(metric_kind(number)),
        packed(usable_packed(codebook, given, working)) {}

  Database database() const { return database_of(codebook, packed); }

  MetricKind metric;
  OptionalTensor packed;
};

}  // namespace vqcore
