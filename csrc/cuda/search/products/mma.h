// The tile product by mma.sync: 128 rows against a stream of code tiles, in float16. A warp holds a
// 64 x 64 block of bounds in registers, fed by ldmatrix from a ring of cp.async stages.
#pragma once

#include "cuda/runtime/team.h"
#include "cuda/search/screen.h"

namespace vqcore::cuda {
namespace mma {

constexpr int kTileRows = 128;
constexpr int kStages = 4;

// A warp's block is 4 x 8 mma tiles. A thread has 8 of its rows, and 16 codes of each.
constexpr int kWarpRows = 64, kWarpCodes = 64;
constexpr int kRowTiles = kWarpRows / 16, kCodeTiles = kWarpCodes / 8;
constexpr int kOwnRows = 2 * kRowTiles, kOwnCodes = 2 * kCodeTiles;
constexpr int kRowWarps = kTileRows / kWarpRows;

struct RowChunk {
  Piece pieces[kTileRows * kChunkPieces];
};

template <int kCodeWarps>
struct Stages {
  static constexpr int kThreads = kRowWarps * kCodeWarps * kWarp;
  static constexpr int kCodes = kCodeWarps * kWarpCodes;

  Piece codes[kStages][kCodes * kChunkPieces];
  CodeTerms terms[kStages][kCodes];  // travel with a tile's first chunk

  // The struct is followed by every chunk of the rows if they are resident, else by kStages.
  VQ_DEVICE RowChunk* rows() { return reinterpret_cast<RowChunk*>(this + 1); }
};

struct Arguments {
  PerProblem<CodeTerms> terms;
  int64_t to_next_chunk, to_next_tile;  // in pieces of the codes; the second from a last chunk
  int chunks;
  bool resident;  // a tile's rows stay in shared memory while the codes stream past
};

VQ_DEVICE int row_warp() { return warp_in_block() % kRowWarps; }
VQ_DEVICE int code_warp() { return warp_in_block() / kRowWarps; }

// Positions in the tile of this thread's rows and codes.
VQ_DEVICE int own_row(int i) { return row_warp() * kWarpRows + i * 8 + lane() / kTeam; }
VQ_DEVICE int own_code(int i) {
  return code_warp() * kWarpCodes + i / 2 * 8 + member() * 2 + i % 2;
}

struct Bounds {
  float sums[kRowTiles][kCodeTiles][4];

  VQ_DEVICE float& at(int row, int code) { return sums[row / 2][code / 2][row % 2 * 2 + code % 2]; }
};

// A warp's operands for half a chunk: one mma deep.
struct Fragments {
  uint32_t rows[kRowTiles][4];
  uint32_t codes[kCodeTiles / 2][4];  // two mma tiles each

  VQ_DEVICE void load(const Piece* row_pieces, const Piece* code_pieces, int half) {
    row_pieces += swizzled(row_warp() * kWarpRows + lane() % 16, 2 * half + lane() / 16);
    code_pieces += swizzled(code_warp() * kWarpCodes + lane() / 16 * 8 + lane() % 8,
                            2 * half + lane() / 8 % 2);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      static_assert(kRowTiles == kCodeTiles / 2);
      ptx::ldmatrix_x4(rows[i], row_pieces + i * 16 * kChunkPieces);
      ptx::ldmatrix_x4(codes[i], code_pieces + i * 16 * kChunkPieces);
    }
  }

