// The five AMX instructions that csrc/cpu/isa/products/amx.h uses, as plain loops.

inline thread_local uint8_t tiles[8][16][64];

constexpr int rows_of(int tile) { return tile < 6 ? kRegisterRows : kStepWords; }

template <int kTile>
void load_register(const void* from, int64_t stride) {
  for (int row = 0; row < rows_of(kTile); ++row) {
    __builtin_memcpy(tiles[kTile][row], static_cast<const char*>(from) + row * stride, 64);
  }
}

template <int kTile>
void store_register(void* to, int64_t stride) {
  for (int row = 0; row < rows_of(kTile); ++row) {
    __builtin_memcpy(static_cast<char*>(to) + row * stride, tiles[kTile][row], 64);
  }
}

// tdpbsud: signed bytes by unsigned ones.
template <int kSums, int kLeft, int kRight>
void multiply() {
  for (int row = 0; row < rows_of(kSums); ++row) {
    uint32_t sums[16];
    __builtin_memcpy(sums, tiles[kSums][row], 64);
    for (int at = 0; at < 64; ++at) {
      for (int column = 0; column < 16; ++column) {
        sums[column] += int8_t(tiles[kLeft][row][at]) * tiles[kRight][at / 4][4 * column + at % 4];
      }
    }
    __builtin_memcpy(tiles[kSums][row], sums, 64);
  }
}

template <int kTile>
void clear_register() {
  __builtin_memset(tiles[kTile], 0, sizeof(tiles[kTile]));
}

inline void set_shapes() {}
