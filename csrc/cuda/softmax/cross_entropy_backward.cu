// The hierarchical softmax's gradients. Each element is summed in a fixed order, with no atomics.
#include "cuda/runtime/ops.h"
#include "cuda/softmax/logit_gradients.h"

namespace vqcore::cuda {
namespace {

// A block sums one strip of columns for a tile of one class's rows, over both levels.
template <class Element>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    grad_hidden_kernel(CrossEntropyBackwardParams params, SoftmaxGroups groups, unsigned strips) {
  using Tiles = GradientTiles<Element>;
  Tiles& tiles = shared_memory<Tiles>();
  const SoftmaxGroups::Tile tile = groups.tile(blockIdx.x / strips, Tiles::kSide);
  const Span rows = groups.rows_of(tile, Tiles::kSide);
  if (rows.size == 0) return;
  const Rows& hidden = params.layer.hidden;
  const int64_t first_column = int64_t(blockIdx.x % strips) * Tiles::kStrip;
  const int width = int(lesser<int64_t>(hidden.dim - first_column, Tiles::kStrip));

  TileProduct<Element, Tiles::kStrip, Depth::kAlongLines, Depth::kAcrossLines> product;
#pragma unroll 1
  for (int level = 0; level < kLevels; ++level) {
    const Span outcomes = groups.outcomes(Level(level), tile.cluster - groups.classes);
    if (outcomes.size == 0) break;
    tiles.find_terms(params, groups, outcomes.level, rows);
    for (int64_t first = 0; first < outcomes.size; first += Tiles::kSide) {
      tiles.prepare(
          params, groups, tiles.terms, int(rows.size), outcomes, first,
          at_level(params.layer.weight, outcomes.level),
          [&](int i) { return groups.outcome(outcomes, first + i); }, first_column);
      product.add(tiles.square, tiles.strip,
                  {int(rows.size), width, int(outcomes.part(first, Tiles::kSide).size)});
    }
  }
  tiles.write(
      product, int(rows.size), params.grad_hidden, hidden.dtype, hidden.dim,
      [&](int i) { return groups.row(rows, i); }, first_column);
}

// A softmax with many rows is split by rows. Each split of each tile of its outcomes gets a slot
// for its sums, and a softmax takes at most one slot for each run of its rows.
constexpr int64_t kLeastSplitRuns = 4;

VQ_INLINE int64_t split_count(int64_t rows, int64_t outcomes, int side) {
  const int64_t runs = greater(ceil_div(outcomes, side), kLeastSplitRuns);
  return greater<int64_t>(1, rows / kRunLength / runs);
}

// One split of one tile of outcomes.
struct WeightJob {
  Span outcomes, rows;
  int64_t first;  // of the tile's outcomes; past the end if there is no job
  int64_t split, splits, first_slot;

  static VQ_DEVICE WeightJob at(const Span& outcomes, const Span& rows, int64_t index,
                                int64_t first_slot, int side) {
    const int64_t splits = split_count(rows.size, outcomes.size, side), split = index % splits;
    const int64_t share = round_up(ceil_div(rows.size, splits), side);
    return {outcomes, rows.part(split * share, share), index / splits * side, split,
            splits,   first_slot + index - split};
  }

  VQ_DEVICE bool exists() const { return first < outcomes.size; }

  // The row of the gradient that an outcome of the tile has, even if it is a class with no words.
  VQ_DEVICE int64_t gradient_row(const CrossEntropyBackwardParams& params,
                                 const SoftmaxGroups& groups, int i) const {
    if (outcomes.level == kClassLevel) return first + i;
    return params.place_of(kWordLevel, groups.outcome(outcomes, first + i));
  }
};

template <class Real>
struct WeightPlan {
  int64_t class_jobs;
  unsigned strips;
  Real* weight_slots;  // (slots, side, H)
  Real* bias_slots;    // (slots, side)

