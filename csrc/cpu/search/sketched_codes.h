// One problem's codes for the sketched product, in a single block of memory: their sketches, packed
// for the narrow product, and their own bytes for the closer look.
#pragma once

#include "cpu/search/packed_codes.h"
#include "cpu/search/sketch_plan.h"

namespace vqcore::cpu {

class SketchedCodes {
 public:
  static int64_t bytes(const Rows& codes, int64_t sketch_dim);

  // It uses `memory` of that many bytes, or its own if that is null. `codes` must outlive this.
  SketchedCodes(const Rows& codes, MetricKind metric, const SketchPlan& plan, void* memory,
                Runtime& runtime);

  // Null unless that is what the memory holds, for this metric and instruction set.
  static std::unique_ptr<SketchedCodes> load(const Rows& codes, MetricKind metric,
                                             const void* memory, int64_t size);

  // Its screens point into it.
  SketchedCodes(const SketchedCodes&) = delete;

  const Screen<float>& screen() const { return screen_; }

 private:
  struct Header {
    int64_t dim;
    float slack;
    NormBounds bounds;
  };

  SketchedCodes() = default;

  // Points the arrays into `memory`, and returns the offset of the codes' own bytes.
  int64_t place(const Rows& codes, int64_t dim, const void* memory);
  void link(const PackedCodes<float>& whole);
  void pack_sketches(Runtime& runtime);

  Array<char> memory_;
  Header* header_;
  float* basis_;
  std::vector<const float*> basis_rows_;
  TileProduct<float> product_;
  Sketch sketch_{};
  Screen<float> screen_;
};

}  // namespace vqcore::cpu
