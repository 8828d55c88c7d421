// A residual search of few rows, with many stages in one launch. A job searches one part of one
// stage's codes for one row. The block that ends the last of them joins the parts, subtracts the
// code, and hands the row on to the next stage's jobs.
#include <vector>

#include "cuda/quantize/residual/routes.h"
#include "cuda/runtime/handover.h"
#include "cuda/runtime/path.h"
#include "cuda/search/best_code.h"
#include "cuda/search/database.h"

namespace vqcore::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;

// One multiprocessor reads this many elements of codes from L2 in about the time that a stage's
// launches take on the other route. Estimated from bandwidths, and not measured.
constexpr double kMostStageWork = 1 << 17;

// Stages travel as a kernel's argument: a copy from the host's memory could not be captured.
struct StageBatch {
  static constexpr int kCapacity = 64;

  struct Stage {
    const void* codes;
    CodeSummary* summaries;
    int64_t row_stride;
    int count;
    Dtype dtype;
  };

  int first, count;
  Stage stages[kCapacity];
};

struct Candidate {
  Estimate estimate;
  int code;  // -1 for none
};

struct Relay {
  int parts;              // of each stage's codes; a team joins each, so at most kBlockTeams
  int* drawn;             // how many jobs this launch's blocks have drawn
  int* progress;          // (N) a stage adds one for each part, and one more to hand the row on
  Candidate* candidates;  // (N, parts)
};

static_assert(sizeof(Chain) + sizeof(Search) + sizeof(StageBatch) + sizeof(Relay) <= 4096,
              "the limit on a kernel's arguments");

struct Job {
  int stage, row, part;
};

struct Shared {
  ReductionShared reduction;  // block_reduce expects it first
  Job job;                    // here it takes no registers from the loop over codes
};

// False once the batch has no more.
VQ_DEVICE bool draw_job(const Relay& relay, const StageBatch& batch, int rows, Job& job) {
  if (threadIdx.x == 0) {
    const int number = atomicAdd(relay.drawn, 1), stage_jobs = rows * relay.parts;
    job = {batch.first + number / stage_jobs, number % stage_jobs / relay.parts,
           number % relay.parts};
  }
  __syncthreads();
  return job.stage < batch.first + batch.count;
}

// The nearest of the teams' own codes, or -1. Only close calls are made exact.
template <class Real>
VQ_DEVICE int nearest_in_block(const RowDistances<Real>& row, Candidate& own) {
  constexpr double kFar = INFINITY;
  double limit = block_reduce(own.code >= 0 ? own.estimate.high : kFar, Least{});
  bool could_win = own.code >= 0 && own.estimate.low <= limit;
  if (__syncthreads_count(could_win) > kTeam) {
    if (could_win) row.make_exact(own.code, own.estimate);
    limit = block_reduce(could_win ? own.estimate.low : kFar, Least{});
    could_win = could_win && own.estimate.low == limit;
  }
  const int64_t lowest = block_reduce<int64_t>(could_win ? own.code : kMaxCodes, Least{});
  return lowest == kMaxCodes ? -1 : int(lowest);
}

