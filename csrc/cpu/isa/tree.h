// The search among many short codes: a row visits the nearest boxes first, a vector at a time, and
// skips those that lie beyond its best code. Rounding is monotonic, so a box's float32 sum is at
// most that of any code inside it.
#pragma once

#include "common/bound.h"
#include "cpu/isa/pair.h"
#include "cpu/runtime/kernels.h"

namespace vqcore::cpu::VQCORE_ISA {

template <int kDim>
class TreeWalk {
 public:
  VQ_INLINE TreeWalk(const Boxes& boxes, const float* row, bool wants_runner_up)
      : boxes_(boxes), row_(row), wants_runner_up_(wants_runner_up) {}

  // Returns the nearest code, or -1 if no sum is finite.
  VQ_INLINE int64_t run() {
    Floats unvisited[kMaxTreeLevels];
    int level = boxes_.levels - 1;
    int64_t node = 0;
    for (unvisited[level] = box_sums(level, 0);;) {
      const int32_t nearest = fold<int32_t>(Ints(unvisited[level]), kMin);
      if (!(bit_cast<float>(nearest & -kLanes) <= limit_)) {
        if (++level == boxes_.levels) return best_;
        node /= kLanes;
        continue;
      }
      unvisited[level] = Ints(unvisited[level]) == nearest ? splat(kFar) : unvisited[level];
      const int64_t child = node * kLanes + (nearest & (kLanes - 1));
      if (level == 0) {
        visit_leaf(child);
      } else {
        --level, node = child;
        unvisited[level] = box_sums(level, node);
      }
    }
  }

  // At most the distance to any other code, if the runner-up was wanted.
  VQ_INLINE double others() const { return second_ < kTiny ? 0 : second_ / kSlack; }

 private:
  // Sums within this factor, or under kTiny, may be in the wrong order. It covers two sums' errors,
  // and the reported distance's.
  static constexpr float kSlack = 1 + 8 * (kDim + 12) * kFloatRounding;
  static constexpr float kTiny = 0x1p-100f, kFar = 0x1p127f;

  // With each child's lane written over its low bits. These order as integers do.
  VQ_INLINE Floats box_sums(int level, int64_t node) const {
    const float* lows = boxes_.nodes[level] + node * 2 * kDim * kLanes;
    Floats sums{};
#pragma GCC unroll 8
    for (int i = 0; i < kDim; ++i) {
      const Floats own = splat(row_[i]), low = load<Floats>(lows + i * kLanes);
      const Floats gap = own - minimum(maximum(own, low), load<Floats>(lows + (kDim + i) * kLanes));
      sums = multiply_add(gap, gap, sums);
    }
    return blend_bits(minimum(sums, splat(kFar)), lane_numbers(), kLanes - 1);
  }

  VQ_INLINE void visit_leaf(int64_t leaf) {
    Floats sums{};
#pragma GCC unroll 8
    for (int i = 0; i < kDim; ++i) {
      const Floats gap = splat(row_[i]) - load<Floats>(boxes_.leaves + (leaf * kDim + i) * kLanes);
      sums = multiply_add(gap, gap, sums);
    }
    if (!lanes_at_most(sums, splat(limit_))) return;

    const float least = fold<float>(sums, kMin);
    const float tied = greater(lesser(least, least_), kTiny) * kSlack;
    const uint64_t contenders = lanes_at_most(sums, splat(tied));
    if (wants_runner_up_) {
      // If several contend, the least of them is as low as the runner-up can be.
      const bool is_alone = !(contenders & (contenders - 1));
      const float next = is_alone ? fold<float>(sums == least ? splat(kFar) : sums, kMin) : least;
      second_ = lesser(lesser(second_, next), greater(least, least_));
    }
    if (least_ > tied) best_ = -1;
    least_ = lesser(least, least_);
    limit_ = lesser(limit_, wants_runner_up_ ? greater(second_, tied) : tied);
    for (uint64_t left = contenders; left; left &= left - 1) {
      const int64_t code = boxes_.indices[leaf * kLanes + __builtin_ctzll(left)];
      if (best_ < 0 || beats_best(code)) best_ = code;
    }
  }

  bool beats_best(int64_t code) const {
    const double own = defining_distance(row_, boxes_.codes[code], kDim);
    const double best = defining_distance(row_, boxes_.codes[best_], kDim);
    return own < best || (own == best && code < best_);
  }

  const Boxes& boxes_;
  const float* const row_;
  const bool wants_runner_up_;
  float limit_ = kFar / 2, least_ = kFar / 2, second_ = kFar / 2;
  int64_t best_ = -1;
};

template <int kDim = 1>
uint64_t search_tree(const Boxes& boxes, Answer<float>* answers, int count, bool wants_runner_up) {
  if constexpr (kDim < kMaxTreeDim) {
    if (boxes.codes.dim > kDim)
      return search_tree<kDim + 1>(boxes, answers, count, wants_runner_up);
  }
  const double margin = reported_margin<float>(kDim);
  uint64_t undecided = 0;
  for (int r = 0; r < count; ++r) {
    Answer<float>& answer = answers[r];
    TreeWalk<kDim> walk(boxes, answer.row, wants_runner_up);
    const int64_t code = is_finite(answer.row, kDim) ? walk.run() : -1;
    const double distance =
        code < 0 ? kNoLimit : reported_distance(answer.row, boxes.codes[code], kDim);
    if (distance > 0x1p120) {
      undecided |= uint64_t(1) << r;
    } else if (distance <= answer.radius * margin) {
      answer.best = {{distance, distance * (2 - margin), distance * margin}, code};
      answer.radius = wants_runner_up ? lesser(answer.radius, walk.others()) : distance;
    }
  }
  return undecided;
}

}  // namespace vqcore::cpu::VQCORE_ISA
