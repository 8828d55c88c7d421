// Chooses the frame from a sample, by order statistics, so that far vectors do not move it.
// Any frame gives exact results. A good one leaves fewer rows undecided.
#include "cuda/bound.h"
#include "cuda/search.h"
#include "cuda/team.h"

namespace vqcore::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kSamples = 16;  // half a warp

// A typical vector's largest element goes to [2^6, 2^7). Float16 then holds vectors 500 times
// larger, and keeps its precision on vectors 100,000 times smaller.
constexpr int kTypicalExponent = 6;

constexpr int kNoSize = 1 << 20;

struct FrameShared {
  int shortfalls[2 * kSamples];  // minus the exponent of each sample's largest centred element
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

// One block a problem. Half a warp takes a column, with one sample in each lane.
template <class Real>
__global__ void __launch_bounds__(kThreads) frame_kernel(Rows centred, Rows x, Frame frame) {
  FrameShared& shared = shared_memory<FrameShared>();
  const int64_t problem = blockIdx.x;
  const int sample = threadIdx.x % kSamples;
  if (threadIdx.x < 2 * kSamples) shared.shortfalls[threadIdx.x] = kNoSize;
  __syncthreads();

  const Vector code = vector_at(centred, problem, sample * centred.count / kSamples);
  const Vector row = vector_at(x, problem, sample * x.count / kSamples);
  int code_shortfall = kNoSize, row_shortfall = kNoSize;
  for (int64_t pair = 2 * warp_in_block(); pair < x.dim; pair += kThreads / kSamples) {
    const int64_t column = pair + lane() / kSamples, inside = lesser(column, x.dim - 1);
    const Real code_value = load_element<Real>(code, inside);
    const Real row_value = load_element<Real>(row, inside);
    const Real centre = half_warp_quantile(code_value, is_finite(code_value), 2);
    if (sample == 0 && column < x.dim) {
      reinterpret_cast<Real*>(frame.centres)[problem * x.dim + column] = centre;
    }
    code_shortfall = lesser(code_shortfall, shortfall(code_value - centre));
    row_shortfall = lesser(row_shortfall, shortfall(row_value - centre));
  }
  atomicMin(&shared.shortfalls[sample], code_shortfall);
  atomicMin(&shared.shortfalls[kSamples + sample], row_shortfall);
  __syncthreads();

  if (warp_in_block() > 0) return;
  const int typical = warp_reduce(half_warp_quantile(shared.shortfalls[lane()], true, 1), Least{});
  const int exponent = typical == kNoSize ? 0 : kTypicalExponent + typical;
  constexpr int kLimit = kMaxScaleExponent<Real>;
  if (lane() == 0) frame.zooms[problem] = ldexp(1.0, greater(-kLimit, lesser(exponent, kLimit)));
}

}  // namespace

void find_frame(const Rows& centred, const Rows& x, const Frame& frame, void* stream) {
  launch(frame.dtype == Dtype::kFloat64 ? frame_kernel<double> : frame_kernel<float>, x.batch,
         kThreads, sizeof(FrameShared), stream, centred, x, frame);
}

}  // namespace vqcore::cuda
