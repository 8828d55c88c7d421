// Keeps each row's k nearest codes. Most of the early candidates will be displaced, so none is
// refined until the end: the k-th least of their upper bounds serves as the threshold meanwhile.
#pragma once

#include "cpu/isa/refiner.h"
#include "cpu/isa/select.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Metric, class Real>
class BestK {
 public:
  VQ_INLINE BestK(const Sweep<Real>& sweep, const RowBlock<Real>& block,
                  const Request<Real>& request)
      : sweep_(sweep),
        block_(block),
        refiner_(sweep.screen, block),
        k_(request.k),
        capacity_(candidate_capacity(k_, sweep.end - sweep.begin)),
        measured_(static_cast<Neighbour*>(request.memory)),
        sorted_(measured_ + capacity_),
        chosen_(reinterpret_cast<int32_t*>(sorted_ + capacity_)) {
    float* next = reinterpret_cast<float*>(chosen_ + capacity_);
    for (int r = 0; r < block.count; ++r, next += 3 * capacity_) {
      lists_[r] = {next, next + capacity_, reinterpret_cast<int32_t*>(next + 2 * capacity_), 0, k_};
      const double radius = request.queries[r].radius;
      if (radius != kNoLimit) refiner_.tighten(r, refiner_.limit_at(r, radius));
    }
  }

  // This and `finish` return how many codes they refined beyond what a good screen leaves.
  VQ_INLINE int64_t collect(const Tile& tile) {
    int64_t excess = 0;
    for (int tile_row = 0; tile_row < tile.rows; ++tile_row) {
      const int r = tile.first_row + tile_row;
      if (without_index(lowest_score(tile, tile_row)) > refiner_.threshold(r)) continue;
      List& list = lists_[r];
      if (refiner_.threshold(r) >= kOpenThreshold && tile.codes > k_ && list.length == 0)
        open(tile, tile_row);
      append(tile, tile_row);
      if (list.length < 2 * list.kept && !is_full(list)) continue;
      if (tile.first_code + tile.codes == sweep_.end) continue;
      prune(r);
      if (is_full(list)) excess += keep_only_nearest(r);
    }
    return excess;
  }

  VQ_INLINE int64_t finish(int r, Query<Real>& query) {
    query.found = 0;
    if (refiner_.ties_all(r)) {
      take_first_codes(sweep_, k_, [&](int64_t code) {
        const double distance = refiner_.measure(r, code).distance;
        query.neighbours[query.found++] = {{distance, distance, distance}, code};
      });
      return 0;
    }
    const int64_t refined = lists_[r].length > 0 ? refine(r) : 0;
    for (; query.found < lesser(refined, k_); ++query.found) {
      query.neighbours[query.found] = sorted_[query.found];
    }
    return greater<int64_t>(0, refined - 2 * k_);
  }

 private:
  // A row's candidates, with bounds on their scores.
  struct List {
    float *lower, *upper;
    int32_t* codes;
    int64_t length;
    int64_t kept;  // by the last pruning, but at least k
  };

  // Whether another chunk might not fit.
  VQ_INLINE bool is_full(const List& list) const {
    return list.length + kChunkCodes + kDimPadding > capacity_;
  }

  template <class Scores>
  VQ_INLINE Scores upper_bound(int r, Scores score, Scores unit, Scores bias) const {
    return score == kAlwaysRefine ? kNeverRefine : refiner_.upper_bound(r, score, unit, bias);
  }

  VQ_INLINE void tighten(int r, const float* upper, int64_t count, int64_t spare) {
    refiner_.tighten(r, refiner_.limit_above(r, select_limit(upper, count, k_, spare)));
  }

  // Takes a first threshold from the chunk itself, so that not all of it need be listed.
  VQ_INLINE void open(const Tile& tile, int tile_row) {
    const int r = tile.first_row + tile_row;
    List& list = lists_[r];
    for (int at = 0; at < tile.codes; at += kLanes) {
      store(list.upper + at,
            upper_bound(r, load<Floats>(tile.scores[tile_row] + at), load<Floats>(tile.units + at),
                        load<Floats>(tile.biases + at)));
    }
    tighten(r, list.upper, tile.codes, k_ / 4 + 2);
  }

  VQ_INLINE void append(const Tile& tile, int tile_row) {
    const int r = tile.first_row + tile_row;
    const float* scores = tile.scores[tile_row];
    List list = lists_[r];
    uint16_t places[kChunkCodes + 1];
    const int count = list_candidates(scores, tile.codes, refiner_.threshold(r), 0, places, 0);
    for (int i = 0; i < count; ++i, ++list.length) {
      const int at = places[i];
      list.lower[list.length] = scores[at];
      list.upper[list.length] = upper_bound(r, scores[at], tile.units[at], tile.biases[at]);
      list.codes[list.length] = int32_t(tile.first_code + at);
    }
    if (lists_[r].length == 0) lists_[r].kept = greater(k_, list.length);
    lists_[r].length = list.length;
  }

