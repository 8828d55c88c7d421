// The functions that are compiled once per instruction set, and the plain data they work on.
// They neither allocate nor start threads; the rest of this folder does both, and is compiled once.
#pragma once

#include "common/dtypes.h"
#include "cpu/softmax_kernels.h"

namespace vqcore::cpu {

// Rows searched at once: enough to pay for bringing a chunk of codes into the cache.
constexpr int kBlockRows = 48;

// Code counts are padded to a multiple of the widest tile, and row lengths of the widest vector.
constexpr int kCodePadding = 64;
constexpr int kDimPadding = 16;

// The direct search takes codes a tile at a time, and tags each sum with its code.
constexpr int kDirectTile = 8;
constexpr int kMaxDirectCodes = 256;

// Scores that no threshold reaches, and that every threshold does.
constexpr float kNeverSettle = 0x1p127f;
constexpr float kAlwaysSettle = -0x1p127f;

// Above every real score, and under kNeverSettle.
constexpr float kOpenThreshold = 0x1p126f;

constexpr double kNoLimit = __builtin_inf();

// One problem's codes, and the frame of common/bound.h.
template <class Real>
struct Codes {
  const Real* data;  // (count, dim)
  int64_t count, dim, row_stride;
  const Real* centre;  // (dim), padded with zeros
  Real zoom;
};

// The largest norm and rounding residual among some codes, each in that code's own unit.
struct Extent {
  float norm, residual;
};

// The codes as a screen rounds them. A 32-bit word holds one, two or four elements.
struct Screen {
  uint32_t* words;      // (padded count / tile width, words a row, tile width)
  float* units;         // (padded count): what one step of the code's elements is in the frame
  float* half_squares;  // (padded count): at most |b|^2 / 2, or one of the two scores above
  Extent extent;
};

enum class Wanted { kNearest, kRunnerUpToo };

// A row, and the nearest code found so far.
template <class Real>
struct Query {
  const Real* row;

  // Codes beyond this distance may be missed. A search lowers it to the nearest code's distance, or
  // the runner-up's if that is wanted: no other code is nearer than that.
  double reach;

  int64_t index = -1;
  double distance = kNoLimit;
  bool is_contested = false;  // the screen could not rule out all codes but one
};

// Memory that the next search will probably read. It is only prefetched, so it need not exist.
struct Upcoming {
  uintptr_t address;
  uint64_t bytes;
};

// One step of greedy k-means++: which codes would a few trial rows bring closer, and by how much?
template <class Real>
struct Trials {
  const Real* const* rows;  // (count), at most 32
  int count;
  const double* masses;   // (codes)
  const double* closest;  // (codes): the distance to beat
  const float* reach;     // (padded codes): screen_reach of that distance
  uint32_t* improved_by;  // out (codes): a bit for each trial that beats it
};

// A distance in cpu/table_labels.h.
using Steps = uint16_t;
constexpr Steps kMaxSteps = 0xffff;

template <class Real>
struct TableRow {
  const Real* row;
  Steps* bounds;      // out (padded codes): at most the distance to each
  int64_t likeliest;  // out: the code with the lowest score
};

template <class Real>
struct ScreenKernels {
  int64_t (*words_per_row)(int64_t dim);

  // Fills in codes [begin, end) of the screen. The range may run into the padding.
  Extent (*pack)(const Codes<Real>&, const Screen&, int64_t begin, int64_t end, void* scratch);

  // One for each Wanted. Gives up, with false, once it has settled more than `budget` codes.
  bool (*search[2])(const Codes<Real>&, const Screen&, Query<Real>* queries, int count,
                    int64_t budget, Upcoming, void* scratch);

  // Adds to each trial's gain the fall in mass * distance over codes [begin, end).
  void (*try_rows)(const Codes<Real>&, const Screen&, const Trials<Real>&, int64_t begin,
                   int64_t end, double* gains, void* scratch);

  // Fills in at most kBlockRows rows. A length of 1 in the frame is `steps_per_unit` steps.
  void (*bound_rows)(const Codes<Real>&, const Screen&, TableRow<Real>* rows, int count,
                     float steps_per_unit, Upcoming, void* scratch);

  // Only multiplies and adds, for `steps` steps. Returns how many operations that was.
  double (*spin)(int64_t steps);
};

VQ_INLINE int64_t scratch_bytes(int64_t dim) {
  return kBlockRows * round_up(dim, kDimPadding) * int64_t(sizeof(float));
}

template <class Real>
struct Kernels {
  ScreenKernels<Real> narrow;  // the cheapest arithmetic that the instruction set has
  ScreenKernels<Real> wide;    // float32

  double (*reported_distance)(const Real* x, const Real* code, int64_t dim);
  uint32_t (*hash)(const Real* row, int64_t dim);
  void (*widen)(const void* from, Dtype dtype, int64_t dim, Real* to);
  void (*store)(const Real* from, int64_t dim, Dtype dtype, void* to);

  // sum += weight * (row - origin), in float64. A null origin is zero.
  void (*accumulate)(const Real* row, const Real* origin, double weight, int64_t dim, double* sum);

  // out = upstream + scale * (x - code). A null upstream is zero.
  void (*add_difference)(const Real* upstream, Real scale, const Real* x, const Real* code,
                         int64_t dim, Real* out);

  SoftmaxKernels<Real> softmax;
};

struct KernelTable {
  Kernels<float> float32;
  Kernels<double> float64;
  int lanes;

  // For at most kMaxDirectCodes. Returns a bit for each query that it left as it was: near ties,
  // and distances that float32 cannot hold.
  uint64_t (*search_directly)(const Codes<float>&, Query<float>* queries, int count, Wanted,
                              Upcoming, void* scratch);

  // Takes each move from its bound, and lists the codes whose bounds are then at most `limit`.
  // Stops once it has more than `most`, so the list needs room for kCodePadding + 1 more.
  int (*list_rivals)(Steps* bounds, const Steps* moves, int64_t padded_count, Steps limit, int most,
                     int32_t* list);
};

}  // namespace vqcore::cpu
