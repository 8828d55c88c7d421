// The plain data that the search engine's three parts hand each other. A tile product scores a tile
// of rows against a chunk of codes, a metric says what the scores prove, and a collector keeps what
// each row needs. docs/architecture.md defines the words.
#pragma once

#include "common/search_params.h"

namespace vqcore::cpu {

// Rows searched at once: enough to pay for bringing a chunk of codes into the cache.
constexpr int kBlockRows = 48;

// Rows and codes scored before any is refined. Their scores stay in the L1 cache.
// A product on vector registers takes kTileRows rows, and one on a matrix unit more.
constexpr int kTileRows = 6, kMaxTileRows = 24;
constexpr int kChunkCodes = 512;
static_assert(kBlockRows % kTileRows == 0);

// Code counts are padded to a multiple of the widest panel, and row lengths of the widest vector.
constexpr int kCodePadding = 64;
constexpr int kDimPadding = 16;

// Scores that no threshold reaches, and that every threshold of a finite row does.
constexpr float kNeverRefine = 0x1p127f;
constexpr float kAlwaysRefine = -0x1p127f;

// Above every real score, and under kNeverRefine.
constexpr float kOpenThreshold = 0x1p126f;

// From this length on, the reported distance's own error would leave many codes in doubt.
constexpr int64_t kLongRow = 2048;

// About what a core has of the caches.
constexpr int64_t kCachedBytes = 4 << 20;

constexpr double kNoLimit = __builtin_inf();

// Codes that can be read as Real where they lie.
template <class Real>
struct Codes {
  const Real* data;  // (count, dim)
  int64_t count, dim, row_stride;

  VQ_INLINE const Real* operator[](int64_t index) const { return data + index * row_stride; }
};

template <class Real>
VQ_INLINE Codes<Real> codes_of(const Rows& rows) {
  return {static_cast<const Real*>(rows.data), rows.count, rows.dim, rows.row_stride};
}

// The largest norm and rounding residual among some codes, each in that code's own unit.
struct NormBounds {
  float norm, residual;
};

// Memory that the next search will probably read. It is only prefetched, so it need not exist.
struct Upcoming {
  uintptr_t address;
  uint64_t bytes;
};

// One thread's memory for one call of a kernel.
struct Scratch {
  static constexpr int kWidenedCodes = kDimPadding;  // a vector's worth

  uint32_t* words;  // for kBlockRows rounded vectors
  void* sketching;  // a Sketching, if the product is the sketched one
  void* widened;    // for kWidenedCodes codes as Real, if they are stored in another type
};

template <class Real>
struct TileProduct;

struct Sketch;

// The codes as one tile product sees them.
template <class Real>
struct Screen {
  const TileProduct<Real>* product;
  Rows codes;  // (1, K, d), as they are stored
  MetricKind metric;
  Embedding embedding;
  Transform transform;
  const Real *centre, *origin;  // (dim), padded with zeros; the origin is all zeros
  NormBounds bounds;

  // Each has an entry for every code and for the padding, or is null if the codes are not packed.
  uint32_t* words;  // the rounded elements, in the product's own order
  float* units;     // what one step of the code's rounded elements is worth
  float* biases;    // at most the bias, or one of the two special scores
  double* norms;    // of the codes as given; null unless the metric uses norms

  const Sketch* sketch = nullptr;  // for the sketched product alone
};

// A vector's sketch is its projection on some directions, and then half the length of its rest in
// each of the last kRestElements. docs/exactness.md shows that two sketches' product is at least
// that of their vectors.
constexpr int kRestElements = 4, kMaxSketchDim = 256;

// The sketched product sums 2047 * 127 that many times in 31 bits.
constexpr int64_t kMaxSketchedDim = 4096;

struct Sketch {
  Screen<float> screen;       // of the codes' sketches, with the biases of the codes themselves
  const float* const* basis;  // (codes' dim, sketches' dim): a column for each direction, then 0
  float slack;                // the share of a squared norm that is added to its rest's
};

// A block of rows, embedded and rounded, and padded with zero rows to whole tiles.
template <class Real>
struct RowBlock {
  int count;
  const Real* rows[kBlockRows];

  // Of the rows as given, and only where the embedding makes them unit.
  double norm[kBlockRows], centre_dot[kBlockRows];
  Real normalizer[kBlockRows];

  // The collector lowers these as it goes, and wants no code whose score is above its row's. So a
  // tile product may stop at any lower bound that shows as much.
  float threshold[kBlockRows];

  Scratch scratch;

  // The rest is the tile product's. A row that is not screened has a unit of 0.
  alignas(64) float unit[kBlockRows], least_square[kBlockRows], most_square[kBlockRows];

  // Bounds the error of a row's product with any code, in the two vectors' units. Starting the sums
  // from it makes every score a lower bound at no cost.
  alignas(64) float error[kBlockRows];
  alignas(64) uint32_t start[kBlockRows];

  VQ_INLINE bool is_screened(int row) const { return unit[row] > 0; }
};

// What the sketched product keeps in scratch memory. Floats for kTileRows embedded vectors follow.
struct Sketching {
  RowBlock<float> block;
  alignas(64) float sketches[kBlockRows * kMaxSketchDim];
  alignas(64) uint32_t words[kBlockRows * kMaxSketchDim];
};

// Lower bounds on the scores of a few rows of a block against a chunk of codes. The lanes past the
// last code, up to a whole vector, hold kNeverRefine.
struct Tile {
  static constexpr int32_t kIndexMask = kChunkCodes - 1;
  static_assert((kChunkCodes & kIndexMask) == 0);

  int first_row, rows;
  int64_t first_code;
  int codes;

  // The padding keeps the rows in different cache sets.
  alignas(64) float scores[kMaxTileRows][kChunkCodes + kDimPadding];

  // Each lane's lowest score, with the code's place in the chunk written over its low bits.
  alignas(64) float minima[kMaxTileRows][kDimPadding];

  const float *units, *biases;  // the chunk's, as in Screen

  // Where those two point if the codes are not packed.
  alignas(64) float measured_units[kChunkCodes], measured_biases[kChunkCodes];
};

// A number format, its layout, and how to multiply in it.
template <class Real>
struct TileProduct {
  int tile_rows, chunk_codes;  // at most
  int64_t (*words_per_code)(int64_t dim);

  // Fills in codes [begin, end) of the screen. The range may run into the padding.
  NormBounds (*pack)(const Screen<Real>&, int64_t begin, int64_t end, Scratch);

  void (*round_rows)(const Screen<Real>&, RowBlock<Real>&);

  // Fills in the tile's scores, and meanwhile fetches what is upcoming into the L2 cache.
  void (*score)(const Screen<Real>&, const RowBlock<Real>&, Upcoming, Tile&);

  // Only multiplies and adds, for `steps` steps. Returns how many operations that was. May be null.
  double (*spin)(int64_t steps);

  int multiplies_per_cycle;  // roughly

  // A tighter lower bound on one score, for a product whose tiles give only rough ones. May be
  // null.
  float (*look_closer)(const Screen<Real>&, const RowBlock<Real>&, int row, int64_t code) = nullptr;
};

// What a collector is run on: a block of rows against codes [begin, end).
template <class Real>
struct Sweep {
  const Screen<Real>& screen;
  int64_t begin, end;  // `begin` is a multiple of kCodePadding
  int rows;            // at most kBlockRows
  Upcoming upcoming;
  Scratch scratch;
  int64_t budget = INT64_MAX;  // it gives up once it has refined this many codes more than it must
  void* lists = nullptr;       // candidate_bytes, for a collector that lists its candidates
};

}  // namespace vqcore::cpu
