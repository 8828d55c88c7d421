// The search's two nouns, and what its launchers take. Conventions are those of params.h.
#pragma once

#include <functional>

#include "common/metrics/list.h"
#include "common/params.h"

namespace vqcore {

// What is searched: codes in the dtype that they are stored in, with their packed form.
struct Database {
  Rows codes;  // (B, K, d)

  // Null, or (B, packed_bytes) that `prepare` wrote for the search's Real. A backend ignores what
  // another backend or version wrote.
  const void* packed = nullptr;
  int64_t packed_bytes = 0;

  // One problem, as a batch of one.
  Database problem(int64_t index) const {
    const char* own = packed ? static_cast<const char*>(packed) + index * packed_bytes : nullptr;
    return {codes.problem(index), own, packed_bytes};
  }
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

// Three arrays with an entry for each pair of a row and a code, in any order.
struct Pairs {
  int64_t *rows, *indices;
  void* distances;  // Real: the reported ones
};

// Every pair of a finite row and a finite code whose defining distance is at most the radius.
struct WithinParams {
  Rows x;  // (1, N, d)
  Database database;
  MetricKind metric;
  double radius;  // not NaN

  // Row i meets only the codes before `first_row + i`. Where x is some of the database's own rows,
  // that gives each pair once. It is K or more to meet all codes.
  int64_t first_row;

  // With more pairs than this, the launcher stops as soon as it can and allocates none.
  int64_t max_pairs;
  std::function<Pairs(int64_t count)> allocate;
};

// Each problem's bytes stand alone, as vmap slices and repeats them.
struct PrepareParams {
  Rows codes;  // (B, K, d)
  MetricKind metric;
  std::function<void*(int64_t bytes)> allocate;  // out (B, bytes), a multiple of 256; called once
};

// One tensor-core instruction for each sum: sums[i] += a[i] . b[i], rounded to float16 first.
struct TensorCoreSumsParams {
  const float *a, *b;  // (count, 16)
  float* sums;         // in and out (count)
  int64_t count;
};

}  // namespace vqcore
