// A block's product of two tiles, summed in registers. Its warps stand 2 by 4 over the result, and
// one whose whole part is padding rests. An element's bits depend on its row and column alone.
#pragma once

#include "cuda/softmax/tiles.h"

namespace vqcore::cuda {

// A product has this many rows, and as many columns or twice as many. Float64's is smaller so that
// its tiles fit sm_75's shared memory.
template <class Element>
constexpr int kTileSide = 256 / sizeof(RealOf<Element>);

// Which way the summed index runs in an operand's tile.
enum class Depth { kAlongLines, kAcrossLines };

// The part of a product that is not padding. The operands hold zeros past `depth`.
struct Extent {
  int rows, columns, depth;
};

template <class Element, int kColumns>
struct WarpPart {
  static constexpr int kHeight = kTileSide<Element> / 2, kWidth = kColumns / 4;
  static_assert(kBlockWarps == 2 * 4);

  static VQ_DEVICE int row() { return warp_in_block() % 2 * kHeight; }
  static VQ_DEVICE int column() { return warp_in_block() / 2 * kWidth; }
  static VQ_DEVICE bool is_padding(Extent extent) {
    return row() >= extent.rows || column() >= extent.columns;
  }
};

// With fused multiply-adds. A warp's lanes stand 8 by 4.
template <class Real, int kColumns, Depth kLeft, Depth kRight>
class TileProduct {
  using Part = WarpPart<Real, kColumns>;
  static constexpr int kSize = kPacketSize<Real>;
  static constexpr int kOwnRows = Part::kHeight / kWarpTeams, kOwnColumns = Part::kWidth / kTeam;

 public:
  template <class Left, class Right>
  VQ_DEVICE void add(const Left& left, const Right& right, Extent extent) {
    if (Part::is_padding(extent)) return;
#pragma unroll 1
    for (int k = 0; k < extent.depth; k += kSize) {
#pragma unroll
      for (int i = 0; i < kOwnRows; i += kSize) {
        const Square rows = load<kLeft>(left, own_row(i), kWarpTeams, k);
#pragma unroll
        for (int j = 0; j < kOwnColumns; j += kSize) {
          add_squares(i, j, rows, load<kRight>(right, own_column(j), kTeam, k));
        }
      }
    }
  }

  // Calls visit(row, column, sum) for each of this thread's elements.
  template <class Visit>
  VQ_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) visit(own_row(i), own_column(j), sums_[i][j]);
    }
  }

 private:
  struct Square {
    Real at[kSize][kSize];  // [row or column][depth]
  };

  // A thread's indices are laid out so that a warp's packets lie in distinct banks.
  template <Depth kDepth>
  static VQ_DEVICE int own(int i, int place, int places) {
    if (kDepth == Depth::kAlongLines) return i * places + place;
    return (i / kSize * places + place) * kSize + i % kSize;
  }
  static VQ_DEVICE int own_row(int i) {
    return Part::row() + own<kLeft>(i, lane() / kTeam, kWarpTeams);
  }
  static VQ_DEVICE int own_column(int j) {
    return Part::column() + own<kRight>(j, member(), kTeam);
  }

  template <Depth kDepth, class Tile>
  static VQ_DEVICE Square load(const Tile& tile, int first, int places, int k) {
    constexpr bool kAlong = kDepth == Depth::kAlongLines;
    struct alignas(16) Values {
      Real at[kSize];
    };
    Square square;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const Values values = *reinterpret_cast<const Values*>(
          kAlong ? &tile.at[first + i * places][k] : &tile.at[k + i][first]);
#pragma unroll
      for (int j = 0; j < kSize; ++j) (kAlong ? square.at[i][j] : square.at[j][i]) = values.at[j];
    }
    return square;
  }

  VQ_DEVICE void add_squares(int row, int column, const Square& rows, const Square& columns) {
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          Real& sum = sums_[row + i][column + j];
          sum = fma(rows.at[i][k], columns.at[j][k], sum);
        }
      }
    }
  }

  Real sums_[kOwnRows][kOwnColumns] = {};
};

// On tensor cores.
template <int kColumns, Depth kLeft, Depth kRight>
class TileProduct<BFloat16, kColumns, kLeft, kRight> {
  using Part = WarpPart<BFloat16, kColumns>;
  static constexpr int kRowTiles = Part::kHeight / 16, kColumnTiles = Part::kWidth / 8;

 public:
  template <class Left, class Right>
  VQ_DEVICE void add(const Left& left, const Right& right, Extent extent) {
    if (Part::is_padding(extent)) return;
    // Each eight lanes point at one 8 x 8 matrix of a fragment.
    const int fast = lane() / 8 % 2 * 8, slow = lane() / 16 * 8;
#pragma unroll 2
    for (int k = 0; k < extent.depth; k += 16) {
      uint32_t rows[kRowTiles][4], columns[kColumnTiles / 2][4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        load<kLeft>(rows[m], left, Part::row() + 16 * m + fast, k + slow);
      }
#pragma unroll
      for (int n = 0; n < kColumnTiles / 2; ++n) {
        load<kRight>(columns[n], right, Part::column() + 16 * n + slow, k + fast);
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
          const uint32_t* pair = &columns[n / 2][n % 2 * 2];
          ptx::mma_m16n8k16_bf16(sums_[m][n], rows[m], pair[0], pair[1]);
        }
      }
    }
  }

  template <class Visit>
  VQ_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          visit(Part::row() + 16 * m + i / 2 * 8 + lane() / kTeam,
                Part::column() + 8 * n + 2 * member() + i % 2, sums_[m][n][i]);
        }
      }
    }
  }

 private:
  template <Depth kDepth, class Tile>
  static VQ_DEVICE void load(uint32_t (&fragment)[4], const Tile& tile, int first, int k) {
    if constexpr (kDepth == Depth::kAlongLines) {
      ptx::ldmatrix_x4(fragment, &tile.at[first + lane() % 8][k]);
    } else {
      ptx::ldmatrix_x4_trans(fragment, &tile.at[k + lane() % 8][first]);
    }
  }

  float sums_[kRowTiles][kColumnTiles][4] = {};
};

}  // namespace vqcore::cuda
