#include "cpu/search/packed_codes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/runtime/pages.h"

namespace vqcore::cpu {
namespace {

// Exported programs hold packed codes. Raise this whenever their layout or meaning changes.
constexpr int64_t kLayoutVersion = 2;

// Codes that the transform is estimated from. Their mean is off by a sixth of the spread.
constexpr int64_t kTransformSample = 32;

// A sampled code this many times the typical squared distance away is an outlier.
constexpr double kOutlierFactor = 64;

// Past this, a dot product of bytes could overflow 32 bits: 2^15 * 255 * 127 is under 2^30.
constexpr int64_t kMaxNarrowDim = 1 << 15;

}  // namespace

template <class Real>
const TileProduct<Real>& PackedCodes<Real>::first_product(int64_t dim) {
  const TileProducts<Real>& products = kernels<Real>().products;
  return dim <= kMaxNarrowDim ? products.narrow(dim) : products.wide;
}

template <class Real>
PackedCodes<Real>::PackedCodes(const Rows& codes, MetricKind metric,
                               const TileProduct<Real>& product, const void* memory) {
  screen_.product = &product;
  screen_.codes = codes;
  screen_.metric = metric;
  screen_.embedding = embedding_of(metric);

  const int64_t count = round_up(codes.count, kCodePadding), dim = round_up(codes.dim, kDimPadding);
  Arena arena{memory};
  arena.place(header_, 1);
  arena.place(centre_, dim);
  arena.place(origin_, dim);
  arena.place(screen_.units, count);
  arena.place(screen_.biases, count);
  arena.place(screen_.words, count * product.words_per_code(codes.dim));
  arena.place(next_copy_, count);
  arena.place(screen_.norms, count);
  bytes_ = round_up(arena.bytes, kPackedAlignment);
  screen_.centre = centre_;
  screen_.origin = origin_;
  with_metric<Real>(metric, [&]<class Metric>(TypeOf<Metric>) {
    if (!Metric::kUsesNorms) screen_.norms = nullptr;
  });
}

template <class Real>
PackedCodes<Real>::PackedCodes(const Rows& codes, MetricKind metric,
                               const TileProduct<Real>& product, Runtime& runtime) {
  Array<char> memory(PackedCodes(codes, metric, product, nullptr).bytes_);
  *this = PackedCodes(codes, metric, product, memory.data());
  prefer_huge_pages(memory.data(), bytes_);
  memory_ = std::move(memory);
  pack(runtime);
}

template <class Real>
PackedCodes<Real>::PackedCodes(const Rows& codes, MetricKind metric,
                               const TileProduct<Real>& product, void* memory, Runtime& runtime)
    : PackedCodes(codes, metric, product, memory) {
  prefer_huge_pages(memory, bytes_);
  std::memset(memory, 0, bytes_);  // the gaps too, so that equal codes give equal bytes
  pack(runtime);
  header_->format = format();
}

template <class Real>
int64_t PackedCodes<Real>::bytes(const Rows& codes, const TileProduct<Real>& product) {
  return PackedCodes(codes, {}, product, nullptr).bytes_;
}

template <class Real>
auto PackedCodes<Real>::load(const Rows& codes, MetricKind metric, const TileProduct<Real>& product,
                             const void* memory) -> std::optional<PackedCodes> {
  PackedCodes packed(codes, metric, product, memory);
  if (packed.header_->format != packed.format()) return std::nullopt;
  packed.screen_.transform = packed.header_->transform;
  packed.screen_.bounds = packed.header_->bounds;
  return packed;
}

// An FNV-1a hash of all that decides the layout.
template <class Real>
uint64_t PackedCodes<Real>::format() const {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&](int64_t value) { hash = (hash ^ uint64_t(value)) * 0x100000001b3; };
  for (const char* letter = current_isa(); *letter; ++letter) mix(*letter);
  for (int64_t value : {kLayoutVersion, int64_t(sizeof(Real)), int64_t(screen_.metric),
                        screen_.codes.count, screen_.codes.dim}) {
    mix(value);
  }
  return hash;
}

