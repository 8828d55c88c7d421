// What a search works out about its codes and rows before it multiplies them.
#pragma once

#include "common/metrics/metric.h"

namespace vqcore::cuda {

// An array for each problem, `stride` bytes apart. It is null if the search has no use for it.
template <class T>
struct PerProblem {
  T* first;
  int64_t stride;

  VQ_INLINE explicit operator bool() const { return first != nullptr; }
  VQ_INLINE T* operator[](int64_t problem) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + problem * stride);
  }
  PerProblem from(int64_t problem) const { return {first ? (*this)[problem] : nullptr, stride}; }
};

// What the plain tile product and the distances need of a code, unless it is used as it is.
struct CodeSummary {
  double norm;    // summed in lanes
  double factor;  // what the code is multiplied by first: its normalizer, or 1

  // Added to a plain sum, these give its bounds. Both are NaN for a code that is not finite, and
  // they are infinite for one that is not screened.
  float lower, upper;
};

// 8 float16 values. A tensor-core product steps through d by chunks of four pieces.
struct alignas(16) Piece {
  uint32_t pairs[4];
};
constexpr int kChunkWidth = 32, kChunkPieces = 4;

VQ_INLINE constexpr int chunk_count(int64_t dim) { return int(ceil_div(dim, kChunkWidth)); }
VQ_INLINE constexpr int64_t piece_count(int64_t dim) { return chunk_count(dim) * kChunkPieces; }

// Where a vector's piece lies among those of a chunk, so that eight vectors' hit distinct banks.
VQ_INLINE constexpr int swizzled(int vector, int piece) {
  return vector * kChunkPieces + (piece ^ (vector / 2 % kChunkPieces));
}

// A tensor-core product bounds a score by code.bias - row.error * code.error - a'.b'.
struct alignas(8) CodeTerms {
  float bias;
  float error;
};
struct alignas(8) RowTerms {
  // Stands for the square of a zero row that is equally far from all codes.
  static constexpr float kZero = -1;

  float error;
  float square;  // at least |a|^2; infinite if the row is not screened, NaN if it is not finite
};

// Codes are padded to a multiple of this, whatever the device. Every tile's width divides it.
constexpr int kWidestTile = 256;

VQ_INLINE constexpr int64_t padded_count(int64_t codes) { return round_up(codes, kWidestTile); }

// P is padded_count(K). The arrays of P are by position, in CodeOrder::scattered.
struct PackedCodes {
  PerProblem<Transform> transforms;   // (1)
  PerProblem<char> centres;           // (d) Real
  PerProblem<CodeSummary> summaries;  // (K)
  PerProblem<Piece> pieces;           // (chunks, P, kChunkPieces) of b', swizzled
  PerProblem<CodeTerms> lower;        // (P) these make lower bounds
  PerProblem<CodeTerms> distinct;     // (P) the same, but of equal codes only the first is present
  PerProblem<CodeTerms> upper;        // (P) these make upper bounds: their errors are negative

  PackedCodes from(int64_t problem) const {
    return {transforms.from(problem), centres.from(problem), summaries.from(problem),
            pieces.from(problem),     lower.from(problem),   distinct.from(problem),
            upper.from(problem)};
  }
};

struct PackedRows {
  Piece* pieces;    // (B, chunks, N, kChunkPieces) of -a'
  RowTerms* terms;  // (B, N)
};

}  // namespace vqcore::cuda
