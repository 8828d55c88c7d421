// The hierarchical softmax's loss. A block takes a tile of one class's rows through one level.
#include "cuda/k_means/statistics.h"
#include "cuda/runtime/ops.h"
#include "cuda/softmax/softmax.h"

namespace vqcore::cuda {
namespace {

// Sets the saved logits in [first, end) of the tile's rows. A warp writes one row at a time.
template <class Real, class Value>
VQ_DEVICE void save(const SavedLogits& saved, const int64_t* rows, int count, int64_t first,
                    int64_t end, Value value) {
  const int64_t width = lesser(end, saved.logits) - first;
  for (int i = warp_in_block(); i < count; i += kBlockWarps) {
    Real* to = saved.row<Real>(rows[i]) + SavedLogits::kFirstLogit + first;
    for (int64_t column = lane(); column < width; column += kWarp) to[column] = value(i, column);
  }
}

// One level's part of the loss of the team's row.
template <class Element, class Real = RealOf<Element>>
VQ_DEVICE Real level_loss(const CrossEntropyParams& params, const SoftmaxGroups& groups, int count,
                          const Span& outcomes) {
  using Shared = RowTileShared<Element>;
  Shared& shared = shared_memory<Shared>();
  const auto& logits = shared.tile.logits.at;
  const SavedLogits saved = at_level(params.saved, outcomes.level);
  const bool has_row = team_in_block() < count, is_kept = has_row && outcomes.size > 0;
  const int64_t* row = shared.rows + team_in_block();
  const int64_t answer = is_kept ? groups.place(outcomes.level, params.targets.words[*row]) : -1;

  RunningSoftmax<Real> softmax;
  Real answer_logit = 0;
  for (int64_t first = 0; first < outcomes.size; first += Shared::kColumns) {
    const Span columns = outcomes.part(first, Shared::kColumns);
    shared.tile.compute(
        params.layer, groups, [&](int i) { return shared.rows[i]; }, count, columns);
    save<Real>(saved, shared.rows, count, first, first + columns.size,
               [&](int i, int64_t column) { return logits[i][column]; });
    if (!has_row) continue;
    softmax.take(logits[team_in_block()], int(columns.size));
    if (answer >= first && answer < first + columns.size) {
      answer_logit = logits[team_in_block()][answer - first];
    }
  }
  save<Real>(saved, shared.rows, count, outcomes.size, saved.logits,
             [](int, int64_t) { return Real(0); });

  const Normalizer<Real> normalizer = is_kept ? softmax.finish() : Normalizer<Real>{0, 0};
  if (has_row && member() == 0) {
    saved.row<Real>(*row)[SavedLogits::kPeak] = normalizer.peak;
    saved.row<Real>(*row)[SavedLogits::kLogSum] = normalizer.log_sum;
  }
  return -normalizer.log_prob(answer_logit);
}

// The word level adds to what the class level wrote. A loop over both would spill registers.
template <class Element, class Real = RealOf<Element>>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    row_losses_kernel(CrossEntropyParams params, SoftmaxGroups groups, Level level, Dtype dtype,
                      void* losses) {
  using Shared = RowTileShared<Element>;
  Shared& shared = shared_memory<Shared>();
  const SoftmaxGroups::Tile tile = groups.tile(blockIdx.x, Shared::kRows);
  const Span rows = groups.rows_of(tile, Shared::kRows);
  if (rows.size == 0) return;
  if (threadIdx.x < Shared::kRows) shared.rows[threadIdx.x] = groups.row(rows, threadIdx.x);
  __syncthreads();

  const Real loss = level_loss<Element>(params, groups, int(rows.size),
                                        groups.outcomes(level, tile.cluster - groups.classes));
  if (team_in_block() >= rows.size || member() > 0) return;
  const int64_t row = shared.rows[team_in_block()];
  const Real before =
      level == kClassLevel ? 0 : Real(load_element<double>({losses, dtype, 0}, row));
  store_element<double>(losses, dtype, row, before + loss);
}

// One block.
__global__ void __launch_bounds__(kBlock)
    total_loss_kernel(const double* sums, int64_t spans, SoftmaxGroups groups, Reduction reduction,
                      Dtype dtype, void* loss) {
  const double total = block_total(sums, spans);
  if (threadIdx.x > 0) return;
  store_element(loss, dtype, 0, reduction == Reduction::kSum ? total : total / groups.kept_rows());
}

}  // namespace

void cross_entropy(const CrossEntropyParams& params, Runtime& runtime) {
  const SoftmaxSort sort(params.layer, &params.targets, runtime);
  const auto find_losses = [&](Dtype dtype, void* losses) {
    with_product_type(params.layer, [&](auto element) {
      using Shared = RowTileShared<decltype(element)>;
      for (const Level level : {kClassLevel, kWordLevel}) {
        launch(row_losses_kernel<decltype(element)>, sort.groups().max_tiles(Shared::kRows), kBlock,
               sizeof(Shared), runtime.stream(), params, sort.groups(), level, dtype, losses);
      }
    });
  };
  if (params.targets.reduction == Reduction::kNone) {
    return find_losses(params.layer.real, params.loss);
  }

  const int64_t rows = params.layer.hidden.count, spans = ceil_div(rows, kSpanRows);
  double *losses, *sums;
  const Workspace workspace = allocate(runtime, array(losses, rows), array(sums, spans));
  find_losses(Dtype::kFloat64, losses);
  weighted_span_sums(nullptr, losses, 1, rows, sums, runtime.stream());
  launch(total_loss_kernel, 1, kBlock, sizeof(ReductionShared), runtime.stream(), sums, spans,
         sort.groups(), params.targets.reduction, params.layer.real, params.loss);
}

}  // namespace vqcore::cuda
