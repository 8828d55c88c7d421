// Where wgmma reads its operands and leaves its sums. test_cute.py holds both to NVIDIA's layouts.
#pragma once

#include <cstdint>

namespace emulator {

// Vectors have their depth contiguous.
constexpr uint32_t operand_address(uint64_t descriptor, int vector, int depth) {
  const auto field = [=](int first_bit) { return uint32_t(descriptor >> first_bit & 0x3fff) * 16; };
  const int mode = int(descriptor >> 62), width = mode ? 256 >> mode : 16;
  const uint32_t address = field(0) + vector / 8 * field(32) + vector % 8 * width +
                           (mode ? 2 * depth : depth / 8 * field(16) + depth % 8 * 2);
  return address ^ (address >> 3 & (width - 16));
}

struct Place {
  int row, column;
};

constexpr Place place_of_sum(int thread, int i) {
  return {thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2};
}

}  // namespace emulator
