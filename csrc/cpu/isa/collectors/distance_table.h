// Writes, lowers and reads the bounds of cpu/k_means/table_labels.h.
#pragma once

#include "cpu/isa/sweep.h"

namespace vqcore::cpu::VQCORE_ISA {

// Turns one row's scores into lower bounds on its distances, in whole steps.
VQ_INLINE void write_steps(const float* scores, int64_t count, float least_square,
                           float steps_per_unit, Steps* bounds) {
  // Twice rough_root's error, which covers every rounding here too.
  const float scale = steps_per_unit * (1 - 0x1p-10f);
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats score = load<Floats>(scores + at);
    // The doubled score has twice the slack, and the row's square no more.
    const Floats square = 2 * score + (least_square - 4 * kUnderflowSlack);
    const Floats steps = minimum(rough_root(square) * scale, splat(float(kMaxSteps)));
    // A copy's score says nothing of its distance.
    const Ints is_known = (square > kUnderflowSlack) & (score < kOpenThreshold);
    const Ints whole = __builtin_convertvector(Floats(Ints(steps) & is_known), Ints);
    store(bounds + at, __builtin_convertvector(whole, Vector<Steps>));
  }
}

template <class Real>
void bound_rows(const Sweep<Real>& sweep, TableRow<Real>* rows, float steps_per_unit) {
  RowBlock<Real> block;
  load_rows(sweep, [&](int r) { return rows[r].row; }, block);
  float lowest[kBlockRows];
  for_each_tile(sweep, block, [&](const Tile& tile) {
    for (int tile_row = 0; tile_row < tile.rows; ++tile_row) {
      const int r = tile.first_row + tile_row;
      write_steps(tile.scores[tile_row], tile.codes, block.least_square[r],
                  block.is_screened(r) ? steps_per_unit : 0, rows[r].bounds + tile.first_code);
      const float score = lowest_score(tile, tile_row);
      if (tile.first_code == sweep.begin || score < lowest[r]) {
        lowest[r] = score;
        rows[r].likeliest = tile.first_code + place_of(score);
      }
    }
    return true;
  });
}

inline int list_rivals(Steps* bounds, const Steps* moves, int64_t count, Steps limit, int most,
                       int32_t* list) {
  // Two bounds to a lane: the even codes' hits come first, then the odd ones'.
  constexpr int kPart = 2 * kLanes;
  using Part = Vector<Steps, kPart>;
  const auto within = [=](Ints steps) {
    return lanes_at_most(to_floats(steps & kMaxSteps), splat(float(limit)));
  };
  int length = 0;
  for (int64_t first = 0; first < count && length <= most; first += kCodePadding) {
    uint64_t hits = 0;
    for (int at = 0; at < kCodePadding; at += kPart) {
      const Part move = load<Part>(moves + first + at);
      const Part lowered = kMax(load<Part>(bounds + first + at), move) - move;
      store(bounds + first + at, lowered);
      hits |= (within(Ints(lowered)) | within(Ints(lowered) >> 16) << kLanes) << at;
    }
    // The first hit, or none, takes no branch.
    do {
      const int bit = __builtin_ctzll(hits | uint64_t(1) << 63);
      list[length] = int32_t(first) + bit / kPart * kPart + bit % kLanes * 2 + bit / kLanes % 2;
      length += hits != 0;
      hits &= hits - 1;
    } while (__builtin_expect(hits != 0, 0));
  }
  return length;
}

}  // namespace vqcore::cpu::VQCORE_ISA
