// Keeps each row's nearest code, and for Lloyd a bound on the runner-up. Candidates are refined as
// they come, the likeliest first, so that its distance rules out most of the others.
#pragma once

#include "cpu/isa/refiner.h"

namespace vqcore::cpu::VQCORE_ISA {

template <class Metric, class Real, bool kRunnerUp>
class Best {
 public:
  VQ_INLINE Best(const Screen<Real>& screen, RowBlock<Real>& block, Answer<Real>* answers)
      : refiner_(screen, block),
        answers_(answers),
        margin_(reported_margin<Real>(screen.codes.dim)) {
    for (int r = 0; r < block.count; ++r) {
      states_[r] = {kNeverRefine, kNeverRefine, kNoLimit,
                    kFreeTies + screen.codes.count / kCodesPerTieOfBest};
      if (answers[r].radius != kNoLimit) {
        refiner_.tighten(r, refiner_.limit_at(r, answers[r].radius * margin_));
      }
    }
  }

  // Returns how many codes it refined that were not the likely winners.
  VQ_INLINE int collect(Tile& tile) {
    const int given_up_before = ties_given_up_;
    int open_rows[kMaxTileRows], open = 0;
    float lowest[kMaxTileRows];
    for (int r = 0; r < tile.rows; ++r) {
      lowest[r] = lowest_score(tile, r);
      open_rows[open] = r;
      open += without_index(lowest[r]) <= refiner_.threshold(tile.first_row + r);
    }
    // Measured before any is looked at, so that the rows' latencies overlap.
    Neighbour likeliest[kMaxTileRows];
    for (int i = 0; i < open; ++i) {
      const int r = open_rows[i];
      const int place = lesser(place_of(lowest[r]), tile.codes - 1);
      likeliest[i] = refiner_.measure(tile.first_row + r, tile.first_code + place);
    }
    for (int i = 0; i < open; ++i) {
      const int r = open_rows[i];
      refine(tile, r, place_of(lowest[r]), &likeliest[i]);
      if constexpr (kRunnerUp) {
        const Floats minima = load<Floats>(tile.minima[r]);
        refine(tile, r,
               place_of(fold<float>(minima == lowest[r] ? splat(kNeverRefine) : minima, kMin)));
      }
    }

    uint16_t candidates[kMaxTileRows * kChunkCodes + 1];
    int listed = 0;
    for (int i = 0; i < open; ++i) {
      const int r = open_rows[i];
      listed = list_candidates(tile.scores[r], tile.codes, refiner_.threshold(tile.first_row + r),
                               r * kChunkCodes, candidates, listed);
    }
    for (int i = 0; i < listed; ++i) {
      refine(tile, candidates[i] / kChunkCodes, candidates[i] % kChunkCodes);
    }
    return ties_given_up_ == given_up_before ? listed : 0;  // no other screen would part those
  }

  VQ_INLINE void finish(const Sweep<Real>& sweep) {
    for (int r = 0; r < sweep.rows; ++r) {
      Answer<Real>& answer = answers_[r];
      answer.is_ambiguous = states_[r].second_score <= refiner_.threshold(r);
      if (!kRunnerUp && answer.best.index >= 0) answer.radius = answer.best.distance;
      if (refiner_.ties_all(r)) {
        take_first_codes(sweep, 1, [&](int64_t code) { answer.best = refiner_.measure(r, code); });
      }
    }
  }

 private:
  struct State {
    float lowest_score, second_score;  // among the codes refined
    double least_limit;                // the lowest threshold that one of them gave
    int64_t ties_left;
  };

  VQ_INLINE void refine(Tile& tile, int tile_row, int place, const Neighbour* measured = nullptr) {
    const int r = tile.first_row + tile_row;
    const float score = tile.scores[tile_row][place];
    if (score > refiner_.threshold(r)) return;
    tile.scores[tile_row][place] = kNeverRefine;

    Answer<Real>& answer = answers_[r];
    State& state = states_[r];
    state.second_score = lesser(state.second_score, greater(state.lowest_score, score));
    state.lowest_score = lesser(state.lowest_score, score);

    Neighbour candidate = measured ? *measured : refiner_.measure(r, tile.first_code + place);
    if (candidate.distance > answer.radius * margin_) return;
    double beaten = candidate.distance;
    if (wins(r, candidate, answer.best)) {
      beaten = answer.best.distance;
      answer.best = candidate;
    } else if (!kRunnerUp) {
      return;
    }

    // The distance gives the tighter limit, unless the row is so far out that its own norm swamps
    // the score. Then the screen's upper bound does.
    double limit = lesser(kNoLimit, refiner_.limit_at(r, candidate.high));
    if (score != kAlwaysRefine) {
      const float upper = refiner_.upper_bound(r, score, tile.units[place], tile.biases[place]);
      if (upper < limit) limit = lesser(limit, refiner_.limit_above(r, upper));
    }
    if constexpr (kRunnerUp) {
      answer.radius = lesser(answer.radius, beaten);
      refiner_.tighten(r, greater(state.least_limit, limit));
      state.least_limit = lesser(state.least_limit, limit);
    } else {
      refiner_.tighten(r, limit);
    }
  }

  VQ_INLINE bool wins(int r, Neighbour& candidate, Neighbour& best) {
    if (best.index < 0 || candidate.high < best.low) return true;
    if (candidate.low > best.high) return false;
    if (sizeof(Real) == 4 && --states_[r].ties_left < 0) {
      refiner_.give_up(r, answers_[r]);
      ++ties_given_up_;
      return false;
    }
    Neighbour defined = candidate;  // a copy, so that the candidate can stay in registers
    refiner_.define(r, defined);
    refiner_.define(r, best);
    candidate = defined;
    return candidate.low < best.low || (candidate.low == best.low && candidate.index <= best.index);
  }

  Refiner<Metric, Real> refiner_;
  Answer<Real>* const answers_;
  const double margin_;
  State states_[kBlockRows];
  int ties_given_up_ = 0;
};

template <class Metric, class Real, bool kRunnerUp = false>
bool search_best(const Sweep<Real>& sweep, const Question&, Answer<Real>* answers) {
  RowBlock<Real> block;
  load_rows(sweep, [&](int r) { return answers[r].row; }, block);
  Best<Metric, Real, kRunnerUp> best(sweep.screen, block, answers);
  int64_t budget = sweep.budget;
  const auto collect = [&](Tile& tile) __attribute__((always_inline)) {
    return (budget -= best.collect(tile)) >= 0;
  };
  if (!for_each_tile(sweep, block, collect)) return false;
  best.finish(sweep);
  return true;
}

}  // namespace vqcore::cpu::VQCORE_ISA
