// Gives away every code within a radius of each row. The thresholds are final from the start.
#pragma once

#include "cpu/isa/refiner.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Metric, class Real>
bool search_within(const Sweep<Real>& sweep, const Real* const* rows, const PairSink& sink) {
  const Screen<Real>& screen = sweep.screen;
  RowBlock<Real> block;
  load_rows(sweep, [&](int r) { return rows[r]; }, block);
  Refiner<Metric, Real> refiner(screen, block);
  int64_t budget = sweep.budget;
  bool is_wanted = true;
  const auto offer = [&](int r, int64_t code) {
    Neighbour pair = refiner.measure(r, code);
    if (pair.low <= sink.radius && pair.high > sink.radius) refiner.define(r, pair);
    if (pair.low <= sink.radius) {
      is_wanted &= sink.take(sink.context, r, code, pair.distance);
    } else {
      budget -= kLooksPerMeasure;
    }
  };

  for (int r = 0; r < block.count; ++r) {
    refiner.tighten(r, refiner.limit_at(r, sink.radius));
    if (!refiner.ties_all(r)) continue;
    take_first_codes(sweep, 1, [&](int64_t first) {
      Neighbour any = refiner.measure(r, first);
      refiner.define(r, any);
      if (any.low > sink.radius) return;
      take_first_codes(sweep, sweep.end, [&](int64_t code) {
        if (is_wanted && code < sink.first_row + r) offer(r, code);
      });
    });
  }

  const auto look_closer = screen.product->look_closer;
  for_each_tile(sweep, block, [&](const Tile& tile) {
    for (int tile_row = 0; tile_row < tile.rows; ++tile_row) {
      const int r = tile.first_row + tile_row;
      const float threshold = refiner.threshold(r);
      if (without_index(lowest_score(tile, tile_row)) > threshold) continue;
      uint16_t places[kChunkCodes + 1];
      const int count = list_candidates(tile.scores[tile_row], tile.codes, threshold, 0, places, 0);
      for (int i = 0; i < count && tile.first_code + places[i] < sink.first_row + r; ++i) {
        const int64_t code = tile.first_code + places[i];
        look_closer&& look_closer(screen, block, r, code) > threshold ? void(--budget)
                                                                      : offer(r, code);
      }
    }
    return is_wanted && budget >= 0;
  });
  return budget >= 0;
}

}  // namespace vqcore::cpu::VQCORE_ISA
