// Moves rows and codes to the frame, rounds them to float16, and measures what the rounding lost.
#include "cuda/bound.h"
#include "cuda/search.h"
#include "cuda/team.h"

namespace vqcore::cuda {
namespace {

// Past this many occupied slots a duplicate stays in the codebook, which only costs time.
constexpr int kMaxProbes = 8;

struct Measures {
  float square;    // of the vector in the frame
  float residual;  // the square of what rounding took from it
  bool finite;
  uint32_t hash;
};

// Saturates, and drops what would be subnormal: the accumulation bound assumes normal operands.
VQ_DEVICE float within_half_range(float value) {
  return fabsf(value) >= 0x1p-14f ? fminf(fmaxf(value, -65504.f), 65504.f) : 0.f;
}

VQ_DEVICE uint32_t mixed(uint32_t hash, float value) {
  hash = (hash ^ bit_cast<uint32_t>(value)) * 0x9e3779b1u;
  return hash ^ hash >> 15;
}

// A team packs one vector, times `sign`. Each member's eight columns of a chunk make one piece:
// rows and codes permute their columns alike, which leaves their products unchanged.
template <class Real>
VQ_DEVICE Measures pack_vector(const Vector& vector, const Frame& frame, int64_t problem, Real sign,
                               Piece* piece, int64_t chunk_stride) {
  const Vector centres{frame.centres + problem * vector.dim * sizeof(Real), kDtypeOf<Real>,
                       vector.dim};
  const Real zoom = sign * Real(frame.zooms[problem]);
  float square = 0, residual = 0;
  bool finite = true;
  uint32_t hash = member();
  for (int64_t start = 0; start < vector.dim; start += Strip<Real>::kWidth) {
    const Strip<Real> strip = load_strip<Real>(vector, start);
    const Strip<Real> centre = load_strip<Real>(centres, start);
    float strip_square = 0, strip_residual = 0;
#pragma unroll
    for (int first = 0; first < Strip<Real>::kSize; first += 8) {
      if (start + first * kTeam >= vector.dim) break;
      Piece packed;
#pragma unroll
      for (int i = first; i < first + 8; i += 2) {
        const float low = float((strip.at[i] - centre.at[i]) * zoom);
        const float high = float((strip.at[i + 1] - centre.at[i + 1]) * zoom);
        const uint32_t pair = ptx::pack_halves(within_half_range(low), within_half_range(high));
        const float low_lost = low - ptx::half_to_float(uint16_t(pair));
        const float high_lost = high - ptx::half_to_float(uint16_t(pair >> 16));
        packed.pairs[i % 8 / 2] = pair;
        strip_square = fmaf(high, high, fmaf(low, low, strip_square));
        strip_residual = fmaf(high_lost, high_lost, fmaf(low_lost, low_lost, strip_residual));
        finite &= is_finite(strip.at[i]) & is_finite(strip.at[i + 1]);
        hash = mixed(mixed(hash, low), high);
      }
      *piece = packed;
      piece += chunk_stride;
    }
    square += strip_square;
    residual += strip_residual;
  }
  return {team_sum(square), team_sum(residual), team_all(finite), team_sum(hash)};
}

// This thread's piece in the first chunk of a vector, in an array (groups, chunks, group, pieces).
VQ_DEVICE Piece* first_piece(Piece* pieces, int64_t dim, int64_t group, int64_t vector) {
  const int64_t place = vector % group;
  return pieces + ((vector - place) * chunk_count(dim) + place) * kChunkPieces + member();
}

template <class Real>
__global__ void __launch_bounds__(kBlock)
    pack_rows_kernel(Rows x, Frame frame, const int* active, PackedRows packed) {
  const int64_t flat = team_in_grid(), problem = flat / x.count, row = flat % x.count;
  if (problem >= x.batch || !is_active(active, problem)) return;
  const Measures measures =
      pack_vector<Real>(vector_at(x, problem, row), frame, problem, -1,
                        first_piece(packed.pieces, x.dim, x.count, flat), x.count * kChunkPieces);
  RowTerms terms{0, measures.finite ? INFINITY : NAN};
  if (measures.square <= kMaxTensorRowSquare) {
    terms = {tensor_row_error(measures.square, measures.residual, x.dim),
             measures.square * kTensorCushion};
  }
  if (member() == 0) packed.terms[flat] = terms;
}

// Equal codes meet in one slot, which keeps the lowest of them. Each meeting retires the higher.
template <class Real>
VQ_DEVICE void retire_duplicate(const Rows& codebook, int64_t problem, int code, uint32_t hash,
                                int* seen, CodeTerms* terms) {
  const int64_t slots = seen_slots(codebook.count);
  __threadfence();  // this code's terms are written before anyone can retire it
  for (int probe = 0; probe < kMaxProbes; ++probe) {
    int* slot = seen + problem * slots + (int64_t(hash) + probe) % slots;
    const int holder = from_member(member() == 0 ? atomicCAS(slot, 0, code + 1) : 0, 0) - 1;
    if (holder < 0) return;
    if (!are_finite_and_equal<Real>(vector_at(codebook, problem, code),
                                    vector_at(codebook, problem, holder))) {
      continue;
    }
    if (member() == 0) {
      const int retired = greater(atomicMin(slot, code + 1) - 1, code);
      __threadfence();
      terms[retired] = {kAbsentCodeScore, 0};
    }
    return;
  }
}

template <class Real>
__global__ void __launch_bounds__(kBlock)
    pack_codes_kernel(Rows codebook, Frame frame, const int* active, int* seen,
                      PackedCodes packed) {
  const int64_t flat = team_in_grid(), problem = flat / packed.count, code = flat % packed.count;
  if (problem >= codebook.batch || !is_active(active, problem)) return;

  // Padding repeats the last code.
  const Measures measures = pack_vector<Real>(
      vector_at(codebook, problem, lesser(code, codebook.count - 1)), frame, problem, 1,
      first_piece(packed.pieces, codebook.dim, packed.tile, flat), packed.tile * kChunkPieces);
  const bool present = code < codebook.count && measures.finite;
  CodeTerms terms{present ? kHugeCodeScore : kAbsentCodeScore, 0};
  if (present && measures.square <= kMaxScreenedSquare) {
    terms = {measures.square / 2 * (1 - tensor_floor_error(codebook.dim)),
             tensor_code_error(measures.square, measures.residual, codebook.dim)};
  }
  if (member() == 0) packed.terms[flat] = terms;
  if (present) {
    retire_duplicate<Real>(codebook, problem, int(code), measures.hash, seen,
                           packed.terms + problem * packed.count);
  }
}

}  // namespace

void pack_rows(const Rows& x, const Frame& frame, const int* active, const PackedRows& packed,
               void* stream) {
  launch(frame.dtype == Dtype::kFloat64 ? pack_rows_kernel<double> : pack_rows_kernel<float>,
         ceil_div(x.batch * x.count, kBlockTeams), kBlock, 0, stream, x, frame, active, packed);
}

void pack_codes(const Rows& codebook, const Frame& frame, const int* active, int* seen,
                const PackedCodes& packed, void* stream) {
  launch(frame.dtype == Dtype::kFloat64 ? pack_codes_kernel<double> : pack_codes_kernel<float>,
         ceil_div(codebook.batch * packed.count, kBlockTeams), kBlock, 0, stream, codebook, frame,
         active, seen, packed);
}

}  // namespace vqcore::cuda
