// One step of greedy k-means++, with the screen ruling out most distances.
#pragma once

#include "cpu/isa/sweep.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Real>
void try_rows(const Sweep<Real>& sweep, const Trials<Real>& trials, double* gains) {
  const Codes<Real> codes = codes_of<Real>(sweep.screen.codes);
  RowBlock<Real> block;
  load_rows(sweep, [&](int r) { return trials.rows[r]; }, block);
  __builtin_memset(trials.improved_by + sweep.begin, 0,
                   size_t(sweep.end - sweep.begin) * sizeof(uint32_t));

  for_each_tile(sweep, block, [&](const Tile& tile) {
    for (int r = 0; r < tile.rows; ++r) {
      const int trial = tile.first_row + r;
      const float half_square =
          block.is_screened(trial) ? block.least_square[trial] / 2 : -kOpenThreshold / 2;
      for (int at = 0; at < tile.codes; at += kLanes) {
        uint64_t hits = lanes_at_most(load<Floats>(tile.scores[r] + at) + half_square,
                                      load<Floats>(trials.radii + tile.first_code + at));
        for (; hits != 0; hits &= hits - 1) {
          const int64_t code = tile.first_code + at + __builtin_ctzll(hits);
          const double distance = reported_distance(trials.rows[trial], codes[code], codes.dim);
          if (!(distance < trials.closest[code])) continue;
          gains[trial] += trials.masses[code] * (trials.closest[code] - distance);
          trials.improved_by[code] |= 1u << trial;
        }
      }
    }
    return true;
  });
}

}  // namespace vqcore::cpu::VQCORE_ISA
