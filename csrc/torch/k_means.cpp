// Registers k-means and its steps. The schemas are in vqcore/ops/k_means/steps.py.
#include "torch/watcher.h"

// Python's header asks to come first.
#include <cmath>
#include <tuple>

#include "torch/registration.h"

namespace vqcore {
namespace {

void require_enough_rows(const RowsArgument& x, int64_t k) {
  require(k >= 1, "k must be at least 1, got ", k);
  require(x.count() >= k, "x has ", x.count(), " rows, fewer than the k = ", k,
          " clusters asked for");
}

const Watcher* watcher_if(bool watched, const RowsArgument& x) {
  if (!watched) return nullptr;
  require(x.rows().batch == 1, "only one problem at a time can be watched");
  return watcher_of_this_thread();
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> lloyd(Tensor x, Tensor start,
                                                         OptionalTensor weights, int64_t max_iters,
                                                         double tol, bool watched) {
  const Operands in(x, start, "centroids");
  const int64_t k = in.codebook.count();
  require_enough_rows(in.x, k);
  require(max_iters >= 0, "max_iters must be at least 0, got ", max_iters);
  require(tol >= 0, "tol must be at least 0, got ", tol);
  weights = in.x.matching(weights, "weights", in.x.row_shape(), ScalarType::Double);
  Tensor centroids = in.x.copy_of(start, scalar_type_of(in.working));
  Tensor labels = in.x.make(in.x.row_shape(), ScalarType::Long);
  Tensor counts = in.x.make(in.x.problem_shape({k}), ScalarType::Double);
  Tensor inertia = in.x.make(in.x.problem_shape({}), ScalarType::Double);
  Tensor iterations = in.x.make(in.x.problem_shape({}), ScalarType::Long);
  launch(backend().lloyd, in.x,
         {in.x.rows(), data_or_null<double>(weights), k, max_iters, tol, in.working,
          centroids.mutable_data_ptr(), labels.mutable_data_ptr<int64_t>(),
          counts.mutable_data_ptr<double>(), inertia.mutable_data_ptr<double>(),
          iterations.mutable_data_ptr<int64_t>(), watcher_if(watched, in.x)});
  return {centroids, labels, counts, inertia, iterations};
}

Tensor seed_centroids(Tensor x, int64_t k, OptionalTensor weights, int64_t seed, int64_t rounds,
                      double oversampling, bool batched, bool watched) {
  const RowsArgument in(x, "x", batched);
  require_enough_rows(in, k);
  require(rounds >= 0, "rounds must be at least 0, got ", rounds);
  require(oversampling > 0 && std::isfinite(oversampling),
          "oversampling must be positive and finite, got ", oversampling);
  weights = in.matching(weights, "weights", in.row_shape(), ScalarType::Double);
  Tensor centroids = in.make(in.problem_shape({k, in.dim()}),
                             scalar_type_of(working_dtype(in.dtype(), Dtype::kFloat32)));
  launch(backend().seed_centroids, in,
         {in.rows(), data_or_null<double>(weights), k, uint64_t(seed), rounds, oversampling,
          centroids.mutable_data_ptr(), watcher_if(watched, in)});
  return centroids;
}

// The rows that a step works on.
RowsArgument block_argument(const Tensor& x, const char* name) {
  require(x.dim() == 2, name, " must have shape (N, d), got ", shape_of(x));
  return RowsArgument(x, name, false);
}

// A tensor that a step changes in place.
template <class T>
T* writable(const RowsArgument& x, const Tensor& state, const char* name, const Shape& shape,
            ScalarType type) {
  require(state.is_contiguous(), name, " must be contiguous");
  return static_cast<T*>(x.matching(state, name, shape, type)->mutable_data_ptr());
}

Tensor reduce_candidates(Tensor candidates, Tensor masses, int64_t k, int64_t seed) {
  const RowsArgument given = block_argument(candidates, "candidates");
  require(given.count() >= 1, "candidates must have at least one row");
  require(k >= 1, "k must be at least 1, got ", k);
  require_few_enough_codes(greater(k, given.count()), "centroids");
  const ScalarType real = scalar_type_of(working_dtype(given.dtype(), Dtype::kFloat32));
  const RowsArgument in(*given.matching(candidates, "candidates", given.shape(), real),
                        "candidates", false);
  masses = *in.matching(masses, "masses", in.row_shape(), ScalarType::Double);
  Tensor centroids = in.make({k, in.dim()}, real);
  launch(backend().reduce_candidates, in,
         {in.rows(), masses.const_data_ptr<double>(), k, uint64_t(seed),
          centroids.mutable_data_ptr()});
  return centroids;
}

Bounds bounds_argument(const Operands& in, const OptionalTensor& bounds) {
  if (!bounds) return {};
  const RowsArgument& x = in.x;
  if (bounds->dim() != 2) {
    return {writable<void>(x, *bounds, "bounds", x.row_shape(), ScalarType::Float), 0};
  }
  const int64_t width = bounds->size(1);
  require(width > 0, "bounds must not be empty");
  return {writable<void>(x, *bounds, "bounds", {x.count(), width}, ScalarType::Short), width};
}

void assign(Tensor x, Tensor centroids, OptionalTensor previous, OptionalTensor limits,
            Tensor labels, Tensor distances, OptionalTensor bounds) {
  block_argument(x, "x");
  const Operands in(x, centroids, "centroids");
  require(!(limits && bounds), "limits and bounds exclude each other");
  const ScalarType real = scalar_type_of(in.working);
  const Shape shape = in.x.row_shape(), code_shape = in.codebook.shape();
  const RowsArgument codes(*in.x.matching(centroids, "centroids", code_shape, real), "centroids",
                           false);
  previous = in.x.matching(previous, "previous", code_shape, real);
  limits = in.x.matching(limits, "limits", shape, ScalarType::Double);
  launch(backend().assign, in.x,
         {in.x.rows(), codes.rows(), data_or_null<void>(previous), data_or_null<double>(limits),
          writable<int64_t>(in.x, labels, "labels", shape, ScalarType::Long),
          writable<double>(in.x, distances, "distances", shape, ScalarType::Double),
          bounds_argument(in, bounds)});
}

void tally(Tensor x, OptionalTensor weights, Tensor labels, OptionalTensor counted,
           OptionalTensor origins, Tensor totals) {
  const RowsArgument in = block_argument(x, "x");
  require(totals.dim() == 2 && totals.size(0) >= 1, "totals must have a row for each cluster");
  const int64_t k = totals.size(0);
  weights = in.matching(weights, "weights", in.row_shape(), ScalarType::Double);
  labels = *in.matching(labels, "labels", in.row_shape(), ScalarType::Long);
  counted = in.matching(counted, "counted", in.row_shape(), ScalarType::Long);
  origins = in.matching(origins, "origins", {k, in.dim()}, ScalarType::Double);
  launch(
      backend().tally, in,
      {in.rows(), data_or_null<double>(weights), labels.const_data_ptr<int64_t>(),
       data_or_null<int64_t>(counted), data_or_null<double>(origins), k,
       writable<double>(in, totals, "totals", {k, in.dim() + kTotalsColumns}, ScalarType::Double)});
}

Tensor refill(Tensor x, OptionalTensor weights, Tensor distances, Tensor is_empty) {
  const RowsArgument in = block_argument(x, "x");
  const int64_t k = is_empty.numel();
  require(k >= 1, "is_empty must have an element for each cluster");
  weights = in.matching(weights, "weights", in.row_shape(), ScalarType::Double);
  distances = *in.matching(distances, "distances", in.row_shape(), ScalarType::Double);
  is_empty = *in.matching(is_empty, "is_empty", {k}, ScalarType::Bool);
  Tensor rows = in.make({k}, ScalarType::Long);
  launch(backend().refill, in,
         {in.rows(), data_or_null<double>(weights), distances.const_data_ptr<double>(), k,
          is_empty.const_data_ptr<bool>(), rows.mutable_data_ptr<int64_t>()});
  return rows;
}

void fill_uniform(Tensor draws, int64_t seed, int64_t stream, int64_t first) {
  require(draws.scalar_type() == ScalarType::Double && draws.is_contiguous(),
          "draws must be float64 and contiguous");
  if (draws.numel() == 0) return;
  const RowsArgument out(draws.dim() == 1 ? torch::stable::unsqueeze(draws, 1) : draws, "draws",
                         false);
  launch(
      backend().uniform, out,
      {uint64_t(seed), uint64_t(stream), first, draws.numel(), draws.mutable_data_ptr<double>()});
}

}  // namespace

VQCORE_REGISTER(VQCORE_LIBRARY, VQCORE_DISPATCH_KEY, library) {
  library.impl("_lloyd", TORCH_BOX(&lloyd));
  library.impl("_seed_centroids", TORCH_BOX(&seed_centroids));
  library.impl("_reduce_candidates", TORCH_BOX(&reduce_candidates));
  library.impl("_assign", TORCH_BOX(&assign));
  library.impl("_tally", TORCH_BOX(&tally));
  library.impl("_refill", TORCH_BOX(&refill));
  library.impl("_fill_uniform", TORCH_BOX(&fill_uniform));
}

}  // namespace vqcore
