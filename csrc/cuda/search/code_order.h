// The order in which a screen meets the codes. A position is a place in that order.
#pragma once

#include <numeric>
#include <utility>

#include "common/inline.h"

namespace vqcore::cuda {

// A code's position is its index times a number that is coprime to K, modulo K.
class CodeOrder {
 public:
  static CodeOrder natural(int64_t count) { return {count, 1}; }

  // Codes with neighbouring indices are often neighbours, as after hierarchical k-means, and a
  // search for the best k wants a row's neighbours in different groups. A multiplier near K over
  // the golden ratio spreads any run of indices evenly (Fibonacci hashing).
  static CodeOrder scattered(int64_t count) {
    int64_t multiplier = int64_t(0.6180339887 * count);
    while (std::gcd(multiplier, count) != 1) ++multiplier;
    return {count, multiplier};
  }

  VQ_INLINE int position_of(int code) const { return forward_.times(code, count_); }
  VQ_INLINE int code_at(int position) const { return backward_.times(position, count_); }

 private:
  // Multiplies modulo `count` with no division. The quotient that `fraction` gives is at most one
  // too small, so the remainder is under 2 count, and fits 32 bits.
  struct Multiplier {
    uint32_t value, fraction;

    Multiplier(int64_t multiplier, int64_t count)
        : value(uint32_t(multiplier % count)), fraction(uint32_t((int64_t(value) << 32) / count)) {}

    VQ_INLINE int times(uint32_t number, uint32_t count) const {
      const uint32_t rest = number * value - uint32_t(uint64_t(number) * fraction >> 32) * count;
      return int(rest < count ? rest : rest - count);
    }
  };

  CodeOrder(int64_t count, int64_t multiplier)
      : count_(uint32_t(count)),
        forward_(multiplier, count),
        backward_(inverse(multiplier, count), count) {}

  // By the extended Euclidean algorithm.
  static int64_t inverse(int64_t value, int64_t modulus) {
    int64_t remainder = modulus, next_remainder = value, factor = 0, next_factor = 1;
    while (next_remainder != 0) {
      const int64_t quotient = remainder / next_remainder;
      remainder = std::exchange(next_remainder, remainder - quotient * next_remainder);
      factor = std::exchange(next_factor, factor - quotient * next_factor);
    }
    return factor < 0 ? factor + modulus : factor;
  }

  uint32_t count_;
  Multiplier forward_, backward_;
};

}  // namespace vqcore::cuda