// `search` is the first stage's.
template <class Real>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    relay_kernel(Chain chain, Search search, StageBatch batch, Relay relay) {
  Job& job = shared_memory<Shared>().job;
  const int parts = relay.parts, stage_steps = parts + 1;
  while (draw_job(relay, batch, int(chain.x.count), job)) {
    const StageBatch::Stage given = batch.stages[job.stage - batch.first];
    search.x = chain.input(job.stage);
    search.database.codes = {given.codes, given.dtype,     1, given.count, chain.x.dim,
                             0,           given.row_stride};
    search.packed.summaries = {given.summaries, 0};
    wait_for(relay.progress + job.row, job.stage * stage_steps);

    // Each team goes through its share of the part's codes.
    BestCode<Real> best(search, 0, job.row);
    if (is_finite_vector<Real>(vector_at(search.x, 0, job.row))) {
#pragma unroll 1
      for (unsigned code = job.part * kBlockTeams + team_in_block(); code < unsigned(given.count);
           code += parts * kBlockTeams) {
        best.offer(int(code));
      }
    }
    Candidate own{best.estimate(), best.code()};
    int code = nearest_in_block(best.distances(), own);
    if (code < 0 ? threadIdx.x == 0 : own.code == code && member() == 0) {
      relay.candidates[job.row * parts + job.part] = own;
    }
    if (!step_reaches(relay.progress + job.row, job.stage * stage_steps + parts)) continue;

    // This was the stage's last part.
    own.code = -1;
    if (team_in_block() < parts) own = relay.candidates[job.row * parts + team_in_block()];
    code = nearest_in_block(best.distances(), own);
    if (threadIdx.x == 0) chain.indices[job.row * chain.stage_count + job.stage] = code;
    take_code<Real>(chain, job.stage, search.database.codes, job.row, code, threadIdx.x, kBlock);
    step_reaches(relay.progress + job.row, (job.stage + 1) * stage_steps);
  }
}

int64_t resident_blocks() { return kBlocksPerMultiprocessor * current_device().multiprocessors; }

// As many as fill the device, while each team still has a code.
int part_count(const Chain& chain) {
  int64_t codes = 0;
  for (int64_t stage = 0; stage < chain.stage_count; ++stage) {
    codes = greater(codes, chain.stages[stage].codes.count);
  }
  const int64_t room = lesser<int64_t>(resident_blocks() / chain.x.count, kBlockTeams);
  return int(lesser(room, ceil_div(codes, kBlockTeams)));
}

// It has no rows, as packing must not read residuals that are yet to be written.
Search stage_search(const Chain& chain, int64_t stage) {
  const Rows no_rows{nullptr, chain.real, 1, 0, chain.x.dim, 0, 0};
  return Search({no_rows, chain.stages[stage], {chain.metric}, nullptr});
}

void run_batch(const Chain& chain, int first, const Relay& relay, Runtime& runtime) {
  StageBatch batch{first, lesser(int(chain.stage_count) - first, StageBatch::kCapacity), {}};
  std::vector<Workspace> packed;
  for (int i = 0; i < batch.count; ++i) {
    Search search = stage_search(chain, first + i);
    packed.push_back(pack_codes(search, false, runtime));
    const Rows& codes = search.database.codes;
    batch.stages[i] = {codes.data, search.packed.summaries.first, codes.row_stride,
                       int(codes.count), codes.dtype};
  }
  launch(chain.real == Dtype::kFloat64 ? relay_kernel<double> : relay_kernel<float>,
         chain.x.count * relay.parts, kBlock, sizeof(Shared), runtime.stream(), chain,
         stage_search(chain, 0), batch, relay);
}

}  // namespace

bool suits_relay(const Chain& chain) {
  if (forces_tensor_cores(forced_path()) || chain.x.count > resident_blocks()) return false;
  double codes = 0;
  for (int64_t stage = 0; stage < chain.stage_count; ++stage) {
    codes += chain.stages[stage].codes.count;
  }
  return codes * chain.x.count * chain.x.dim <=
         kMostStageWork * chain.stage_count * current_device().multiprocessors;
}

void search_by_relay(const Chain& chain, Runtime& runtime) {
  const int64_t rows = chain.x.count;
  const int64_t counters = rows + ceil_div(chain.stage_count, StageBatch::kCapacity);
  Relay relay{part_count(chain), nullptr, nullptr, nullptr};
  const Workspace workspace = allocate(runtime, array(relay.progress, counters),
                                       array(relay.candidates, rows * relay.parts));
  relay.drawn = relay.progress + rows;  // one fill clears both
  fill_bytes(relay.progress, 0, counters * sizeof(int), runtime.stream());
  for (int first = 0; first < chain.stage_count; first += StageBatch::kCapacity, ++relay.drawn) {
    run_batch(chain, first, relay, runtime);
  }
}

}  // namespace vqcore::cuda