  // The class level's jobs are long, so they come first. After them, a tile of a class's words is
  // a job if the class is not split, and a run of its rows stands for one if it is.
  VQ_DEVICE WeightJob job(const SoftmaxGroups& groups, int side) const {
    const int64_t index = blockIdx.x / strips;
    Span outcomes{kClassLevel, 0, groups.classes}, rows{kClassLevel, 0, groups.all_rows()};
    int64_t number = index, first_slot = groups.sorted.count / kRunLength;
    if (index >= class_jobs) {
      const SoftmaxGroups::Tile tile = groups.tile(index - class_jobs, side);
      if (tile.cluster < 0 || tile.cluster == groups.ignored_cluster()) return {};
      const bool of_rows = tile.cluster >= groups.classes;
      outcomes = groups.members(of_rows ? tile.cluster - groups.classes : tile.cluster);
      rows = groups.members(of_rows ? tile.cluster : tile.cluster + groups.classes);
      const int unit = of_rows ? kRunLength : side;
      const bool is_split = split_count(rows.size, outcomes.size, side) > 1;
      if (is_split != of_rows || tile.start % unit) return {};
      number = tile.start / unit;
      first_slot = rows.first / kRunLength;
    }
    return WeightJob::at(outcomes, rows, number, first_slot, side);
  }
};

// The job lies in shared memory too, as the product leaves no registers for it.
template <class Element>
struct WeightTiles : GradientTiles<Element> {
  WeightJob job;
  double bias_sums[kBlock];
};

// A block sums one strip of columns for one job. The first strip's block also sums the bias.
template <class Element, class Real = RealOf<Element>>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    grad_weight_kernel(CrossEntropyBackwardParams params, SoftmaxGroups groups,
                       WeightPlan<Real> plan) {
  using Tiles = WeightTiles<Element>;
  constexpr int kSide = Tiles::kSide;
  Tiles& tiles = shared_memory<Tiles>();
  if (threadIdx.x == 0) tiles.job = plan.job(groups, kSide);
  tiles.bias_sums[threadIdx.x] = 0;
  __syncthreads();
  const WeightJob& job = tiles.job;
  const Level level = job.outcomes.level;
  void* const grad_weight = at_level(params.grad_weight, level);
  const int64_t first_column = int64_t(blockIdx.x % plan.strips) * Tiles::kStrip;
  if (!job.exists() || (!grad_weight && first_column > 0)) return;
  const Rows& hidden = params.layer.hidden;
  const int height = int(job.outcomes.part(job.first, kSide).size);
  const int width =
      grad_weight ? int(lesser<int64_t>(hidden.dim - first_column, Tiles::kStrip)) : 0;

  TileProduct<Element, Tiles::kStrip, Depth::kAcrossLines, Depth::kAcrossLines> product;
  for (int64_t done = 0; done < job.rows.size; done += kSide) {
    if (done % kBlock == 0) tiles.find_terms(params, groups, level, job.rows.part(done, kBlock));
    const auto* rows = tiles.terms + done % kBlock;
    const int count = int(job.rows.part(done, kSide).size);
    tiles.bias_sums[threadIdx.x] += tiles.prepare(
        params, groups, rows, count, job.outcomes, job.first, hidden,
        [&](int i) { return rows[i].row; }, first_column);
    product.add(tiles.square, tiles.strip, {height, width, count});
  }

  const bool is_split = job.splits > 1;
  const int64_t first_in_slot = (job.first_slot + job.split) * kSide;
  const auto row_at = [&](int i) {
    return is_split ? first_in_slot + i : job.gradient_row(params, groups, i);
  };
  if (grad_weight) {
    tiles.write(product, height, is_split ? plan.weight_slots : grad_weight,
                is_split ? kDtypeOf<Real> : at_level(params.layer.weight, level).dtype, hidden.dim,
                row_at, first_column);
  }
  if (first_column > 0) return;

  __syncthreads();
  if (int(threadIdx.x) >= height) return;
  double bias_sum = 0;
  for (int i = threadIdx.x; i < kBlock; i += kSide) bias_sum += tiles.bias_sums[i];
  Real* to = is_split ? plan.bias_slots : static_cast<Real*>(at_level(params.grad_bias, level));
  to[row_at(threadIdx.x)] = Real(bias_sum);
}

template <class Real>
VQ_DEVICE double add_splits(const Real* slots, int64_t splits, int64_t stride) {
  double total = 0;
#pragma unroll 8
  for (int64_t split = 0; split < splits; ++split) total += slots[split * stride];
  return total;
}

// On the same grid. The blocks that split a tile's rows now share out its elements.
template <class Real>
__global__ void __launch_bounds__(kBlock)
    add_splits_kernel(CrossEntropyBackwardParams params, SoftmaxGroups groups,
                      WeightPlan<Real> plan) {
  constexpr int kSide = GradientTiles<Real>::kSide, kStrip = GradientTiles<Real>::kStrip;
  const WeightJob job = plan.job(groups, kSide);
  if (!job.exists() || job.splits == 1) return;
  const Level level = job.outcomes.level;
  const int64_t dim = params.layer.hidden.dim, first = job.first_slot * kSide;
  const int64_t column = int64_t(blockIdx.x % plan.strips) * kStrip + threadIdx.x % kStrip;
  if (column >= dim) return;

  constexpr int kLines = kBlock / kStrip;
  const int64_t height = job.outcomes.part(job.first, kSide).size;
  for (int64_t i = job.split * kLines + threadIdx.x / kStrip; i < height;
       i += job.splits * kLines) {
    const int64_t row = job.gradient_row(params, groups, int(i));
    if (void* grad_weight = at_level(params.grad_weight, level)) {
      store_element(
          grad_weight, at_level(params.layer.weight, level).dtype, row * dim + column,
          add_splits(plan.weight_slots + (first + i) * dim + column, job.splits, kSide * dim));
    }
    if (column > 0) continue;
    static_cast<Real*>(at_level(params.grad_bias, level))[row] =
        Real(add_splits(plan.bias_slots + first + i, job.splits, kSide));
  }
}

template <class Element>
void differentiate(const CrossEntropyBackwardParams& params, const SoftmaxGroups& groups,
                   Runtime& runtime) {
  using Tiles = GradientTiles<Element>;
  using Real = RealOf<Element>;
  constexpr int kSide = Tiles::kSide;
  const int64_t rows = params.layer.hidden.count, dim = params.layer.hidden.dim;
  const int64_t strips = ceil_div(dim, Tiles::kStrip);
  if (params.grad_hidden) {
    launch(grad_hidden_kernel<Element>, groups.max_tiles(kSide) * strips, kBlock, sizeof(Tiles),
           runtime.stream(), params, groups, unsigned(strips));
  }

  const bool for_weights = params.grad_weight[kClassLevel] || params.grad_weight[kWordLevel];
  const bool may_split = split_count(rows, 1, kSide) > 1;
  const int64_t slots = may_split ? groups.sorted.count / kRunLength + rows / kRunLength : 0;
  WeightPlan<Real> plan{ceil_div(groups.classes, kSide) * split_count(rows, groups.classes, kSide),
                        unsigned(for_weights ? strips : 1), nullptr, nullptr};
  const Workspace workspace =
      allocate(runtime, array(plan.weight_slots, for_weights ? slots * kSide * dim : 0),
               array(plan.bias_slots, slots * kSide));
  const int64_t blocks = (plan.class_jobs + groups.max_tiles(kSide)) * plan.strips;
  launch(grad_weight_kernel<Element>, blocks, kBlock, sizeof(WeightTiles<Element>),
         runtime.stream(), params, groups, plan);
  if (may_split) {
    launch(add_splits_kernel<Real>, blocks, kBlock, 0, runtime.stream(), params, groups, plan);
  }
}

}  // namespace

void cross_entropy_backward(const CrossEntropyBackwardParams& params, Runtime& runtime) {
  const SoftmaxSort sort(params.layer, &params.targets, runtime);
  with_product_type(params.layer, [&](auto element) {
    differentiate<decltype(element)>(params, sort.groups(), runtime);
  });
}

}  // namespace vqcore::cuda
