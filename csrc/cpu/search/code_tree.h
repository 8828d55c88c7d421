// Short codes sorted into nested boxes, so that a row can skip all but a few vectors of them.
#pragma once

#include <vector>

#include "cpu/search/packed_codes.h"

namespace vqcore::cpu {

class CodeTree {
 public:
  // Whether building and searching it is quicker than the screen.
  static bool suits(int64_t rows, int64_t codes, int64_t dim);

  // Of the codes that the screen would refine: those that are finite and no copy of another.
  CodeTree(const Screen<float>& screen, Runtime& runtime);

  // False if there are none, or if float32 cannot tell their distances apart.
  bool is_usable() const { return boxes_.levels > 0; }
  const Boxes& boxes() const { return boxes_; }

 private:
  void fill_leaves(const std::vector<uint64_t>& order);
  void fill_nodes(int64_t leaves);

  const int64_t lanes_;
  Boxes boxes_{};
  Array<float> leaves_, nodes_;
  Array<int32_t> indices_;
};

}  // namespace vqcore::cpu
