// The functions that are compiled once per instruction set. They neither allocate nor start
// threads; the rest of this folder does both, and is compiled once.
#pragma once

#include "cpu/collectors.h"
#include "cpu/softmax_kernels.h"

namespace vqcore::cpu {

// The direct search takes codes a tile at a time, and writes each sum's code over its low bits.
constexpr int kDirectTile = 8;
constexpr int kMaxDirectCodes = 256;

template <class Real>
struct TileProducts {
  TileProduct<Real> narrow;    // the cheapest arithmetic that the instruction set has
  TileProduct<Real> wide;      // float32
  TileProduct<Real> unpacked;  // float32, on the codes as given
};

template <class Real>
struct Kernels {
  TileProducts<Real> products;
  Collectors<Real> collectors;

  double (*reported_distance)(const Real* x, const Real* code, int64_t dim);  // Euclidean
  double (*norm)(const Real* vector, int64_t dim);
  uint32_t (*hash)(const Real* row, int64_t dim);
  void (*widen)(const void* from, Dtype dtype, int64_t dim, Real* to);
  void (*store)(const Real* from, int64_t dim, Dtype dtype, void* to);

  // sum += weight * (row - origin), in float64. A null origin is zero.
  void (*accumulate)(const Real* row, const Real* origin, double weight, int64_t dim, double* sum);

  // out = upstream + scale * (x - code). A null upstream is zero.
  void (*add_difference)(const Real* upstream, Real scale, const Real* x, const Real* code,
                         int64_t dim, Real* out);

  SoftmaxKernels<Real> softmax;
};

struct KernelTable {
  Kernels<float> float32;
  Kernels<double> float64;
  int lanes;

  // Euclidean, for at most kMaxDirectCodes. Returns a bit for each query that it left as it was:
  // near ties, and distances that float32 cannot hold.
  uint64_t (*search_directly)(const Codes<float>&, Query<float>* queries, int count,
                              bool wants_runner_up, Upcoming, void* scratch);

  // Takes each move from its bound, and lists the codes whose bounds are then at most `limit`.
  // Stops once it has more than `most`, so the list needs room for kCodePadding + 1 more.
  int (*list_rivals)(Steps* bounds, const Steps* moves, int64_t padded_count, Steps limit, int most,
                     int32_t* list);
};

}  // namespace vqcore::cpu
