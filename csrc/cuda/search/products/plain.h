// The plain tile product: 64 rows by 64 codes in fused multiply-adds, with no tensor cores. It
// serves sm_75, small shapes, and the rows that float16 leaves with too many candidates.
//
// Where the metric centres its rows, it sums (a - b)^2. The error of that is relative to the
// distance itself, so it needs no transform. Otherwise it sums -a.b.
#pragma once

#include "cuda/search/metric.h"
#include "cuda/search/screen.h"

namespace vqcore::cuda {

template <class Real>
class PlainProduct {
 public:
  using Score = Real;
  struct Arguments {
    Bound bound;
  };

  // A team loads one row and one code. A thread then multiplies 4 rows by 4 codes, all 16 apart.
  static constexpr int kThreads = kBlock;
  static constexpr int kLeastBlocks = sizeof(Real) == 4 ? 2 : 1;  // float64 needs the registers
  static constexpr int kRows = kBlockTeams, kCodes = kBlockTeams;
  static constexpr int kRowThreads = 16;
  static constexpr int kOwnRows = kRows / kRowThreads, kOwnCodes = kCodes / kRowThreads;

  static VQ_DEVICE int row_thread() { return threadIdx.x % kRowThreads; }
  static VQ_DEVICE int own_row(int i) { return threadIdx.x / kRowThreads + i * kRowThreads; }
  static VQ_DEVICE int own_code(int i) { return row_thread() + i * kRowThreads; }

  struct alignas(16) Group {
    static constexpr int kSize = 16 / sizeof(Real);
    Real at[kSize];
  };

  // One group of padding spreads the rows over the banks.
  using Tile = Group[kBlockTeams][Strip<Real>::kWidth / Group::kSize + 1];
  struct Shared {
    Tile rows, codes;
  };

  // Starting a job costs about what a tile does.
  static Tiling tiling(const Device& device) {
    return {kRows, kCodes, kRowThreads, 2 * device.multiprocessors, 1, 1};
  }

  // A row that has no normalizer gets NaN for all its bounds, as do codes past the end.
  template <class Epilogue>
  static VQ_DEVICE void run(const Arguments& args, const Job& job, Epilogue& epilogue) {
    const Search& search = job.search;
    const int count = int(search.database.codes.count);
    const Vector x = vector_at(search.x, job.problem, job.row(team_in_block()));
    const Real factor = embedding_factor<Real>(x, search.embedding.unit_rows);

    for (int tile = job.first_tile; tile < job.end_tile; ++tile) {
      const int first_position = tile * kCodes;
      const int code = search.order.code_at(lesser(first_position + team_in_block(), count - 1));
      Bounds bounds{};
      for (int64_t start = 0; start < x.dim; start += Strip<Real>::kWidth) {
        __syncthreads();
        if (tile == job.first_tile || x.dim > Strip<Real>::kWidth) stage_row(x, factor, start);
        stage_code(job, code, start);
        __syncthreads();
        const int width = int(lesser<int64_t>(x.dim - start, Strip<Real>::kWidth));
        if (search.embedding.centres_rows) {
          accumulate(bounds, width,
                     [](Real a, Real b, Real sum) { return fma(a - b, a - b, sum); });
        } else {
          accumulate(bounds, width, [](Real a, Real b, Real sum) { return fma(-a, b, sum); });
        }
      }
      if (search.packed.summaries || first_position + kCodes > count) {
        add_offsets(bounds, args.bound, job, first_position);
      }
      epilogue.take(bounds, first_position);
    }
  }

 private:
  struct Bounds {
    Real sums[kOwnRows][kOwnCodes];

    VQ_DEVICE Real& at(int row, int code) { return sums[row][code]; }
  };

  static VQ_DEVICE void stage(Tile& tile, const Strip<Real>& strip) {
#pragma unroll
    for (int i = 0; i < Strip<Real>::kSize; i += Group::kSize) {
      Group group;
#pragma unroll
      for (int j = 0; j < Group::kSize; ++j) group.at[j] = strip.at[i + j];
      tile[team_in_block()][Strip<Real>::column(i) / Group::kSize] = group;
    }
  }

  static VQ_DEVICE void stage_row(const Vector& x, Real factor, int64_t start) {
    Strip<Real> strip = load_strip<Real>(x, start);
#pragma unroll
    for (Real& value : strip.at) value *= factor;
    stage(shared_memory<Shared>().rows, strip);
  }

  // A code that is not screened is staged as zeros, so that its offsets alone make its bounds.
  static VQ_DEVICE void stage_code(const Job& job, int code, int64_t start) {
    const Search& search = job.search;
    Strip<Real> strip =
        load_strip<Real>(vector_at(search.database.codes, job.problem, code), start);
    if (search.packed.summaries) {
      const CodeSummary summary = search.packed.summaries[job.problem][code];
#pragma unroll
      for (Real& value : strip.at) value *= Real(summary.factor);
      if (!search.embedding.centres_rows) Centring<Real>(search, job.problem).apply(strip, start);
      if (!is_finite(summary.lower)) strip = strip_of<Real>(0);
    }
    stage(shared_memory<Shared>().codes, strip);
  }

  template <class AddTerm>
  static VQ_DEVICE void accumulate(Bounds& bounds, int width, AddTerm add_term) {
    const Shared& shared = shared_memory<Shared>();
#pragma unroll 1
    for (int group = 0; group * Group::kSize < width; ++group) {
      Group codes[kOwnCodes];
#pragma unroll
      for (int j = 0; j < kOwnCodes; ++j) codes[j] = shared.codes[own_code(j)][group];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const Group row = shared.rows[own_row(i)][group];
#pragma unroll
        for (int column = 0; column < Group::kSize; ++column) {
#pragma unroll
          for (int j = 0; j < kOwnCodes; ++j) {
            bounds.at(i, j) = add_term(row.at[column], codes[j].at[column], bounds.at(i, j));
          }
        }
      }
    }
  }

  static VQ_DEVICE void add_offsets(Bounds& bounds, Bound bound, const Job& job,
                                    int first_position) {
    const PerProblem<CodeSummary>& summaries = job.search.packed.summaries;
#pragma unroll
    for (int j = 0; j < kOwnCodes; ++j) {
      const int position = first_position + own_code(j);
      Real offset = position < job.search.database.codes.count ? 0 : NAN;
      if (summaries && offset == 0) {
        const CodeSummary& summary = summaries[job.problem][job.search.order.code_at(position)];
        offset = bound == Bound::kLower ? summary.lower : summary.upper;
      }
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) bounds.at(i, j) += offset;
    }
  }
};

}  // namespace vqcore::cuda
