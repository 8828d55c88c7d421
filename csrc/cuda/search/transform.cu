// Chooses the transform from a sample, by order statistics, so that far vectors do not move it.
// Any transform gives exact results. A good one leaves fewer rows ambiguous.
#include "cuda/search/database.h"
#include "cuda/search/metric.h"

namespace vqcore::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kSamples = 16;  // half a warp

// A typical vector's largest element is scaled to 2 to this power. Float16 is normal from 2^-14 to
// 2^16. From 2^6 it holds vectors 500 times larger, and keeps its precision on far smaller ones.
constexpr int kTypicalExponent = 6;

// Where no rows are sampled they may be of any size, so there is room for 100,000 times more. What
// lies under 2^-14 is then still no more than rounding takes from a typical code.
constexpr int kTypicalExponentOfCodes = -2;

constexpr int kNoSize = 1 << 20;

// Both arrays have the codes' samples, and then the rows'.
template <class Real>
struct TransformShared {
  Real factors[2 * kSamples];
  int shortfalls[2 * kSamples];  // minus the exponent of each one's largest centred element
};

struct Sampled {
  Rows vectors;
  bool unit;

  VQ_DEVICE Vector at(int sample) const {
    return vector_at(vectors, blockIdx.x, sample * vectors.count / kSamples);
  }
};

// Of the valid values in this half of the warp, the one `quarters` / 4 of the way up; else 0.
template <class T>
VQ_DEVICE T half_warp_quantile(T value, bool valid, int quarters) {
  const int first = lane() - lane() % kSamples;
  const unsigned valid_lanes = __ballot_sync(kWholeWarp, valid) & (0xffffu << first);
  int rank = 0;
  for (int other = first; other < first + kSamples; ++other) {
    const T theirs = __shfl_sync(kWholeWarp, value, other);
    rank += (valid_lanes >> other & 1) && (theirs < value || (theirs == value && other < lane()));
  }
  const bool chosen = valid && rank == __popc(valid_lanes) * quarters / 4;
  const unsigned holder = __ballot_sync(kWholeWarp, chosen) & valid_lanes;
  const T result = __shfl_sync(kWholeWarp, value, holder ? __ffs(holder) - 1 : lane());
  return holder ? result : T(0);
}

template <class Real>
VQ_DEVICE int shortfall(Real value) {
  return is_finite(value) && value != 0 ? -ilogb(value) : kNoSize;
}

template <class Real>
VQ_DEVICE double warp_norm(const Real* values, int64_t count) {
  double square = 0;
  for (int64_t i = lane(); i < count; i += kWarp) square += double(values[i]) * values[i];
  return sqrt(warp_reduce(square, Add{}));
}

// One block a problem. Half a warp takes a column, with one sample in each lane.
template <class Real>
__global__ void __launch_bounds__(kThreads)
    transform_kernel(Sampled codes, Sampled rows, int typical_exponent, bool needs_centre_norm,
                     PackedCodes packed) {
  TransformShared<Real>& shared = shared_memory<TransformShared<Real>>();
  const int64_t dim = codes.vectors.dim;
  Real* centres = reinterpret_cast<Real*>(packed.centres[blockIdx.x]);
  if (const int team = team_in_block(); team < 2 * kSamples) {
    const bool is_code = team < kSamples;
    const Real factor = embedding_factor<Real>(is_code ? codes.at(team) : rows.at(team - kSamples),
                                               is_code ? codes.unit : rows.unit);
    if (member() == 0) {
      shared.factors[team] = factor;
      shared.shortfalls[team] = kNoSize;
    }
  }
  __syncthreads();

  const int sample = threadIdx.x % kSamples;
  const Vector code = codes.at(sample), row = rows.at(sample);
  int code_shortfall = kNoSize, row_shortfall = kNoSize;
  for (int64_t pair = 2 * warp_in_block(); pair < dim; pair += kThreads / kSamples) {
    const int64_t column = pair + lane() / kSamples, inside = lesser(column, dim - 1);
    const Real code_value = load_element<Real>(code, inside) * shared.factors[sample];
    const Real row_value = load_element<Real>(row, inside) * shared.factors[kSamples + sample];
    const Real centre = half_warp_quantile(code_value, is_finite(code_value), 2);
    if (sample == 0 && column < dim) centres[column] = centre;
    code_shortfall = lesser(code_shortfall, shortfall(code_value - centre));
    row_shortfall = lesser(row_shortfall, shortfall(row_value - centre));
  }
  atomicMin(&shared.shortfalls[sample], code_shortfall);
  atomicMin(&shared.shortfalls[kSamples + sample], row_shortfall);
  __syncthreads();

  if (warp_in_block() > 0) return;
  const int typical = warp_reduce(half_warp_quantile(shared.shortfalls[lane()], true, 1), Least{});
  const int exponent = typical == kNoSize ? 0 : typical_exponent + typical;
  constexpr int kLimit = kMaxScaleExponent<Real>;
  const double scale = ldexp(1.0, greater(-kLimit, lesser(exponent, kLimit)));
  const double centre_norm = needs_centre_norm ? warp_norm(centres, dim) : 0;
  if (lane() == 0) *packed.transforms[blockIdx.x] = {dim, scale, centre_norm};
}

}  // namespace

void find_transform(const Search& search, const Rows& centred, void* stream) {
  const Embedding embedding = search.embedding;
  const bool samples_rows = embedding.centres_rows && search.x.count > 0;
  const Sampled codes{centred, embedding.unit_codes};
  const Sampled rows = samples_rows ? Sampled{search.x, embedding.unit_rows} : codes;
  with_working_type(search.x.dtype, search.database.codes.dtype, [&](auto real) {
    using Real = decltype(real);
    launch(transform_kernel<Real>, centred.batch, kThreads, sizeof(TransformShared<Real>), stream,
           codes, rows, samples_rows ? kTypicalExponent : kTypicalExponentOfCodes,
           !embedding.centres_rows, search.packed);
  });
}

}  // namespace vqcore::cuda
