// Every metric. Python asks for their names, and passes the ops their numbers. Exported programs
// hold those, so a new metric goes last.
#pragma once

#include "common/metrics/cosine.h"
#include "common/metrics/euclidean.h"
#include "common/metrics/inner_product.h"

#define VQCORE_METRICS(METRIC) METRIC(Euclidean) METRIC(Cosine) METRIC(InnerProduct)

namespace vqcore {

enum class MetricKind : int32_t {
#define VQCORE_KIND(Metric) k##Metric,
  VQCORE_METRICS(VQCORE_KIND)
#undef VQCORE_KIND
};

#define VQCORE_NAME(Metric) Metric<float>::kName,
constexpr const char* kMetricNames[] = {VQCORE_METRICS(VQCORE_NAME)};
#undef VQCORE_NAME

constexpr int kMetricCount = sizeof(kMetricNames) / sizeof(*kMetricNames);

template <class T>
struct TypeOf {
  using Type = T;
};

// Calls `function` with a TypeOf the metric that `kind` names.
template <class Real, class Function>
VQ_HOST_INLINE void with_metric(MetricKind kind, Function function) {
#define VQCORE_CASE(Metric) \
  if (kind == MetricKind::k##Metric) function(TypeOf<Metric<Real>>{});
  VQCORE_METRICS(VQCORE_CASE)
#undef VQCORE_CASE
}

VQ_HOST_INLINE Embedding embedding_of(MetricKind kind) {
  Embedding embedding{};
  with_metric<float>(kind, [&](auto metric) { embedding = decltype(metric)::Type::kEmbedding; });
  return embedding;
}

}  // namespace vqcore
