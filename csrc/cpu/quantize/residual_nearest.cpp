// A chain of searches, each for what the ones before it left. A few hundred rows go through all the
// stages together, so that their residuals stay in the cache and threads never wait for each other.
#include <cmath>
#include <deque>

#include "cpu/runtime/ops.h"
#include "cpu/search/index.h"
#include "cpu/search/ordering.h"

namespace vqcore::cpu {
namespace {

// A task's residuals, before and after a stage, fill about half of an L2 cache.
constexpr int64_t kTaskBytes = 256 << 10;

// One range of rows.
template <class Real>
class Chain {
 public:
  // If it is the only one, its searches use all the threads.
  Chain(const ResidualParams& params, std::deque<Index<Real>>& stages, int64_t begin, int64_t end,
        Runtime& runtime)
      : params_(params),
        runtime_(runtime),
        stages_(stages),
        depth_(params.stage_count),
        begin_(begin),
        rows_(end - begin),
        dim_(params.x.dim),
        is_alone_(rows_ == params.x.count),
        indices_(params.indices + begin * depth_),
        distances_(static_cast<Real*>(params.distances) + begin),
        residuals_(params.beam * rows_ * dim_),
        next_(residuals_.size()),
        greedy_(params.beam > 1 ? rows_ : 0) {}

  void run() {
    search_greedily();
    if (params_.beam > 1) search_beam();
    for (int64_t row = 0; row < rows_ && params_.quantized; ++row) decode(row);
  }

 private:
  // The residuals of the beam's best sums come first, then those of its second best, and so on.
  Real* at(const Array<Real>& array, int64_t slot, int64_t row) const {
    return &array[(slot * rows_ + row) * dim_];
  }

  void load(int64_t row, Real* to) const {
    kernel_.widen(params_.x.row(0, begin_ + row), params_.x.dtype, dim_, to);
  }

  // A missing code leaves NaN, so that every later stage misses too.
  void subtract(const Real* residual, int64_t stage, int64_t code, Real* to) const {
    if (code < 0) return std::fill(to, to + dim_, Real(NAN));
    kernel_.add_difference(nullptr, 1, residual, stages_[stage].code(code), dim_, to);
  }

  double distance(const Real* residual, int64_t stage, int64_t code) const {
    return code < 0 ? NAN : kernel_.reported_distance(residual, stages_[stage].code(code), dim_);
  }

  double defining(const Real* residual, int64_t stage, int64_t code) const {
    return code < 0 ? NAN : defining_distance(residual, stages_[stage].code(code), dim_);
  }

  template <class Radius, class Found>
  void search(int64_t stage, int64_t slot, int64_t k, Radius radius_of, Found found) {
    if (runtime_.interrupted()) throw Interrupted{};
    const Rows x = rows_of(at(residuals_, slot, 0), rows_, dim_);
    const Question question{params_.metric, int32_t(k)};
    if (is_alone_) return stages_[stage].assign(x, radius_of, found, question);
    stages_[stage].assign_range(x, 0, rows_, radius_of, found, question);
  }

  void search_greedily() {
    for (int64_t row = 0; row < rows_; ++row) load(row, at(residuals_, 0, row));
    for (int64_t stage = 0; stage < depth_; ++stage, std::swap(residuals_, next_)) {
      const auto found = [&](int64_t row, const Answer<Real>& answer) {
        const int64_t code = indices_[row * depth_ + stage] = answer.best.index;
        if (stage + 1 < depth_) return subtract(answer.row, stage, code, at(next_, 0, row));
        distances_[row] = Real(distance(answer.row, stage, code));
        if (params_.beam > 1) greedy_[row] = defining(answer.row, stage, code);
      };
      search(stage, 0, 1, [](int64_t) { return kNoLimit; }, found);
    }
  }

  // A partial sum's index is its parent's slot times K, plus its code. Each slot's search need only
  // beat the sums that the slots before it gave.
  void extend(int64_t stage, int64_t slots, Neighbour* sums, int64_t* counts) {
    const int64_t beam = params_.beam, codes = params_.stages[stage].codes.count;
    const int64_t k = lesser(beam, codes);
    std::fill_n(counts, rows_, 0);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const auto radius_of = [&](int64_t row) {
        return counts[row] == beam ? sums[2 * beam * row + beam - 1].high : kNoLimit;
      };
      search(stage, slot, k, radius_of, [&](int64_t row, const Answer<Real>& answer) {
        Neighbour* list = sums + 2 * beam * row;
        int64_t count = counts[row];
        const auto add = [&](const Neighbour& one) {
          list[count++] = {one, slot * codes + one.index};
        };
        if (answer.best.index >= 0) add(answer.best);
        std::for_each_n(answer.neighbours, answer.found, add);
        order_by_defining(list, count, beam, true, [&](const Neighbour& sum) {
          return defining(at(residuals_, sum.index / codes, row), stage, sum.index % codes);
        });
        counts[row] = lesser(count, beam);
      });
    }
  }

