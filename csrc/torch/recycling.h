// Memory for a large gradient, kept from one backward to the next.
#pragma once

#include <atomic>
#include <memory>

#include "cpu/runtime/pages.h"
#include "torch/arguments.h"

namespace vqcore {

// An uninitialised matrix like `of`. Torch does not cache CPU memory, so the system would zero a
// large one at every step, which costs as much as writing it. The last one freed is kept instead.
inline Tensor recycled_like(const RowsArgument& of) {
  static std::atomic<Tensor*> spare{nullptr};

  const Rows& rows = of.rows();
  const int64_t bytes = rows.count * rows.dim * element_size(rows.dtype);
  const ScalarType type = of.tensor().scalar_type();
  if (!of.tensor().is_cpu() || bytes < cpu::kLargeArrayBytes) return of.make(of.shape(), type);

  std::unique_ptr<Tensor> memory(spare.exchange(nullptr));
  if (!memory || memory->numel() != bytes) {
    memory = std::make_unique<Tensor>(of.make({bytes}, ScalarType::Byte));
  }
  void* data = memory->mutable_data_ptr();
  return torch::stable::from_blob(
      data, {rows.count, rows.dim}, {rows.dim, 1}, of.tensor().device(), type,
      [owner = memory.release()](void*) { delete spare.exchange(owner); });
}

}  // namespace vqcore
