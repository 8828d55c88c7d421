// Cuts a residual search into slabs of rows, and chooses each one's route through the stages.
#include "cuda/quantize/residual/routes.h"
#include "cuda/runtime/ops.h"
#include "cuda/runtime/workspace.h"

namespace vqcore::cuda {
namespace {

// For each multiprocessor, as in search/slabs.h. Those slabs are too coarse here: one row of a wide
// beam can take megabytes.
constexpr int64_t kMostBytes = 2 << 20;

// Slabs are equal, so that the last is not a few rows that need as many launches as the others.
int64_t slab_rows(const ResidualParams& params) {
  const int64_t row_bytes = 2 * params.x.dim * element_size(params.real) + sizeof(int64_t) +
                            (params.beam > 1 ? beam_row_bytes(params) : 0);
  const int64_t most = current_device().multiprocessors * kMostBytes / row_bytes;
  return ceil_div(params.x.count, ceil_div(params.x.count, greater<int64_t>(most, 1)));
}

Chain slab_of(const ResidualParams& params, int64_t first, int64_t rows, char* residuals) {
  Chain chain{params, residuals};
  const auto advance = [&](void*& reals, int64_t each) {
    if (reals) reals = static_cast<char*>(reals) + first * each * element_size(params.real);
  };
  chain.x.data = params.x.row(0, first);
  chain.x.count = rows;
  chain.indices += first * params.stage_count;
  advance(chain.distances, 1);
  advance(chain.stage_distances, params.stage_count);
  advance(chain.quantized, params.x.dim);
  return chain;
}

void search_greedily(const Chain& chain, Runtime& runtime) {
  suits_relay(chain) ? search_by_relay(chain, runtime) : search_by_stages(chain, runtime);
}

void search_slab(const Chain& chain, Runtime& runtime) {
  if (chain.beam == 1) return search_greedily(chain, runtime);
  Chain undecoded = chain;
  undecoded.stage_distances = undecoded.quantized = nullptr;
  search_greedily(undecoded, runtime);
  improve_by_beam(undecoded, runtime);
  if (chain.quantized) decode(chain, runtime.stream());
}

}  // namespace

void residual_nearest(const ResidualParams& params, Runtime& runtime) {
  const int64_t count = params.x.count;
  if (count == 0) return;
  const int64_t rows = slab_rows(params);
  char* residuals;
  const Workspace workspace =
      allocate(runtime, array(residuals, 2 * rows * params.x.dim * element_size(params.real)));
  for (int64_t first = 0; first < count; first += rows) {
    search_slab(slab_of(params, first, lesser(rows, count - first), residuals), runtime);
  }
}

}  // namespace vqcore::cuda
