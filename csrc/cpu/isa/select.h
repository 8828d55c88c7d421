// Selecting and sorting short lists by counting, on vectors: comparisons that branch would be
// mispredicted half the time. Lists are padded with kNeverRefine to whole vectors.
#pragma once

#include "cpu/search/engine.h"
#include VQCORE_ISA_HEADER

namespace vqcore::cpu::VQCORE_ISA {

VQ_INLINE void pad(float* values, int64_t count) { store(values + count, splat(kNeverRefine)); }

VQ_INLINE int64_t count_at_most(const float* values, int64_t count, float limit) {
  Ints counts{};
  for (int64_t at = 0; at < count; at += kLanes) {
    counts -= load<Floats>(values + at) <= splat(limit);
  }
  return fold<int32_t>(counts, kSum);
}

// Halfway between two floats, by the number of floats between them.
VQ_INLINE float middle_float(float low, float high) {
  const auto flipped = [](int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  const int64_t sum = int64_t(flipped(bit_cast<int32_t>(low))) + flipped(bit_cast<int32_t>(high));
  return bit_cast<float>(flipped(int32_t(sum >> 1)));
}

// A limit that at least k values are within, and if ties allow at most `spare` more. It is
// kOpenThreshold if fewer than k are under that.
__attribute__((noinline)) inline float select_limit(const float* values, int64_t count, int64_t k,
                                                    int64_t spare) {
  Floats lows = splat(kOpenThreshold), highs = -lows;
  Ints counts{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats part = load<Floats>(values + at);
    const Ints is_real = part < kOpenThreshold;
    lows = minimum(lows, part);
    highs = maximum(highs, is_real ? part : highs);
    counts -= is_real;
  }
  float low = fold<float>(lows, kMin), high = fold<float>(highs, kMax);
  int64_t within = fold<int32_t>(counts, kSum);
  if (within < k) return kOpenThreshold;

  // Halving the range ends in a few steps unless there are outliers, and then 32 more do.
  constexpr int kPlainSteps = 10;
  for (int step = 0; within > k + spare && step < kPlainSteps + 32; ++step) {
    const float middle = step < kPlainSteps ? low / 2 + high / 2 : middle_float(low, high);
    const int64_t under = count_at_most(values, count, middle);
    const bool is_enough = under >= k;
    within = is_enough ? under : within;
    high = is_enough ? middle : high;
    low = is_enough ? low : middle;
  }
  return high;
}

// Past this, counting every pair takes longer than a comparison sort.
constexpr int kMaxRanked = 32 * kLanes;

// Writes how many keys are under each.
VQ_INLINE void rank_keys(const float* keys, int count, int32_t* ranks) {
  const auto rank = [&]<int kVectors>(int at) __attribute__((always_inline)) {
    Ints under[kVectors] = {};
    for (int other = 0; other < count; ++other) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Ints is_under = splat(keys[other]) < load<Floats>(keys + at + v * kLanes);
        under[v] = is_under ? under[v] + 1 : under[v];
      }
    }
    __builtin_memcpy(ranks + at, under, sizeof(under));
  };
  int at = 0;
  for (; count - at > 3 * kLanes; at += 4 * kLanes) rank.operator()<4>(at);
  if (count - at > kLanes) rank.operator()<2>(at), at += 2 * kLanes;
  if (count > at) rank.operator()<1>(at);
}

}  // namespace vqcore::cpu::VQCORE_ISA
