// The step that both gradients of the softmax are made of: a square of the logits' gradients is
// formed in shared memory, and multiplied by a strip of the weights or of hidden. The squares are
// never stored, since the host cannot know how many there are.
#pragma once

#include "cuda/softmax/softmax.h"

namespace vqcore::cuda {

// Lives in shared memory.
template <class Element>
struct GradientTiles {
  using Real = RealOf<Element>;
  static constexpr int kSide = kTileSide<Element>, kStrip = 2 * kSide;

  // A thread has one outcome of the square, for rows this far apart.
  static constexpr int kRowStep = kBlock / kSide;

  struct RowTerms {
    int64_t row, answer;  // -1 if there is no row
    Normalizer<Real> normalizer;
    Real upstream;
  };

  union {
    LogitTile<Element, kSide> unsaved;
    SharedTile<Element, kSide, kStrip> strip;
    SharedTile<Real, kSide, kStrip> result;
  };
  SharedTile<Element, kSide, kSide> square;  // (rows, outcomes)
  RowTerms terms[kBlock];

  // Describes the first kBlock of `rows`. It begins and ends with a barrier.
  VQ_DEVICE void find_terms(const CrossEntropyBackwardParams& params, const SoftmaxGroups& groups,
                            Level level, const Span& rows) {
    RowTerms own{groups.row(rows, threadIdx.x), -1, {}, 0};
    if (own.row >= 0) {
      const Real* saved = at_level(params.saved, level).template row<Real>(own.row);
      const Reduction reduction = params.targets.reduction;
      own.answer = groups.place(level, params.targets.words[own.row]);
      own.normalizer = {saved[SavedLogits::kPeak], saved[SavedLogits::kLogSum]};
      own.upstream =
          static_cast<const Real*>(params.grad_loss)[reduction == Reduction::kNone ? own.row : 0];
      if (reduction == Reduction::kMean) own.upstream /= Real(groups.kept_rows());
    }
    __syncthreads();
    terms[threadIdx.x] = own;
    __syncthreads();
  }

  // Fills `square` for `count` rows from `rows` on, and the outcomes from `first` on. Meanwhile it
  // copies `strip` from `matrix`. Returns the sum of this thread's gradients, before they are
  // rounded to Element. It begins and ends with a barrier.
  template <class RowAt>
  VQ_DEVICE Real prepare(const CrossEntropyBackwardParams& params, const SoftmaxGroups& groups,
                         const RowTerms* rows, int count, const Span& outcomes, int64_t first,
                         const Rows& matrix, RowAt row_at, int64_t first_column) {
    const SavedLogits saved = at_level(params.saved, outcomes.level);
    const Span columns = outcomes.part(first, kSide);
    const bool is_saved = first + columns.size <= saved.logits;
    if (!is_saved) {
      unsaved.compute(params.layer, groups, [&](int i) { return rows[i].row; }, count, columns);
    }
    TileCopy<Element, kSide, kStrip> copy;
    copy.start(matrix, row_at, first_column);

    // All loads start before the first is used.
    const int column = threadIdx.x % kSide, top = threadIdx.x / kSide;
    const bool has_outcome = groups.outcome(columns, column) >= 0;
    Real logits[kSide / kRowStep] = {};
#pragma unroll
    for (int i = 0; i < kSide / kRowStep; ++i) {
      const int line = top + i * kRowStep;
      if (!has_outcome || rows[line].row < 0) continue;
      logits[i] = is_saved
                      ? saved.row<Real>(rows[line].row)[SavedLogits::kFirstLogit + first + column]
                      : unsaved.logits.at[line][column];
    }
    __syncthreads();
    copy.finish(matrix, row_at, first_column, strip);

    Real sum = 0;
#pragma unroll
    for (int i = 0; i < kSide / kRowStep; ++i) {
      const RowTerms& of = rows[top + i * kRowStep];
      Real gradient = 0;
      if (has_outcome && of.row >= 0) {
        const Real probability = exp(of.normalizer.log_prob(logits[i]));
        gradient = of.upstream * (probability - Real(of.answer == first + column));
      }
      square.at[top + i * kRowStep][column] = Element(gradient);
      sum += gradient;
    }
    __syncthreads();
    return sum;
  }

  // Writes line i of a product to row `row_at(i)` of a contiguous matrix with `dim` columns.
  template <class Product, class RowAt>
  VQ_DEVICE void write(const Product& product, int count, void* data, Dtype dtype, int64_t dim,
                       RowAt row_at, int64_t first_column) {
    __syncthreads();
    product.for_each([&](int row, int column, Real sum) { result.at[row][column] = sum; });
    __syncthreads();
    const int column = threadIdx.x % kStrip;
    if (first_column + column >= dim) return;
    with_elements<Real>(dtype, [&](auto stored) {
      using Stored = decltype(stored);
      Stored* to = static_cast<Stored*>(data) + first_column + column;
      for (int line = threadIdx.x / kStrip; line < count; line += kBlock / kStrip) {
        to[row_at(line) * dim] = narrow<Stored>(result.at[line][column]);
      }
    });
  }
};

}  // namespace vqcore::cuda