// The centre is the mean of a sample, less the codes so far out that they would drag it away from
// the rest. The scale takes the typical distance between codes to about 1.
template <class Real>
void PackedCodes<Real>::choose_transform() {
  const Kernels<Real>& kernel = kernels<Real>();
  const Rows& codes = screen_.codes;
  const int64_t dim = codes.dim, size = lesser(codes.count, kTransformSample);
  std::fill_n(centre_, round_up(dim, kDimPadding), Real(0));
  std::fill_n(origin_, round_up(dim, kDimPadding), Real(0));
  screen_.transform = {dim, 1, 0};

  const RowReader<Real> read(codes, size);
  const Real* sample[kTransformSample];
  const Array<Real> units(screen_.embedding.unit_codes ? size * dim : 0);
  for (int64_t i = 0; i < size; ++i) {
    sample[i] = read(i * codes.count / size, i);
    if (!screen_.embedding.unit_codes) continue;
    const Real factor = normalizer<Real>(kernel.norm(sample[i], dim));
    kernel.add_difference(nullptr, factor, sample[i], origin_, dim, &units[i * dim]);
    sample[i] = &units[i * dim];
  }

  // Of three codes, take the one that has the others nearest: it is no outlier.
  double typical = kNoLimit, distances[kTransformSample] = {};
  for (const Real* pivot : {sample[0], sample[size / 2], sample[size - 1]}) {
    double from_pivot[kTransformSample], sorted[kTransformSample];
    for (int64_t i = 0; i < size; ++i) {
      from_pivot[i] = sorted[i] = lesser(kNoLimit, kernel.reported_distance(sample[i], pivot, dim));
    }
    std::nth_element(sorted, sorted + size / 2, sorted + size);
    if (sorted[size / 2] < typical) {
      typical = sorted[size / 2];
      std::copy_n(from_pivot, size, distances);
    }
  }
  if (typical == kNoLimit) return;

  const auto is_near = [&](double distance) { return distance / kOutlierFactor <= typical; };
  const double share = 1 / double(std::count_if(distances, distances + size, is_near));
  std::vector<double> mean(dim);
  for (int64_t i = 0; i < size; ++i) {
    if (is_near(distances[i])) kernel.accumulate(sample[i], nullptr, share, dim, mean.data());
  }
  std::copy(mean.begin(), mean.end(), centre_);
  double& norm = screen_.transform.centre_norm = kernel.norm(centre_, dim);
  // Rows that are not centred pay a dot product each for a centre, and a short one gains little.
  if (!screen_.embedding.centres_rows && norm * norm < typical / 8) {
    std::fill_n(centre_, dim, Real(0));
    norm = 0;
  }
  if (typical > 0) {
    const int limit = kMaxScaleExponent<Real>;
    screen_.transform.scale = std::ldexp(1.0, std::clamp(-std::ilogb(typical) / 2, -limit, limit));
  }
}

template <class Real>
void PackedCodes<Real>::pack(Runtime& runtime) {
  const Kernels<Real>& kernel = kernels<Real>();
  const Rows& codes = screen_.codes;
  choose_transform();
  const Array<uint32_t> hashes(codes.count);
  NormBounds bounds{};
  std::mutex merging;
  const int64_t padded = round_up(codes.count, kCodePadding);
  const int64_t size = task_size(60 + codes.dim, kCodePadding);
  for_each_range(runtime, padded, size, [&](int64_t begin, int64_t end) {
    const RowReader<Real> read(codes);
    for (int64_t code = begin; code < lesser(end, codes.count); ++code) {
      const Real* values = read(code);
      hashes[code] = kernel.hash(values, codes.dim);
      if (screen_.norms) screen_.norms[code] = kernel.norm(values, codes.dim);
    }
    const NormBounds own = screen_.product->pack(screen_, begin, end, scratch_for<Real>(codes));
    const std::lock_guard lock(merging);
    bounds = {greater(bounds.norm, own.norm), greater(bounds.residual, own.residual)};
  });
  screen_.bounds = bounds;
  header_->transform = screen_.transform;
  header_->bounds = bounds;
  link_copies(hashes.data());
}

template <class Real>
void PackedCodes<Real>::link_copies(const uint32_t* hashes) {
  const Rows& codes = screen_.codes;
  header_->has_copies = false;
  std::vector<int32_t> latest(std::bit_ceil(uint64_t(2 * codes.count)), -1);
  for (int32_t code = 0; code < codes.count; ++code) {
    next_copy_[code] = -1;
    for (uint64_t at = hashes[code];; ++at) {
      int32_t& slot = latest[at & (latest.size() - 1)];
      if (slot >= 0) {
        if (hashes[slot] != hashes[code] ||
            std::memcmp(codes.row(0, slot), codes.row(0, code),
                        codes.dim * element_size(codes.dtype)) != 0) {
          continue;
        }
        next_copy_[slot] = code;
        screen_.biases[code] = kNeverRefine;
        header_->has_copies = true;
      }
      slot = code;
      break;
    }
  }
}

template class PackedCodes<float>;
template class PackedCodes<double>;

}  // namespace vqcore::cpu
