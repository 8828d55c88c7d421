// What the quantizers' launchers take. Conventions are those of params.h.
#pragma once

#include "common/search_params.h"

namespace vqcore {

// They bound the scratch memory of one row.
constexpr int64_t kMaxStages = 4096, kMaxBeam = 1024;

// vqcore.reference.residual_nearest is the definition. Residuals and sums are Real. A stage that
// finds no code gives index -1 and leaves NaN.
struct ResidualParams {
  Rows x;                  // (1, N, d)
  const Database* stages;  // (Q) on the host, each (1, K, d) with a K of its own
  int64_t stage_count;     // Q
  MetricKind metric;
  int64_t beam;  // above 1 only if the metric is Euclidean
  Dtype real;
  int64_t* indices;  // out (N, Q)

  // Out (N) Real: the reported Euclidean distance from the last stage's input to its code. Where
  // the beam's path is taken, the lesser of its own and the greedy path's.
  void* distances;

  void* stage_distances;  // out (N, Q) Real, or null: that distance at each stage of the path
  void* quantized;        // out (N, d) Real, or null with it: the path's codes, added in order to 0
};

// The metric only chooses the code. The losses are Euclidean.
struct QuantizeParams {
  Rows x;  // (B, N, d)
  Database database;
  MetricKind metric;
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

}  // namespace vqcore
