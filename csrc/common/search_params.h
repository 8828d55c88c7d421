// The search's two nouns, and what its launchers take. Conventions are those of params.h.
#pragma once

#include "common/metrics/list.h"
#include "common/params.h"

namespace vqcore {

// What is searched: codes in the dtype that they are stored in, with their packed form.
struct Database {
  Rows codes;  // (B, K, d)

  // Null, or what `prepare` wrote for the question's metric and the search's Real.
  const void* packed = nullptr;
};

// What is asked of each row: a metric, and what to collect.
struct Question {
  MetricKind metric = MetricKind::kEuclidean;
  int32_t k = 1;  // from 1 to K

  // For Lloyd on the CPU, which is Euclidean with a k of 1: also bound the second nearest distance.
  bool bounds_runner_up = false;
};

struct SearchParams {
  Rows x;  // (B, N, d)
  Database database;
  Question question;
  int64_t* indices;  // out (B, N, k); -1 for a non-finite row, and once the finite codes run out
  void* distances = nullptr;  // out (B, N, k) Real, never decreasing; NaN where the index is -1
  bool* ambiguous = nullptr;  // out (B, N), for profiling: the screen left more than one code
};

// Launches nothing.
struct PackedSizeParams {
  Rows codes;      // (B, K, d)
  int64_t* bytes;  // out, on the host: for one problem, a multiple of 256
};

// Each problem's bytes stand alone, as vmap slices and repeats them.
struct PrepareParams {
  Rows codes;  // (B, K, d)
  MetricKind metric;
  void* packed;  // out (B, bytes)
};

// One tensor-core instruction for each sum: sums[i] += a[i] . b[i], rounded to float16 first.
struct TensorCoreSumsParams {
  const float *a, *b;  // (count, 16)
  float* sums;         // in and out (count)
  int64_t count;
};

}  // namespace vqcore
