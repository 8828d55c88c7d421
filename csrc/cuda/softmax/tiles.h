// Pieces of a matrix in shared memory, gathered from any of its rows. Element is what they are
// multiplied in: BFloat16 on tensor cores, and else float or double.
#pragma once

#include "cuda/runtime/team.h"

namespace vqcore::cuda {

template <class Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

// What one instruction moves.
struct alignas(16) Packet {
  uint32_t words[4];
};

template <class Element>
constexpr int kPacketSize = sizeof(Packet) / sizeof(Element);

// A packet of padding spreads the lines over the banks.
template <class Element, int kLines, int kLength>
struct alignas(16) SharedTile {
  static_assert(kLength % (2 * kPacketSize<Element>) == 0);
  Element at[kLines][kLength + kPacketSize<Element>];
};

// Copies a tile in two steps, so that a block can work while the loads are in flight. Line i is
// row `row_at(i)` of the matrix, from a given column on. Row -1, and columns past the end, are 0.
template <class Element, int kLines, int kLength>
class TileCopy {
  static constexpr int kLinePackets = kLength / kPacketSize<Element>;
  static constexpr int kLinesAtOnce = kBlock / kLinePackets;
  static_assert(kLines % kLinesAtOnce == 0 && kBlock % kLength == 0);

 public:
  template <class RowAt>
  VQ_DEVICE void start(const Rows& matrix, RowAt row_at, int64_t first_column) {
    const bool reads = has_whole_packets(matrix) && first_column + offset() < matrix.dim;
    const Element* from = static_cast<const Element*>(matrix.data) + first_column + offset();
#pragma unroll
    for (int i = 0; i < kLines / kLinesAtOnce; ++i) {
      const int64_t row = reads ? row_at(line(i)) : -1;
      packets_[i] = {};
      if (row >= 0) packets_[i] = *reinterpret_cast<const Packet*>(from + row * matrix.row_stride);
    }
  }

  // A matrix of another type, or one that is not aligned, is read only now.
  template <class RowAt>
  VQ_DEVICE void finish(const Rows& matrix, RowAt row_at, int64_t first_column,
                        SharedTile<Element, kLines, kLength>& tile) const {
    if (has_whole_packets(matrix)) {
#pragma unroll
      for (int i = 0; i < kLines / kLinesAtOnce; ++i) {
        *reinterpret_cast<Packet*>(&tile.at[line(i)][offset()]) = packets_[i];
      }
    } else if constexpr (std::is_same_v<Element, BFloat16>) {
      convert<BFloat16>(matrix, row_at, first_column, tile);
    } else {
      with_elements<Element>(matrix.dtype, [&](auto stored) {
        convert<decltype(stored)>(matrix, row_at, first_column, tile);
      });
    }
  }

 private:
  static VQ_DEVICE int line(int i) { return threadIdx.x / kLinePackets + i * kLinesAtOnce; }
  static VQ_DEVICE int offset() { return threadIdx.x % kLinePackets * kPacketSize<Element>; }

  static VQ_DEVICE bool has_whole_packets(const Rows& matrix) {
    constexpr Dtype kDtype = sizeof(Element) == 2 ? Dtype::kBFloat16 : kDtypeOf<Element>;
    return matrix.dtype == kDtype && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
           (matrix.dim | matrix.row_stride) % kPacketSize<Element> == 0;
  }

  template <class Stored, class RowAt>
  static VQ_DEVICE void convert(const Rows& matrix, RowAt row_at, int64_t first_column,
                                SharedTile<Element, kLines, kLength>& tile) {
    constexpr int kStep = kBlock / kLength, kBatch = lesser(4, kLines / kStep);
    const int column = threadIdx.x % kLength;
    const Stored* from = static_cast<const Stored*>(matrix.data) + first_column + column;
#pragma unroll 1
    for (int first = threadIdx.x / kLength; first < kLines; first += kBatch * kStep) {
      Stored values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t row = first_column + column < matrix.dim ? row_at(first + i * kStep) : -1;
        if (row >= 0) values[i] = from[row * matrix.row_stride];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        tile.at[first + i * kStep][column] = widen<Element>(values[i]);
      }
    }
  }

  Packet packets_[kLines / kLinesAtOnce];
};

}  // namespace vqcore::cuda