  VQ_INLINE void prune(int r) {
    const List list = lists_[r];
    pad(list.upper, list.length);
    tighten(r, list.upper, list.length, k_ / 4 + 2);
    const float threshold = refiner_.threshold(r);
    int64_t kept = 0;
    for (int64_t i = 0; i < list.length; ++i) {
      const float lower = list.lower[i];
      list.lower[kept] = lower;
      list.upper[kept] = list.upper[i];
      list.codes[kept] = list.codes[i];
      kept += lower <= threshold;
    }
    lists_[r].length = kept;
    lists_[r].kept = greater(k_, kept);
  }

  // For when the screen cannot tell the candidates apart.
  VQ_INLINE int64_t keep_only_nearest(int r) {
    List& list = lists_[r];
    const int64_t refined = refine(r);
    list.kept = k_;
    for (list.length = 0; list.length < lesser(refined, k_); ++list.length) {
      const Neighbour& neighbour = sorted_[list.length];
      list.lower[list.length] = kAlwaysRefine;
      list.upper[list.length] = refiner_.rounded_up(refiner_.limit_at(r, neighbour.high));
      list.codes[list.length] = int32_t(neighbour.index);
    }
    return refined;
  }

  // Leaves the k nearest candidates first in sorted_, and returns how many it measured. The k
  // likeliest go first, as their distances give a far tighter threshold than the screen did.
  __attribute__((noinline)) int64_t refine(int r) {
    const List list = lists_[r];
    const auto choose = [&](float above, float up_to) {
      int64_t count = 0;
      for (int64_t i = 0; i < list.length; ++i) {
        chosen_[count] = int32_t(i);
        count += (list.lower[i] > above) & (list.lower[i] <= up_to);
      }
      return count;
    };

    pad(list.lower, list.length);
    const float likely =
        list.length <= k_ ? kOpenThreshold : select_limit(list.lower, list.length, k_, k_ / 8);
    int64_t count = choose(-__builtin_inff(), likely);
    for (int64_t i = 0; i < count; ++i) measured_[i] = refiner_.measure(r, list.codes[chosen_[i]]);

    if (count < list.length) {
      for (int64_t i = 0; i < count; ++i) {
        const float limit = refiner_.rounded_up(refiner_.limit_at(r, measured_[i].high));
        list.upper[i] = lesser(list.upper[chosen_[i]], limit);
      }
      pad(list.upper, count);
      tighten(r, list.upper, count, k_ / 16);
      const int64_t more = choose(likely, refiner_.threshold(r));
      for (int64_t i = 0; i < more; ++i) {
        measured_[count++] = refiner_.measure(r, list.codes[chosen_[i]]);
      }
    }
    sort_roughly(count);
    order_exactly(sweep_.screen, block_.rows[r], sorted_, count, k_, count <= kMaxRanked);
    return count;
  }

  // Copies measured_ to sorted_, ordering a short list by its distances as float32 sees them.
  VQ_INLINE void sort_roughly(int64_t count) {
    if (count > kMaxRanked) {
      for (int64_t i = 0; i < count; ++i) sorted_[i] = measured_[i];
      return;
    }
    float keys[kMaxRanked + kLanes];
    int32_t ranks[kMaxRanked], equals[kMaxRanked];
    for (int i = 0; i < count; ++i) keys[i] = float(measured_[i].low), equals[i] = 0;
    pad(keys, count);
    rank_keys(keys, int(count), ranks);
    for (int i = 0; i < count; ++i) sorted_[ranks[i] + equals[ranks[i]]++] = measured_[i];
  }

  const Sweep<Real>& sweep_;
  const RowBlock<Real>& block_;
  Refiner<Metric, Real> refiner_;
  const int64_t k_, capacity_;
  Neighbour *const measured_, *const sorted_;
  int32_t* const chosen_;  // places in a list
  List lists_[kBlockRows];
};

template <class Metric, class Real>
bool search_best_k(const Sweep<Real>& sweep, Request<Real> request) {
  RowBlock<Real> block;
  load_rows(sweep, [&](int r) { return request.queries[r].row; }, block);
  BestK<Metric, Real> best(sweep, block, request);
  const auto collect = [&](const Tile& tile) __attribute__((always_inline)) {
    return (request.budget -= best.collect(tile)) >= 0;
  };
  if (!for_each_tile(sweep, block, collect)) return false;
  for (int r = 0; r < block.count; ++r) {
    if (request.budget < 0) return false;
    request.budget -= best.finish(r, request.queries[r]);
  }
  return true;
}

}  // namespace vqcore::cpu::VQCORE_ISA
