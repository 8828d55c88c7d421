#include "cpu/search/sketched_codes.h"

#include <algorithm>
#include <cstring>

#include "cpu/runtime/pages.h"

namespace vqcore::cpu {
namespace {

constexpr float kOrigin[kMaxSketchDim] = {};

}  // namespace

int64_t SketchedCodes::place(const Rows& codes, int64_t dim, const void* memory) {
  Screen<float>& screen = sketch_.screen;
  screen.product = &PackedCodes<float>::first_product(dim);
  screen.codes = rows_of<float>(nullptr, codes.count, dim);
  screen.embedding = {false, false, true};
  screen.transform = {dim, 1, 0};
  screen.centre = screen.origin = kOrigin;

  const int64_t count = round_up(codes.count, kCodePadding);
  Arena arena{memory};
  arena.place(header_, 1);
  arena.place(basis_, codes.dim * dim);
  arena.place(screen.units, count);
  arena.place(screen.biases, count);
  arena.place(screen.words, count * screen.product->words_per_code(dim));
  return round_up(arena.bytes, kPackedAlignment);
}

int64_t SketchedCodes::bytes(const Rows& codes, int64_t sketch_dim) {
  return SketchedCodes().place(codes, sketch_dim, nullptr) +
         PackedCodes<float>::bytes(codes, kernel_table().sketched);
}

void SketchedCodes::link(const PackedCodes<float>& whole) {
  screen_ = whole.screen();
  for (int64_t i = 0; i < screen_.codes.dim; ++i) basis_rows_.push_back(basis_ + i * header_->dim);
  sketch_.basis = basis_rows_.data();
  sketch_.slack = header_->slack;
  sketch_.screen.bounds = header_->bounds;
  product_ = *screen_.product;
  product_.tile_rows = sketch_.screen.product->tile_rows;
  product_.chunk_codes = sketch_.screen.product->chunk_codes;
  screen_.product = &product_;
  screen_.sketch = &sketch_;
}

SketchedCodes::SketchedCodes(const Rows& codes, MetricKind metric, const SketchPlan& plan,
                             void* memory, Runtime& runtime) {
  const int64_t size = bytes(codes, plan.dim);
  if (!memory) memory = (memory_ = Array<char>(size)).data();
  prefer_huge_pages(memory, size, kScatteredArrayBytes);
  const int64_t offset = place(codes, plan.dim, memory);
  std::memset(memory, 0, offset);
  header_->dim = plan.dim;
  header_->slack = plan.slack;
  std::copy(plan.basis.begin(), plan.basis.end(), basis_);
  link({codes, metric, kernel_table().sketched, static_cast<char*>(memory) + offset, runtime});
  pack_sketches(runtime);
}

std::unique_ptr<SketchedCodes> SketchedCodes::load(const Rows& codes, MetricKind metric,
                                                   const void* memory, int64_t size) {
  const int64_t dim = size > 0 ? static_cast<const Header*>(memory)->dim : 0;
  if (dim < kDimPadding || dim > kMaxSketchDim || size != bytes(codes, dim)) return nullptr;
  std::unique_ptr<SketchedCodes> loaded(new SketchedCodes);
  const char* rest = static_cast<const char*>(memory) + loaded->place(codes, dim, memory);
  const auto whole = PackedCodes<float>::load(codes, metric, kernel_table().sketched, rest);
  if (!whole) return nullptr;
  loaded->link(*whole);
  return loaded;
}

void SketchedCodes::pack_sketches(Runtime& runtime) {
  const Screen<float> all = sketch_.screen;
  const int64_t count = all.codes.count, dim = all.codes.dim;
  NormBounds bounds{};
  std::mutex merging;
  for_each_range(
      runtime, round_up(count, kCodePadding), kCodePadding, [&](int64_t begin, int64_t end) {
        const Scratch scratch = scratch_for<float>(screen_.codes, true);
        const Array<float> sketches(kCodePadding * dim);
        Screen<float> part = all;
        part.codes = rows_of(sketches.data(), lesser(end, count) - begin, dim);
        part.units += begin, part.biases += begin;
        part.words += begin * all.product->words_per_code(dim);
        kernel_table().sketch_codes(screen_, begin, int(part.codes.count), scratch,
                                    sketches.data());
        const NormBounds own = all.product->pack(
            part, 0, end - begin,
            {static_cast<Sketching*>(scratch.sketching)->words, nullptr, nullptr});
        for (int64_t code = begin; code < end; ++code) {
          const float bias = screen_.biases[code];
          if (all.units[code] > 0 || bias == kNeverRefine) all.biases[code] = bias;
        }
        const std::lock_guard lock(merging);
        bounds = {greater(bounds.norm, own.norm), greater(bounds.residual, own.residual)};
      });
  sketch_.screen.bounds = header_->bounds = bounds;
}

}  // namespace vqcore::cpu
