#include <cstring>

#include "cpu/runtime/ops.h"
#include "cpu/runtime/pages.h"
#include "cpu/search/index.h"

namespace vqcore::cpu {
namespace {

// What a prepared database is taken to be for: so many rows like its own codes, each wanting ten.
constexpr double kExpectedRows = 20'000;
constexpr int kExpectedK = 10;

// With fewer, a search of one row takes less time than its sketch does.
constexpr int64_t kLeastSketchedCodes = 4096;

template <class Real>
void pack(const PrepareParams& params, Runtime& runtime) {
  const Rows& codes = params.codes;
  const TileProduct<Real>& product = PackedCodes<Real>::first_product(codes.dim);
  const int64_t bytes = PackedCodes<Real>::bytes(codes, product);
  const auto pack_into = [&](void* memory) {
    for_each_problem(runtime, codes.batch, [&](int64_t problem) {
      PackedCodes<Real>(codes.problem(problem), params.metric, product,
                        static_cast<char*>(memory) + problem * bytes, runtime);
    });
  };
  if (sizeof(Real) == 8 || codes.batch != 1 ||
      (codes.count < kLeastSketchedCodes && !always_sketches)) {
    return pack_into(params.allocate(bytes));
  }

  // The trial needs the screen, and decides how much memory follows it.
  const Array<char> screen(bytes);
  pack_into(screen.data());
  Index<Real> index({codes, screen.data(), bytes}, 0, params.metric, 0, runtime);
  const int32_t k = int32_t(lesser<int64_t>(kExpectedK + 1, codes.count));
  const std::optional<SketchPlan> plan =
      index.plan(codes, kExpectedRows, {params.metric, k}, false, 1);
  char* memory = static_cast<char*>(
      params.allocate(bytes + (plan ? SketchedCodes::bytes(codes, plan->dim) : 0)));
  prefer_huge_pages(memory, bytes);
  std::memcpy(memory, screen.data(), bytes);
  if (plan) SketchedCodes(codes, params.metric, *plan, memory + bytes, runtime);
}

}  // namespace

void prepare(const PrepareParams& params, Runtime& runtime) {
  with_working_type(params.codes.dtype, params.codes.dtype,
                    [&]<class Real>(Real) { pack<Real>(params, runtime); });
}

}  // namespace vqcore::cpu
