// What the hierarchical softmax's kernels share: a tile of logits, and the softmax of a row.
#pragma once

#include "cuda/runtime/path.h"
#include "cuda/softmax/groups.h"
#include "cuda/softmax/tile_product.h"

namespace vqcore::cuda {

// Calls `function` with a value of the type that the layer's products are taken in. Tensor cores
// serve bfloat16 alone: float16 would need its gradients scaled, and float32 would lose bits.
template <class Function>
void with_product_type(const SoftmaxLayer& layer, Function function) {
  const bool allowed = forced_path() != Path::kPlain && current_device().has_tensor_path;
  if (layer.real == Dtype::kFloat64) return function(double{});
  for (const Rows& matrix : {layer.hidden, layer.weight[kClassLevel], layer.weight[kWordLevel]}) {
    if (!allowed || matrix.dtype != Dtype::kBFloat16) return function(float{});
  }
  function(BFloat16{});
}

// On each multiprocessor, so that one block multiplies while the other waits for memory.
constexpr int kSoftmaxBlocks = 2;

// One level's parameters. Indexing a kernel's argument at run time would copy it to local memory.
template <class T>
VQ_DEVICE T at_level(const T (&both)[kLevels], Level level) {
  return level == kClassLevel ? both[kClassLevel] : both[kWordLevel];
}

// Lives in shared memory.
template <class Element, int kColumns>
struct LogitTile {
  using Real = RealOf<Element>;
  static constexpr int kRows = kTileSide<Element>, kStep = 8 * kPacketSize<Element>;

  union {
    struct {
      SharedTile<Element, kRows, kStep> hidden;
      SharedTile<Element, kColumns, kStep> weights;
    } operands;
    SharedTile<Real, kRows, kColumns> logits;
  };
  int64_t outcomes[kColumns];
  Real biases[kColumns];

  // Fills `logits` for `rows` rows and at most kColumns outcomes; a class with no words gets -inf.
  // It begins and ends with a barrier.
  template <class RowAt>
  VQ_DEVICE void compute(const SoftmaxLayer& layer, const SoftmaxGroups& groups, RowAt row_at,
                         int rows, const Span& columns) {
    __syncthreads();
    if (threadIdx.x < kColumns) {
      const Real* bias = static_cast<const Real*>(at_level(layer.bias, columns.level));
      const int64_t outcome = outcomes[threadIdx.x] = groups.outcome(columns, threadIdx.x);
      biases[threadIdx.x] = outcome < 0 ? Real(-INFINITY) : bias ? bias[outcome] : 0;
    }
    __syncthreads();

    const Rows weight = at_level(layer.weight, columns.level);
    const auto outcome_at = [&](int i) { return outcomes[i]; };
    TileProduct<Element, kColumns, Depth::kAlongLines, Depth::kAlongLines> product;
    TileCopy<Element, kRows, kStep> hidden_copy;
    TileCopy<Element, kColumns, kStep> weight_copy;
    hidden_copy.start(layer.hidden, row_at, 0);
    weight_copy.start(weight, outcome_at, 0);
    for (int64_t start = 0; start < weight.dim; start += kStep) {
      hidden_copy.finish(layer.hidden, row_at, start, operands.hidden);
      weight_copy.finish(weight, outcome_at, start, operands.weights);
      __syncthreads();
      hidden_copy.start(layer.hidden, row_at, start + kStep);
      weight_copy.start(weight, outcome_at, start + kStep);
      product.add(operands.hidden, operands.weights,
                  {rows, int(columns.size), int(lesser<int64_t>(weight.dim - start, kStep))});
      __syncthreads();
    }
    product.for_each(
        [&](int row, int column, Real sum) { logits.at[row][column] = sum + biases[column]; });
    __syncthreads();
  }
};

template <class Real>
struct Normalizer {
  Real peak, log_sum;

  VQ_DEVICE Real log_prob(Real logit) const { return logit - peak - log_sum; }
};

// A softmax that a team takes in, a tile's line at a time.
template <class Real>
class RunningSoftmax {
 public:
  // fmax drops a NaN, and the sum keeps it.
  VQ_DEVICE void take(const Real* logits, int count) {
    Real peak = peak_;
    for (int i = member(); i < count; i += kTeam) peak = fmax(peak, logits[i]);
    raise_peak(peak);
    for (int i = member(); i < count; i += kTeam) sum_ += exp(logits[i] - origin());
  }

  VQ_DEVICE Normalizer<Real> finish() {
    const Real of_pair = fmax(peak_, from_member(peak_, member() ^ 1));
    raise_peak(fmax(of_pair, from_member(of_pair, member() ^ 2)));
    return {peak_, log(team_sum(sum_))};
  }

 private:
  // While every logit is -inf, the sum must stay 0.
  VQ_DEVICE Real origin() const { return peak_ == -INFINITY ? 0 : peak_; }

  VQ_DEVICE void raise_peak(Real peak) {
    const Real before = peak_;
    peak_ = peak;
    sum_ *= exp(before - origin());
  }

  Real peak_ = -INFINITY, sum_ = 0;
};

// The shared memory of a kernel that takes a tile of rows through whole softmaxes.
template <class Element>
struct RowTileShared {
  static constexpr int kRows = kTileSide<Element>, kColumns = 2 * kRows;

  LogitTile<Element, kColumns> tile;
  int64_t rows[kRows];  // -1 past the last
};

}  // namespace vqcore::cuda
