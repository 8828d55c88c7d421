// What each op's launcher takes, on any device. B problems, N rows, K codes, d dimensions.
// Pointers are aligned to their element and no more. Plain pointers are to contiguous arrays.
// "Real" is float, or double when either operand is: see working_dtype.
#pragma once

#include "common/dtypes.h"
#include "common/metrics/list.h"

namespace vqcore {

// The longest row for which the float32 error bounds hold.
constexpr int64_t kMaxDim = 1 << 22;

// Kernels number the codes with 32 bits, and pad a codebook by less than 1024 of them.
constexpr int64_t kMaxCodes = (int64_t(1) << 31) - 1024;

// Of one tensor. It is more than any memory holds, and a size in bytes stays far below 2^63 however
// it is padded. vqcore/ops/arguments.py has the same three limits.
constexpr int64_t kMaxElements = int64_t(1) << 40;

// A (batch, count, dim) array whose last axis is contiguous. Strides are in elements and may be 0.
struct Rows {
  const void* data;
  Dtype dtype;
  int64_t batch, count, dim;
  int64_t batch_stride, row_stride;

  VQ_INLINE const void* row(int64_t problem, int64_t index) const {
    return static_cast<const char*>(data) +
           (problem * batch_stride + index * row_stride) * element_size(dtype);
  }

  // One problem, as a batch of one.
  VQ_INLINE Rows problem(int64_t index) const {
    return {row(index, 0), dtype, 1, count, dim, 0, row_stride};
  }
};

// The codes to search, and by which distance.
struct Codebook {
  Rows codes;  // (B, K, d)
  MetricKind metric;
  const void* packed;  // what `prepare` wrote for the two, or null; only if the codes are Real
};

// B and N may be 0, here and in the structs below. K and d are at least 1 everywhere.
struct NearestParams {
  Rows x;  // (B, N, d)
  Codebook codebook;
  int64_t k;         // from 1 to K
  int64_t* indices;  // out (B, N, k); -1 for a non-finite row, and once the finite codes run out
  void* distances;   // out (B, N, k) Real, never decreasing; NaN where the index is -1
  bool* ambiguous = nullptr;  // out (B, N), for profiling: the screen left more than one code
};

// They bound the scratch memory of one row.
constexpr int64_t kMaxStages = 4096, kMaxBeam = 1024;

// vqcore.reference.residual_nearest is the definition. Residuals and sums are Real. A stage that
// finds no code gives index -1 and leaves NaN.
struct ResidualParams {
  Rows x;  // (1, N, d)
  const Codebook*
      stages;           // (Q) on the host, each (1, K, d) with a K of its own, and all one metric
  int64_t stage_count;  // Q
  int64_t beam;         // above 1 only if the metric is Euclidean
  Dtype real;
  int64_t* indices;  // out (N, Q)

  // Out (N) Real: the reported Euclidean distance from the last stage's input to its code. Where
  // the beam's path is taken, the lesser of its own and the greedy path's.
  void* distances;

  void* stage_distances;  // out (N, Q) Real, or null: that distance at each stage of the path
  void* quantized;        // out (N, d) Real, or null with it: the path's codes, added in order to 0
};

// Launches nothing.
struct PackedSizeParams {
  Rows codes;      // (B, K, d) Real
  int64_t* bytes;  // out, on the host: for one problem, a multiple of 256
};

// Each problem's bytes stand alone, as vmap slices and repeats them.
struct PrepareParams {
  Rows codes;  // (B, K, d) Real
  MetricKind metric;
  void* packed;  // out (B, bytes)
};

// The metric only chooses the code. The losses are Euclidean.
struct QuantizeParams {
  Rows x;  // (B, N, d)
  Codebook codebook;
  const bool* mask;       // (B, N), or null to keep every row
  void* quantized;        // out (B, N, d) in x's dtype; 0 if masked, else NaN where the index is -1
  int64_t* indices;       // out (B, N); -1 if masked
  void* commitment_loss;  // out, one Real: the kept rows' distances / (kept * d); 0 if none is kept
  void* codebook_loss;    // out, the same value
};

// With s = 2 / (kept * d), and c a row's code at full precision:
//   grad_x           = grad_quantized + s * grad_commitment_loss * (x - c); 0 in a masked row
//   grad_codebook[k] = s * grad_codebook_loss * sum of (c - x) over the rows of code k
// A kept row whose index is outside [0, K) has c = NaN in grad_x and no part in grad_codebook.
struct QuantizeBackwardParams {
  Rows x;                            // (B, N, d)
  Rows codebook;                     // (B, K, d)
  const bool* mask;                  // (B, N), or null
  const int64_t* indices;            // (B, N)
  Rows grad_quantized;               // (B, N, d) in x's dtype; null data drops the term
  const void* grad_commitment_loss;  // one Real; null drops the term
  const void* grad_codebook_loss;    // one Real; not null if grad_codebook is wanted
  void* grad_x;                      // out (B, N, d) in x's dtype, or null
  void* grad_codebook;               // out (B, K, d) in the codebook's dtype, or null
};

// Summed in float64, in an order that depends on the inputs alone.
struct ClusterSumsParams {
  Rows x;                  // (B, N, d)
  const int64_t* indices;  // (B, N); rows with an index outside [0, K) are skipped
  int64_t k;
  void* sums;    // out (B, K, d) Real
  void* counts;  // out (B, K) Real
};

// One step of a quantizer's moving averages, in place. `average` in vqcore/nn/_updates.py explains
// the arithmetic. A problem in which no row has a code is left as it is.
struct MovingAverageParams {
  static constexpr double kSmallestWeight = 1e-20;  // as in vqcore/nn/_updates.py

  Rows x;                  // (B, N, d), not float64; B is at least 1
  const int64_t* indices;  // (B, N); rows with an index outside [0, K) are skipped
  int64_t k;
  double decay;
  float* codebook;        // in and out (B, K, d), or null to leave it and the weights alone
  float* weights;         // in and out (B, K)
  float* recent_counts;   // in and out (B, K)
  int64_t* idle_steps;    // in and out (B, K); none is negative
  int64_t* longest_idle;  // out, one: the largest of the idle steps
};

// One tensor-core instruction for each sum: sums[i] += a[i] . b[i], rounded to float16 first.
struct TensorCoreSumsParams {
  const float *a, *b;  // (count, 16)
  float* sums;         // in and out (count)
  int64_t count;
};

}  // namespace vqcore
