// What the hierarchical softmax's launchers take. N rows, H features, G classes, V words.
// Conventions are those of params.h; "Real" is double if hidden or either weight is.
//
// Both levels are one problem: a row has a softmax over a group of a weight's rows, its outcomes.
// At the class level there is one group, the classes that have words. At the word level each class
// is a group. A group's outcomes are in increasing order.
#pragma once

#include "common/params.h"

namespace vqcore {

enum Level : int { kClassLevel, kWordLevel, kLevels };

enum class Reduction : int32_t { kNone, kMean, kSum };

struct SoftmaxLayer {
  Rows hidden;                // (1, N, H); N may be 0
  Rows weight[kLevels];       // (1, G, H) and (1, V, H)
  const void* bias[kLevels];  // (G) and (V) Real, each or null
  const int64_t* word_class;  // (V); a value outside [0, G) is an error
  Dtype real;
};

// What the forward leaves for the backward at one level, for each row: its largest logit, the log
// of the sum of exp(logit - largest), then its first logits. The backward computes the rest again.
// Unused places hold 0. On CUDA a class with no words keeps its place, with a logit of -inf.
struct SavedLogits {
  static constexpr int64_t kPeak = 0, kLogSum = 1, kFirstLogit = 2;

  void* data;  // (N, kFirstLogit + logits) Real
  int64_t logits;

  template <class Real>
  VQ_INLINE Real* row(int64_t index) const {
    return static_cast<Real*>(data) + index * (kFirstLogit + logits);
  }
};

struct SoftmaxTargets {
  const int64_t* words;  // (N); outside [0, V) and not ignore_index is an error
  int64_t ignore_index;
  Reduction reduction;
};

struct CrossEntropyParams {
  SoftmaxLayer layer;
  SoftmaxTargets targets;
  SavedLogits saved[kLevels];  // out
  void* loss;  // out (N) Real, 0 where ignored, or one Real; the mean of no rows is NaN
};

struct CrossEntropyBackwardParams {
  SoftmaxLayer layer;
  SoftmaxTargets targets;
  SavedLogits saved[kLevels];
  const void* grad_loss;       // Real, of the loss's shape
  void* grad_hidden;           // out (N, H) in hidden's dtype, or null
  void* grad_weight[kLevels];  // out, in each weight's shape and dtype, each or null
  void* grad_bias[kLevels];    // out (G) and (V) Real

  // For sparse gradients, or null: a permutation (V) that says where each word's two gradients go.
  // Those of a class that is no row's target may then be left unwritten.
  const int64_t* word_places;

  VQ_INLINE int64_t place_of(Level level, int64_t outcome) const {
    if (level == kClassLevel || !word_places) return outcome;
    const int64_t place = word_places[outcome];
    return uint64_t(place) < uint64_t(layer.weight[kWordLevel].count) ? place : 0;
  }
};

struct TopWordsParams {
  SoftmaxLayer layer;
  int64_t k;        // 1 to V
  void* log_probs;  // out (N, k) Real, in the order of ranks_before
  int64_t* words;   // out (N, k)
};

// The likelier first, then the lower index. NaN comes before all, as in torch.topk.
template <class Real>
VQ_INLINE bool ranks_before(Real value, int64_t index, Real other, int64_t other_index) {
  if (value > other) return true;
  if (value < other) return false;
  const bool is_nan = value != value, other_is_nan = other != other;
  return is_nan == other_is_nan ? index < other_index : is_nan;
}

}  // namespace vqcore
