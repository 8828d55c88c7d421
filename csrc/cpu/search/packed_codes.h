// One problem's codes, embedded and rounded for a tile product, in a single block of memory.
#pragma once

#include <optional>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"

namespace vqcore::cpu {

// CUDA's packed sizes are odd multiples of 256, and it takes no other size for its own.
constexpr int64_t kPackedAlignment = 512;

template <class Real>
class PackedCodes {
 public:
  // The product that is tried first.
  static const TileProduct<Real>& first_product(int64_t dim);

  // `codes` must outlive this.
  PackedCodes(const Rows& codes, MetricKind metric, const TileProduct<Real>& product,
              Runtime& runtime);

  // The same in the caller's memory, which holds `bytes`.
  PackedCodes(const Rows& codes, MetricKind metric, const TileProduct<Real>& product, void* memory,
              Runtime& runtime);
  static int64_t bytes(const Rows& codes, const TileProduct<Real>& product);

  // Nothing if that was packed for another metric or instruction set, or by another version.
  static std::optional<PackedCodes> load(const Rows& codes, MetricKind metric,
                                         const TileProduct<Real>& product, const void* memory);

  const Screen<Real>& screen() const { return screen_; }

  // Of equal codes only the first is screened. Each names the next, or -1.
  bool has_copies() const { return header_->has_copies; }
  const int32_t* next_copy() const { return next_copy_; }

 private:
  struct Header {
    uint64_t format;
    Transform transform;
    NormBounds bounds;
    bool has_copies;
  };

  // Points the arrays into `memory`.
  PackedCodes(const Rows& codes, MetricKind metric, const TileProduct<Real>& product,
              const void* memory);

  uint64_t format() const;
  void choose_transform();
  void pack(Runtime& runtime);
  void link_copies(const uint32_t* hashes);

  Array<char> memory_;
  Screen<Real> screen_;
  Header* header_;
  Real *centre_, *origin_;
  int32_t* next_copy_;
  int64_t bytes_ = 0;
};

}  // namespace vqcore::cpu
