#include "cuda/search/assign.h"

#include "cuda/search/best.h"
#include "cuda/search/database.h"
#include "cuda/search/products/float16.h"

namespace vqcore::cuda {

// Finds the transform, and packs the rows for good if that copy is no larger than they are.
void Assigner::keep_rows(Search search) {
  const int64_t pieces = piece_count(x_.dim), centre_bytes = x_.dim * element_size(search.real());
  const bool keeps = float16_row_bytes(x_.dim) <= x_.dim * element_size(x_.dtype);
  const int64_t kept = keeps ? x_.batch * x_.count : 0;
  transform_.transforms.stride = sizeof(Transform);
  transform_.centres.stride = centre_bytes;
  workspace_ = allocate(runtime_, array(transform_.transforms.first, x_.batch),
                        array(transform_.centres.first, x_.batch * centre_bytes),
                        array(rows_.pieces, kept * pieces), array(rows_.terms, kept));
  if (!keeps) rows_ = {};
  search.packed = transform_;
  search.packed_rows = rows_;
  find_transform(search, x_, runtime_.stream());
  if (!keeps) return;
  float16_slabs(x_).for_each(
      [&](const Slab& slab) { pack_float16_rows(slab.of(search), runtime_.stream()); });
}

void Assigner::assign(const Rows& codes, int64_t* indices, const int* active) {
  if (x_.batch * x_.count == 0) return;
  Search search({x_, {codes}, {}, indices});
  if (!workspace_ && takes_tensor_path(search)) keep_rows(search);
  search.active = active;
  search.packed = transform_;
  search.packed_rows = rows_;
  find_best(search, runtime_);
}

void measure(const Rows& x, const Rows& codes, int64_t* indices, const int* active, Dtype dtype,
             void* distances, void* stream) {
  Search search({x, {codes}, {}, indices, distances});
  search.active = active;
  measure_best(search, dtype, stream);
}

}  // namespace vqcore::cuda
