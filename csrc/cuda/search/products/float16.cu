// Embeds rows and codes, rounds them to float16, and measures what the rounding lost.
#include "cuda/search/products/float16.h"
#include "cuda/search/products/float16_bound.h"

namespace vqcore::cuda {
namespace {

// Past this many occupied slots a duplicate stays in the codebook, which only costs time.
constexpr int kMaxProbes = 8;

struct Measures {
  float square;    // of the embedded vector
  float residual;  // the square of what rounding took from it
  bool finite;
  uint32_t hash;
};

// Saturates, and drops what would be subnormal: the accumulation bound assumes normal operands.
VQ_DEVICE float within_half_range(float value) {
  return fabsf(value) >= 0x1p-14f ? fminf(fmaxf(value, -65504.f), 65504.f) : 0.f;
}

// Adding zero gives -0 the bits of 0.
VQ_DEVICE uint32_t mixed(uint32_t hash, float value) {
  hash = (hash ^ bit_cast<uint32_t>(value + 0.f)) * 0x9e3779b1u;
  return hash ^ hash >> 15;
}

// A team packs one vector, times `factor`. Each member's eight columns of a chunk make one piece:
// rows and codes permute their columns alike, which leaves their products unchanged.
template <class Real>
VQ_DEVICE Measures pack_vector(const Vector& vector, Real factor, const Centring<Real>& centring,
                               Piece* piece, int64_t chunk_stride) {
  float square = 0, residual = 0;
  bool finite = true;
  uint32_t hash = member();
  for (int64_t start = 0; start < vector.dim; start += Strip<Real>::kWidth) {
    Strip<Real> strip = load_strip<Real>(vector, start);
#pragma unroll
    for (Real& value : strip.at) {
      finite &= is_finite(value);
      value *= factor;
    }
    centring.apply(strip, start);
    float strip_square = 0, strip_residual = 0;
#pragma unroll
    for (int first = 0; first < Strip<Real>::kSize; first += 8) {
      if (start + first * kTeam >= vector.dim) break;
      Piece packed;
#pragma unroll
      for (int i = first; i < first + 8; i += 2) {
        const float low = float(strip.at[i]), high = float(strip.at[i + 1]);
        const uint32_t pair = ptx::pack_halves(within_half_range(low), within_half_range(high));
        const float low_lost = low - ptx::half_to_float(uint16_t(pair));
        const float high_lost = high - ptx::half_to_float(uint16_t(pair >> 16));
        packed.pairs[i % 8 / 2] = pair;
        strip_square = fmaf(high, high, fmaf(low, low, strip_square));
        strip_residual = fmaf(high_lost, high_lost, fmaf(low_lost, low_lost, strip_residual));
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

// One team a row.
template <class Real>
__global__ void __launch_bounds__(kBlock, 2) pack_rows_kernel(Search search) {
  const Rows& x = search.x;
  const int64_t flat = team_in_grid(), problem = flat / x.count;
  if (problem >= x.batch || !is_active(search.active, problem)) return;
  const Vector row = vector_at(x, problem, flat % x.count);

  // A row that is not centred is not scaled either. All are negated, so that a sum is bias - a.b.
  Centring<Real> centring(search, problem);
  if (!search.embedding.centres_rows) centring.centre.dim = 0;
  centring.scale = search.embedding.centres_rows ? -centring.scale : -1;
  const Real factor = embedding_factor<Real>(row, search.embedding.unit_rows);
  const Measures measures = pack_vector(
      row, factor, centring, first_piece(search.packed_rows.pieces, x.dim, x.count, flat),
      x.count * kChunkPieces);

  RowTerms terms{0, measures.finite ? INFINITY : NAN};
  if (measures.square <= kMaxTensorRowSquare) {
    terms = {tensor_row_error(measures.square, measures.residual, x.dim),
             measures.square * kTensorCushion};
  } else if (!is_finite(factor) && is_zero_vector<Real>(row)) {
    terms.square = RowTerms::kZero;
  }
  if (member() == 0) search.packed_rows.terms[flat] = terms;
}

// Equal codes meet in one slot, which keeps the lowest of them. Each meeting retires the higher.
template <class Real>
VQ_DEVICE void retire_duplicate(const Search& search, int64_t problem, int code, uint32_t hash,
                                int* seen) {
  const Rows& codebook = search.database.codes;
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
      search.packed.distinct[problem][search.order.position_of(retired)] = {kAbsentCodeScore, 0};
    }
    return;
  }
}

// The terms that make a finite code's bound a lower one.
VQ_DEVICE CodeTerms lower_terms(const Measures& measures, const Embedding& embedding, int64_t dim) {
  if (measures.square <= kMaxScreenedSquare) {
    return {embedding.centres_rows ? measures.square / 2 * (1 - tensor_bias_error(dim)) : 0,
            tensor_code_error(measures.square, measures.residual, dim)};
  }
  const bool far = embedding.centres_rows && measures.square > kMaxScreenedSquare;
  return {far ? kFarCodeScore : kUnscreenedCodeScore, 0};
}

// And an upper one.
VQ_DEVICE CodeTerms upper_terms(const Measures& measures, const Embedding& embedding, int64_t dim) {
  if (!(measures.square <= kMaxScreenedSquare)) return {kAbsentCodeScore, 0};
  return {embedding.centres_rows ? measures.square / 2 * (1 + tensor_bias_error(dim)) : 0,
          -tensor_code_error(measures.square, measures.residual, dim)};
}

// One team a code, padding included.
template <class Real>
__global__ void __launch_bounds__(kBlock, 2) pack_codes_kernel(Search search, int* seen) {
  const Rows& codes = search.database.codes;
  const PackedCodes& packed = search.packed;
  const int64_t padded = padded_count(codes.count), problem = team_in_grid() / padded;
  const int position = int(team_in_grid() % padded);
  const int code = position < codes.count ? search.order.code_at(position) : -1;
  if (!is_active(search.active, problem)) return;

  const int64_t chunk_stride = padded * kChunkPieces;
  // Swizzled here, so that a tile goes to shared memory as it is.
  Piece* piece = packed.pieces[problem] + int64_t(position - position % 8) * kChunkPieces +
                 swizzled(position % 8, member());
  Measures measures{};
  if (code >= 0) {
    const Real factor = packed.summaries ? Real(packed.summaries[problem][code].factor) : 1;
    const Centring<Real> centring(search, problem);
    measures = pack_vector(vector_at(codes, problem, code), factor, centring, piece, chunk_stride);
    // A zero code has its unit length along an axis of its own, as in summaries.cu.
    if (factor == 0 && search.embedding.centres_rows) {
      measures.square += float(centring.scale * centring.scale);
    }
  } else {
    for (int chunk = 0; chunk < chunk_count(codes.dim); ++chunk) piece[chunk * chunk_stride] = {};
  }

  if (member() == 0) {
    const CodeTerms absent{kAbsentCodeScore, 0};
    packed.lower[problem][position] = packed.distinct[problem][position] =
        measures.finite ? lower_terms(measures, search.embedding, codes.dim) : absent;
    packed.upper[problem][position] =
        measures.finite ? upper_terms(measures, search.embedding, codes.dim) : absent;
  }
  if (seen && measures.finite) retire_duplicate<Real>(search, problem, code, measures.hash, seen);
}

}  // namespace

void pack_float16_rows(const Search& search, void* stream) {
  launch(search.real() == Dtype::kFloat64 ? pack_rows_kernel<double> : pack_rows_kernel<float>,
         ceil_div(search.x.batch * search.x.count, kBlockTeams), kBlock, 0, stream, search);
}

void pack_float16_codes(const Search& search, int* seen, void* stream) {
  static_assert(kWidestTile % kBlockTeams == 0);
  launch(search.real() == Dtype::kFloat64 ? pack_codes_kernel<double> : pack_codes_kernel<float>,
         search.database.codes.batch * padded_count(search.database.codes.count) / kBlockTeams,
         kBlock, 0, stream, search, seen);
}

}  // namespace vqcore::cuda