  VQ_DEVICE void multiply_into(Bounds& bounds) const {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int n = 0; n < kCodeTiles; ++n) {
        ptx::mma_m16n8k16(bounds.sums[m][n], rows[m], codes[n / 2][n % 2 * 2],
                          codes[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
};

// Copies a job's chunks into the ring of stages, in order. A team copies a vector's chunk.
template <int kCodeWarps>
class Loader {
  using Shared = Stages<kCodeWarps>;
  static constexpr int kTeams = Shared::kThreads / kTeam;
  static_assert(kWidestTile % Shared::kCodes == 0);

 public:
  VQ_DEVICE Loader(const Arguments& args, const Job& job) : tile_(job.first_tile) {
    const int first_position = tile_ * Shared::kCodes;
    codes_ = job.search.packed.pieces[job.problem] + threadIdx.x +
             int64_t(first_position) * kChunkPieces;
    terms_ = args.terms[job.problem] + first_position + 2 * threadIdx.x;
    const unsigned first_row = unsigned(job.problem) * args.chunks * unsigned(job.search.x.count);
#pragma unroll
    for (int i = 0; i < kTileRows / kTeams; ++i) {
      rows_[i] = (first_row + job.row(team_in_block() + i * kTeams)) * kChunkPieces + member();
    }
  }

  // Commits one group even when nothing is left, so that every wait counts alike.
  VQ_DEVICE void load_next(const Arguments& args, const Job& job, unsigned stage) {
    Shared& shared = shared_memory<Shared>();
    if (tile_ < job.end_tile) {
#pragma unroll
      for (int i = 0; i < Shared::kCodes * kChunkPieces; i += Shared::kThreads) {
        ptx::cp_async_16(&shared.codes[stage][threadIdx.x + i], codes_ + i);
      }
      if (!args.resident || tile_ == job.first_tile) {
        const unsigned plane = chunk_ * unsigned(job.search.x.count) * kChunkPieces;
        const Piece* from = job.search.packed_rows.pieces;
        Piece* to = shared.rows()[args.resident ? chunk_ : stage].pieces +
                    swizzled(team_in_block(), member());
#pragma unroll
        for (int i = 0; i < kTileRows / kTeams; ++i) {
          ptx::cp_async_16(to + i * Shared::kThreads, from + (plane + rows_[i]));
        }
      }
      if (chunk_ == 0) {
        if (threadIdx.x < Shared::kCodes / 2) {
          ptx::cp_async_16(&shared.terms[stage][2 * threadIdx.x], terms_);
        }
        terms_ += Shared::kCodes;
      }
      codes_ += ++chunk_ == args.chunks ? args.to_next_tile : args.to_next_chunk;
      if (chunk_ == args.chunks) {
        chunk_ = 0;
        ++tile_;
      }
    }
    ptx::cp_async_commit();
  }

 private:
  int tile_, chunk_ = 0;
  const Piece* codes_;
  const CodeTerms* terms_;
  unsigned rows_[kTileRows / kTeams];  // a slab has fewer than 2^32 pieces
};

// The sums start from the part of the bound that is no product.
VQ_DEVICE void start_bounds(Bounds& bounds, const CodeTerms* terms,
                            const float (&row_errors)[kOwnRows]) {
#pragma unroll
  for (int code = 0; code < kOwnCodes; code += 2) {
    const Quad<float> pair = *reinterpret_cast<const Quad<float>*>(terms + own_code(code));
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      bounds.at(row, code) = fmaf(-row_errors[row], pair.at[1], pair.at[0]);
      bounds.at(row, code + 1) = fmaf(-row_errors[row], pair.at[3], pair.at[2]);
    }
  }
}

template <int kCodeWarps>
struct Product {
  using Score = float;
  using Arguments = mma::Arguments;
  using Shared = Stages<kCodeWarps>;

  static constexpr int kThreads = Shared::kThreads;
  static constexpr int kLeastBlocks = 4 / kCodeWarps;
  static constexpr int kRows = kTileRows, kCodes = Shared::kCodes;
  static constexpr int kOwnRows = mma::kOwnRows, kOwnCodes = mma::kOwnCodes;
  static constexpr int kRowThreads = kCodeWarps * kTeam;

  static VQ_DEVICE int row_thread() { return code_warp() * kTeam + member(); }
  static VQ_DEVICE int own_row(int i) { return mma::own_row(i); }
  static VQ_DEVICE int own_code(int i) { return mma::own_code(i); }

  template <class Epilogue>
  static VQ_DEVICE void run(const Arguments& args, const Job& job, Epilogue& epilogue) {
    Shared& shared = shared_memory<Shared>();
    float row_errors[kOwnRows];
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const int64_t flat = job.search.flat(job.problem, job.row(own_row(row)));
      row_errors[row] = job.search.packed_rows.terms[flat].error;
    }

    // Fill all stages but one.
    Loader<kCodeWarps> loader(args, job);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) loader.load_next(args, job, stage);
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();

    // Each half of a chunk is multiplied while the next is read, across barriers and tiles too.
    unsigned stage = 0;
    Fragments first_half, second_half;
    first_half.load(shared.rows()[0].pieces, shared.codes[0], 0);
    for (int tile = job.first_tile; tile < job.end_tile; ++tile) {
      Bounds bounds;
      start_bounds(bounds, shared.terms[stage], row_errors);
#pragma unroll 1
      for (int chunk = 0; chunk < args.chunks; ++chunk) {
        second_half.load(shared.rows()[args.resident ? chunk : stage].pieces, shared.codes[stage],
                         1);
        first_half.multiply_into(bounds);
        // Every warp had read the previous stage when it reached the last barrier.
        loader.load_next(args, job, (stage + kStages - 1) % kStages);
        ptx::cp_async_wait<kStages - 2>();
        __syncthreads();

        // After the job's last chunk this reads stale operands, which are never multiplied.
        stage = (stage + 1) % kStages;
        const int next = chunk + 1 == args.chunks ? 0 : chunk + 1;
        first_half.load(shared.rows()[args.resident ? next : stage].pieces, shared.codes[stage], 0);
        second_half.multiply_into(bounds);
      }
      epilogue.take(bounds, tile * kCodes);
    }
  }
};

}  // namespace mma

