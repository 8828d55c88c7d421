#pragma once

#include <cstdint>

namespace emulator {

// d[column][row] += rows[row] . columns[column], for 16 rows of float16, as this device rounds.
// `count` is a multiple of 8.
void add_products(float (*d)[16], const uint16_t (*rows)[16], const uint16_t (*columns)[16],
                  int count);

}  // namespace emulator
