#include "cpu/runtime/ops.h"
#include "cpu/search/packed_codes.h"

namespace vqcore::cpu {

void packed_size(const PackedSizeParams& params, Runtime&) {
  const Rows& codes = params.codes;
  with_working_type(codes.dtype, codes.dtype, [&]<class Real>(Real) {
    *params.bytes = PackedCodes<Real>::bytes(codes.count, codes.dim);
  });
}

void prepare(const PrepareParams& params, Runtime& runtime) {
  const Rows& codes = params.codes;
  with_working_type(codes.dtype, codes.dtype, [&]<class Real>(Real) {
    const int64_t bytes = PackedCodes<Real>::bytes(codes.count, codes.dim);
    for_each_problem(runtime, codes.batch, [&](int64_t problem) {
      PackedCodes<Real>::store(codes.problem(problem), params.metric,
                               static_cast<char*>(params.packed) + problem * bytes, runtime);
    });
  });
}

}  // namespace vqcore::cpu