class MmaPlan {
 public:
  static bool serves(const Search&, const Device& device) { return device.has_tensor_path; }

  // Registers allow eight warps on a multiprocessor. Two narrow blocks are best, since one
  // multiplies while the other collects. Resident rows come first: they halve the traffic from L2.
  MmaPlan(const Search& search, const Device& device) : chunks_(chunk_count(search.x.dim)) {
    const auto fits = [&](bool wide, bool resident, int blocks) {
      wide_ = wide;
      resident_ = resident;
      shared_bytes_ = int((wide ? sizeof(Wide::Shared) : sizeof(Narrow::Shared)) +
                          (resident ? chunks_ : mma::kStages) * sizeof(mma::RowChunk));
      concurrent_blocks_ = blocks * device.multiprocessors;
      return shared_bytes_ <= device.shared_per_block &&
             blocks * (shared_bytes_ + 1024) <= device.shared_per_multiprocessor;
    };
    const bool fills_wide_tile = search.database.codes.count > Narrow::kCodes;
    if (fits(false, true, 2)) return;
    if (fills_wide_tile && (fits(true, true, 1) || fits(true, false, 1))) return;
    if (fits(false, false, 2) || fits(false, true, 1)) return;
    fits(false, false, 1);  // 68 KB, which every device with a tensor path has
  }

  // Costs are in chunks. A job fills the stages, and drains them.
  Tiling tiling() const {
    return {mma::kTileRows,
            wide_ ? Wide::kCodes : Narrow::kCodes,
            wide_ ? Wide::kRowThreads : Narrow::kRowThreads,
            concurrent_blocks_,
            chunks_,
            2 * mma::kStages};
  }

  template <class Collector>
  void screen(const Search& search, const Pass& pass, const PerProblem<CodeTerms>& terms,
              const Collector& collector, void* stream) const {
    const int64_t plane = padded_count(search.database.codes.count) * kChunkPieces;
    const int64_t to_next_tile = tiling().codes * kChunkPieces - (chunks_ - 1) * plane;
    launch(wide_ ? screen_kernel<Wide, Collector> : screen_kernel<Narrow, Collector>,
           search.x.batch * pass.blocks_per_problem, wide_ ? Wide::kThreads : Narrow::kThreads,
           shared_bytes_, stream, search, pass,
           mma::Arguments{terms, plane, to_next_tile, chunks_, resident_}, collector);
  }

 private:
  using Narrow = mma::Product<2>;
  using Wide = mma::Product<4>;

  int chunks_, shared_bytes_, concurrent_blocks_;
  bool wide_, resident_;
};

}  // namespace vqcore::cuda