  void search_beam() {
    const int64_t beam = params_.beam;
    const Array<Neighbour> sums(rows_ * 2 * beam);
    const Array<int64_t> counts(rows_), history(rows_ * depth_ * beam);
    for (int64_t row = 0; row < rows_; ++row) load(row, at(residuals_, 0, row));

    for (int64_t stage = 0, slots = 1;; ++stage, std::swap(residuals_, next_)) {
      const int64_t codes = params_.stages[stage].codes.count;
      extend(stage, slots, sums.data(), counts.data());
      slots = lesser(beam, slots * codes);
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t slot = 0; slot < slots; ++slot) {
          const int64_t sum = slot < counts[row] ? sums[2 * beam * row + slot].index : -1;
          history[(row * depth_ + stage) * beam + slot] = sum;
          if (stage + 1 == depth_) break;
          subtract(at(residuals_, greater<int64_t>(sum, 0) / codes, row), stage,
                   sum < 0 ? -1 : sum % codes, at(next_, slot, row));
        }
      }
      if (stage + 1 == depth_) break;
    }
    for (int64_t row = 0; row < rows_; ++row) {
      if (counts[row] > 0) keep_if_better(row, sums[2 * beam * row], &history[row * depth_ * beam]);
    }
  }

  // A beam can lose the greedy path and end behind it.
  void keep_if_better(int64_t row, const Neighbour& best, const int64_t* history) {
    const int64_t codes = params_.stages[depth_ - 1].codes.count;
    const Real* parent = at(residuals_, best.index / codes, row);
    if (defining(parent, depth_ - 1, best.index % codes) >= greedy_[row]) return;
    distances_[row] = std::fmin(distances_[row], Real(best.distance));
    for (int64_t stage = depth_ - 1, slot = 0; stage >= 0; --stage) {
      const int64_t sum = history[stage * params_.beam + slot];
      indices_[row * depth_ + stage] = sum % params_.stages[stage].codes.count;
      slot = sum / params_.stages[stage].codes.count;
    }
  }

  void decode(int64_t row) {
    Real *residual = residuals_.data(), *next = next_.data();
    Real* total = static_cast<Real*>(params_.quantized) + (begin_ + row) * dim_;
    Real* distances = static_cast<Real*>(params_.stage_distances) + (begin_ + row) * depth_;
    load(row, residual);
    std::fill_n(total, dim_, Real(0));
    for (int64_t stage = 0; stage < depth_; ++stage, std::swap(residual, next)) {
      const int64_t code = indices_[row * depth_ + stage];
      distances[stage] = Real(distance(residual, stage, code));
      subtract(residual, stage, code, next);
      const Real* added = code < 0 ? next : stages_[stage].code(code);
      for (int64_t i = 0; i < dim_; ++i) total[i] += added[i];
    }
  }

  const Kernels<Real>& kernel_ = kernels<Real>();
  const ResidualParams& params_;
  Runtime& runtime_;
  std::deque<Index<Real>>& stages_;
  const int64_t depth_, begin_, rows_, dim_;
  const bool is_alone_;
  int64_t* const indices_;
  Real* const distances_;
  Array<Real> residuals_, next_;
  const Array<double> greedy_;  // the defining distance at which the greedy chain ends
};

template <class Real>
void solve(const ResidualParams& params, Runtime& runtime) {
  const int64_t rows = params.x.count;
  std::deque<Index<Real>> stages;
  bool is_packed = true;
  for (int64_t stage = 0; stage < params.stage_count; ++stage) {
    is_packed &=
        stages.emplace_back(params.stages[stage], 0, params.metric, rows, runtime).is_packed();
  }

  // Equal tasks, as many for each thread. Under two tiles a thread, they share the codes instead.
  const int64_t threads = runtime.threads();
  const int64_t row_bytes = params.beam * params.x.dim * int64_t(sizeof(Real));
  const int64_t most = round_up(kTaskBytes / row_bytes + 1, kBlockRows);
  int64_t size = ceil_div(rows, round_up(ceil_div(rows, most), threads));
  size = round_up(size, size > 4 * kBlockRows ? kBlockRows : 1);
  if (!is_packed || rows < 2 * kTileRows * threads) size = rows;
  for_each_range(runtime, rows, size, [&](int64_t begin, int64_t end) {
    Chain<Real>(params, stages, begin, end, runtime).run();
  });
}

}  // namespace

void residual_nearest(const ResidualParams& params, Runtime& runtime) {
  if (params.x.count == 0) return;
  with_working_type(params.real, params.real,
                    [&]<class Real>(Real) { solve<Real>(params, runtime); });
}

}  // namespace vqcore::cpu
