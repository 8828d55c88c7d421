// Chooses the path of a search, and runs its stages.
#include "cuda/assign.h"
#include "cuda/bound.h"
#include "cuda/path.h"

namespace vqcore::cuda {
namespace {

// Codes are numbered with 32 bits, padding included.
constexpr int64_t kMaxCodes = INT32_MAX - 1024;

// The plain kernel does this many terms on one multiprocessor in about the time that the tensor
// path's further launches take. Estimated from instruction counts, as are the two sizes below.
constexpr double kLeastTensorWork = 1 << 21;
// With fewer dimensions float16 leaves most rows undecided. With fewer codes a tile is all padding.
constexpr int64_t kLeastTensorDim = 8, kLeastTensorCodes = 32;

// A slab's size, for each multiprocessor: whole waves of the screen's blocks.
constexpr int64_t kSlabTiles = 32, kSlabBytes = 2 << 20;

bool takes_tensor_path(const Rows& x, int64_t k) {
  const Path forced = forced_path();
  const Device device = current_device();
  if (!device.has_tensor_path || x.dim > kMaxTensorDim) return false;
  if (forced != Path::kEither) return forced == Path::kTensor;
  return x.dim >= kLeastTensorDim && k >= kLeastTensorCodes &&
         double(x.batch * x.count) * k * x.dim >= kLeastTensorWork * device.multiprocessors;
}

int64_t pieces_per_vector(int64_t dim) { return chunk_count(dim) * kChunkPieces; }

Rows part_of(Rows all, int64_t problem, int64_t problems, int64_t row, int64_t rows) {
  all.data = all.row(problem, row);
  all.batch = problems;
  all.count = rows;
  return all;
}

}  // namespace

Assigner::Slab Assigner::largest_slab() const {
  constexpr int64_t kTileRows = ScreenPlan::kTileRows;
  const int64_t tile_bytes = kTileRows * pieces_per_vector(x_.dim) * sizeof(Piece);
  const int64_t tiles = current_device().multiprocessors *
                        greater<int64_t>(1, lesser(kSlabBytes / tile_bytes, kSlabTiles));
  const int64_t problems = greater<int64_t>(1, tiles / ceil_div(x_.count, kTileRows));
  return {0, lesser(problems, x_.batch), 0, lesser(tiles * kTileRows, x_.count)};
}

template <class Function>
void Assigner::for_each_slab(Function function) const {
  const Slab largest = largest_slab();
  for (int64_t problem = 0; problem < x_.batch; problem += largest.problems) {
    for (int64_t row = 0; row < x_.count; row += largest.rows) {
      function(Slab{problem, lesser(largest.problems, x_.batch - problem), row,
                    lesser(largest.rows, x_.count - row)});
    }
  }
}

PackedRows Assigner::kept_rows(const Slab& slab) const {
  const int64_t first = slab.problem * x_.count + slab.row;
  return {kept_.pieces + first * pieces_per_vector(x_.dim), kept_.terms + first};
}

Frame Assigner::frame_from(int64_t problem) const {
  return {frame_.dtype, frame_.centres + problem * x_.dim * element_size(frame_.dtype),
          frame_.zooms + problem};
}

// Finds the frame, and packs for good the rows that are used again, if that copy is no larger.
void Assigner::prepare(const Rows& codebook) {
  const int64_t pieces = pieces_per_vector(x_.dim);
  const bool keeps = use_ == Use::kRepeatedly &&
                     pieces * int64_t(sizeof(Piece)) <= x_.dim * element_size(x_.dtype);
  const int64_t kept = keeps ? x_.batch * x_.count : 0;
  frame_.dtype = working_dtype(x_.dtype, codebook.dtype);
  prepared_ = allocate(runtime_, array(frame_.zooms, x_.batch),
                       array(frame_.centres, x_.batch * x_.dim * element_size(frame_.dtype)),
                       array(kept_.pieces, kept * pieces), array(kept_.terms, kept));
  find_frame(use_ == Use::kOnce ? codebook : x_, x_, frame_, runtime_.stream());
  if (!keeps) {
    kept_ = {};
    return;
  }
  for_each_slab([&](const Slab& slab) {
    pack_rows(part_of(x_, slab.problem, slab.problems, slab.row, slab.rows),
              frame_from(slab.problem), nullptr, kept_rows(slab), runtime_.stream());
  });
}

void Assigner::assign_on_tensor_cores(const Search& whole) {
  if (!prepared_) prepare(whole.codebook);
  void* stream = runtime_.stream();
  const int64_t k = whole.codebook.count, pieces = pieces_per_vector(x_.dim);
  const ScreenPlan plan(k, x_.dim, current_device());
  const auto search_of = [&](const Slab& slab) {
    const int64_t first = slab.problem * x_.count + slab.row;
    return Search{part_of(x_, slab.problem, slab.problems, slab.row, slab.rows),
                  part_of(whole.codebook, slab.problem, slab.problems, 0, k),
                  whole.active ? whole.active + slab.problem : nullptr,
                  whole.mask ? whole.mask + first : nullptr,
                  whole.indices + first,
                  whole.contested ? whole.contested + first : nullptr};
  };

  // One fill clears the hash table and two list sizes for each problem of each slab.
  int64_t leader_count = 0, zero_count = x_.batch * seen_slots(k);
  for_each_slab([&](const Slab& slab) {
    const int64_t parts = plan.splits(search_of(slab)) * plan.code_warps;
    leader_count = greater(leader_count, slab.problems * parts * slab.rows);
    zero_count += 2 * slab.problems;
  });
  const Slab largest = largest_slab();
  const int64_t slab_rows = largest.problems * largest.rows;
  const int64_t packed_rows = kept_.pieces ? 0 : slab_rows;
  PackedCodes codes{round_up(k, plan.tile_codes()), plan.tile_codes(), nullptr, nullptr};
  PackedRows scratch_rows;
  Shortlists lists;
  Leaders* leaders;
  int* zeros;
  const Workspace workspace = allocate(
      runtime_, array(zeros, zero_count), array(codes.pieces, x_.batch * codes.count * pieces),
      array(codes.terms, x_.batch * codes.count), array(scratch_rows.pieces, packed_rows * pieces),
      array(scratch_rows.terms, packed_rows), array(leaders, leader_count),
      array(lists.rows, slab_rows), array(lists.thresholds, slab_rows),
      array(lists.lengths, slab_rows), array(lists.overflow, slab_rows),
      array(lists.codes, slab_rows * Shortlists::kCapacity));
  fill_bytes(zeros, 0, zero_count * sizeof(int), stream);
  pack_codes(whole.codebook, frame_, whole.active, zeros, codes, stream);
  zeros += x_.batch * seen_slots(k);

  for_each_slab([&](const Slab& slab) {
    const Search search = search_of(slab);
    const PackedCodes own_codes{codes.count, codes.tile,
                                codes.pieces + slab.problem * codes.count * pieces,
                                codes.terms + slab.problem * codes.count};
    const PackedRows rows = kept_.pieces ? kept_rows(slab) : scratch_rows;
    lists.size = zeros;
    lists.overflow_size = zeros + slab.problems;
    zeros += 2 * slab.problems;

    if (!kept_.pieces) pack_rows(search.x, frame_from(slab.problem), search.active, rows, stream);
    screen_leaders(search, plan, rows, own_codes, leaders, stream);
    resolve(search, rows, own_codes, leaders, plan.splits(search) * plan.code_warps, lists, stream);
    screen_shortlists(search, plan, rows, own_codes, lists, stream);
    plain_overflow(search, lists, stream);
    settle_shortlists(search, lists, stream);
  });
}

void Assigner::assign_plainly(const Search& whole) {
  const int splits = plain_splits(whole);
  if (splits == 1) return plain_search(whole, 1, nullptr, runtime_.stream());
  int* codes;
  const Workspace workspace =
      allocate(runtime_, array(codes, x_.batch * x_.count * Shortlists::kCapacity));
  plain_search(whole, splits, codes, runtime_.stream());
  settle_splits(whole, splits, codes, runtime_.stream());
}

void Assigner::assign(const Rows& codebook, int64_t* indices, const int* active, const bool* mask,
                      bool* contested) {
  if (x_.batch * x_.count == 0) return;
  if (codebook.count > kMaxCodes) {
    throw InvalidArgument("on CUDA there can be at most " + std::to_string(kMaxCodes) +
                          " codes, got " + std::to_string(codebook.count));
  }
  if (contested) fill_bytes(contested, 0, x_.batch * x_.count, runtime_.stream());
  const Search whole{x_, codebook, active, mask, indices, contested};
  takes_tensor_path(x_, codebook.count) ? assign_on_tensor_cores(whole) : assign_plainly(whole);
}

}  // namespace vqcore::cuda
