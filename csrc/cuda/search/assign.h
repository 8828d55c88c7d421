// Euclidean searches of the same rows against one codebook after another, as clustering makes them.
#pragma once

#include "cuda/runtime/workspace.h"
#include "cuda/search/search.h"

namespace vqcore::cuda {

// The rows are centred on themselves, so that they need be packed only once.
class Assigner {
 public:
  Assigner(const Rows& x, Runtime& runtime) : x_(x), runtime_(runtime) {}

  // The arguments are those of Search. Every codebook must have the same dtype.
  void assign(const Rows& codes, int64_t* indices, const int* active = nullptr);

 private:
  void keep_rows(Search search);

  const Rows x_;
  Runtime& runtime_;
  Workspace workspace_;
  PackedCodes transform_{};  // with nothing but the transform
  PackedRows rows_{};        // null unless every row stays packed between calls
};

// The reported squared distance from each row to its code, or NaN where the index is -1.
// `distances` is (B, N) of `dtype`: float64, or the operands' Real.
void measure(const Rows& x, const Rows& codes, int64_t* indices, const int* active, Dtype dtype,
             void* distances, void* stream);

inline Rows contiguous_rows(const void* data, Dtype dtype, int64_t batch, int64_t count,
                            int64_t dim) {
  return {data, dtype, batch, count, dim, count * dim, dim};
}

}  // namespace vqcore::cuda
