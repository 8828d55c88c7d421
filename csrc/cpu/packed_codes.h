// One problem's codes, embedded and rounded for a tile product, in a single block of memory.
#pragma once

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace vqcore::cpu {

template <class Real>
class PackedCodes {
 public:
  // The product that is tried first.
  static const TileProduct<Real>& first_product(int64_t dim);

  // `codes` must outlive this.
  PackedCodes(const Codes<Real>& codes, MetricKind metric, const TileProduct<Real>& product,
              Runtime& runtime);

  const Screen<Real>& screen() const { return screen_; }

  // Of equal codes only the first is screened.
  bool has_copies() const { return header_->has_copies; }

 private:
  struct Header {
    Transform transform;
    NormBounds bounds;
    bool has_copies;
  };

  // Points the arrays into `memory`, and returns their size.
  int64_t lay_out(uintptr_t memory, MetricKind metric);
  void choose_transform();
  void pack(Runtime& runtime);
  void link_copies(const uint32_t* hashes);

  Array<char> memory_;
  Screen<Real> screen_;
  Header* header_;
  Real *centre_, *origin_;
  int32_t* next_copy_;  // (count): the next code with the same bits, or -1
};

}  // namespace vqcore::cpu
