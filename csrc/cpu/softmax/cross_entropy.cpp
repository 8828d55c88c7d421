// The hierarchical softmax's loss: rows are sorted by class, and each block of a class's rows is
// one small matrix product with the softmax done while it is in the cache.
#include "cpu/runtime/ops.h"
#include "cpu/runtime/pages.h"
#include "cpu/softmax/softmax.h"

namespace vqcore::cpu {
namespace {

// The groups of both levels. Ignored rows are in none.
class Batch {
 public:
  Batch(const SoftmaxLayer& layer, const SoftmaxTargets& targets)
      : word_class_(layer.word_class),
        targets_(targets.words),
        classes_(layer),
        rows_(layer.hidden.count, layer.weight[kClassLevel].count, [&](int64_t row) -> int64_t {
          if (targets.words[row] == targets.ignore_index) return -1;
          require_index(targets.words[row], layer.weight[kWordLevel].count, "target", row);
          return layer.word_class[targets.words[row]];
        }) {
    for (int64_t row = 0; row < layer.hidden.count; ++row) {
      (targets.words[row] == targets.ignore_index ? ignored_ : kept_).push_back(row);
    }
    groups_[kClassLevel] = {{kept_, classes_.occupied()}, {{}, classes_.empty()}};
    for (int64_t number : classes_.occupied()) {
      groups_[kWordLevel].push_back({members_of(rows_, number), classes_.words(number)});
    }
  }

  const std::vector<SoftmaxGroup>& groups(Level level) const { return groups_[level]; }
  Indices kept() const { return kept_; }
  Indices ignored() const { return ignored_; }

  // Where a row's own class or word is among its outcomes.
  int64_t answer(Level level, int64_t row, Indices outcomes) const {
    const int64_t outcome = level == kWordLevel ? targets_[row] : word_class_[targets_[row]];
    return std::lower_bound(outcomes.begin(), outcomes.end(), outcome) - outcomes.begin();
  }

 private:
  const int64_t *word_class_, *targets_;
  WordClasses classes_;
  Groups rows_;
  std::vector<int64_t> kept_, ignored_;
  std::vector<SoftmaxGroup> groups_[kLevels];
};

// Adds one level's part to each kept row's loss.
template <class Real>
void add_losses(const CrossEntropyParams& params, const Batch& batch, Level level, Real* losses,
                Runtime& runtime) {
  const SavedLogits& saved = params.saved[level];
  for (int64_t row : batch.ignored()) std::fill(saved.row<Real>(row), saved.row<Real>(row + 1), 0);
  for_each_row_block(runtime, batch.groups(level), [&](int64_t group, int64_t first) {
    const Indices rows = block_at(batch.groups(level)[group].rows, first);
    const Indices outcomes = batch.groups(level)[group].outcomes;
    const int64_t width = std::ssize(outcomes);
    const Array<Real> block(std::ssize(rows) * width);
    compute_logits(params.layer, level, rows, outcomes, block.data(), width);

    const Real* logits = block.data();
    for (int64_t row : rows) {
      const auto [peak, log_sum] = kernels<Real>().softmax.normalizer(logits, width);
      losses[row] += log_sum - (logits[batch.answer(level, row, outcomes)] - peak);
      Real* out = saved.row<Real>(row);
      out[saved.kPeak] = peak;
      out[saved.kLogSum] = log_sum;
      out = std::copy_n(logits, lesser(width, saved.logits), out + saved.kFirstLogit);
      std::fill(out, saved.row<Real>(row + 1), 0);
      logits += width;
    }
  });
}

template <class Real>
void forward(const CrossEntropyParams& params, Runtime& runtime) {
  const Batch batch(params.layer, params.targets);
  std::vector<Real> losses(params.layer.hidden.count);
  for (Level level : {kClassLevel, kWordLevel}) {
    add_losses(params, batch, level, losses.data(), runtime);
  }
  Real* loss = static_cast<Real*>(params.loss);
  if (params.targets.reduction == Reduction::kNone) {
    std::copy(losses.begin(), losses.end(), loss);
    return;
  }
  const double sum = std::accumulate(losses.begin(), losses.end(), 0.0);
  *loss = Real(params.targets.reduction == Reduction::kSum ? sum : sum / batch.kept().size());
}

// One level's backward. Each element of a gradient is summed by one task, in a fixed order.
template <class Real>
class LevelBackward {
 public:
  LevelBackward(const CrossEntropyBackwardParams& params, const Batch& batch, Level level)
      : params_(params), batch_(batch), level_(level), groups_(batch.groups(level)) {
    int64_t size = 0;
    for (const SoftmaxGroup& group : groups_) {
      starts_.push_back(size);
      size += group.rows.size() * group.outcomes.size();
    }
    grad_logits_ = Array<Real>(size);
  }

  // The class level sets the kept rows of grad_hidden, if there is one, and the word level adds.
  void run(Real* grad_hidden, Runtime& runtime) const {
    for_each_row_block(runtime, groups_, [&](int64_t group, int64_t first) {
      const SoftmaxGroup block{block_at(groups_[group].rows, first), groups_[group].outcomes};
      Real* grads = grad_logits_.data() + starts_[group] + first * block.outcomes.size();
      differentiate_softmax(block, grads);
      if (grad_hidden) send_to_hidden(block, grads, grad_hidden);
    });

    if (void* grad_weight = params_.grad_weight[level_])
      prefer_huge_pages(grad_weight, weight_bytes());
    std::vector<std::pair<int64_t, int64_t>> blocks;
    for (int64_t group = 0; group < std::ssize(groups_); ++group) {
      if (level_ == kWordLevel && params_.word_places && groups_[group].rows.empty()) continue;
      for (int64_t first = 0; first < std::ssize(groups_[group].outcomes); first += kSoftmaxBlock) {
        blocks.emplace_back(group, first);
      }
    }
    for_each_task(runtime, blocks.size(), [&](int64_t i) {
      const auto [group, first] = blocks[i];
      const SoftmaxGroup block{groups_[group].rows, block_at(groups_[group].outcomes, first)};
      const Coefficients<Real> grads{grad_logits_.data() + starts_[group] + first, 1,
                                     std::ssize(groups_[group].outcomes)};
      send_to_bias(block, grads);
      if (params_.grad_weight[level_]) send_to_weight(block, grads);
    });
  }

 private:
  int64_t weight_bytes() const {
    const Rows& weight = params_.layer.weight[level_];
    return weight.count * weight.dim * element_size(weight.dtype);
  }

  bool can_stream() const {
    const uintptr_t row_bytes = params_.layer.hidden.dim * sizeof(Real);
    return weight_bytes() >= kLargeArrayBytes &&
           (uintptr_t(params_.grad_weight[level_]) | row_bytes) % 64 == 0;
  }

  Real upstream(int64_t row) const {
    const Reduction reduction = params_.targets.reduction;
    const Real* grad_loss = static_cast<const Real*>(params_.grad_loss);
    if (reduction == Reduction::kNone) return grad_loss[row];
    return reduction == Reduction::kSum ? *grad_loss : *grad_loss / Real(batch_.kept().size());
  }

  // grads (rows, outcomes) = upstream * (probability - [is the answer])
  void differentiate_softmax(const SoftmaxGroup& block, Real* grads) const {
    const SavedLogits& saved = params_.saved[level_];
    const int64_t width = std::ssize(block.outcomes), known = lesser(width, saved.logits);
    compute_logits(params_.layer, level_, block.rows, block.outcomes.subspan(known), grads + known,
                   width);
    for (int64_t row : block.rows) {
      const Real* from = saved.row<Real>(row);
      std::copy_n(from + saved.kFirstLogit, known, grads);
      kernels<Real>().softmax.to_probabilities(
          grads, width, {from[saved.kPeak], from[saved.kLogSum]}, upstream(row));
      grads[batch_.answer(level_, row, block.outcomes)] -= upstream(row);
      grads += width;
    }
  }

  void send_to_hidden(const SoftmaxGroup& block, const Real* grads, Real* grad_hidden) const {
    const int64_t dim = params_.layer.hidden.dim, width = std::ssize(block.outcomes);
    Real* out[kSoftmaxBlock];
    for (size_t i = 0; i < block.rows.size(); ++i) out[i] = grad_hidden + block.rows[i] * dim;
    BlockReader<Real> read(params_.layer.weight[level_]);
    // Few rows wait on memory, and only the first step's weights are not fetched ahead.
    const int64_t step = block.rows.size() <= 12 ? 12 : kSoftmaxBlock;
    for (int64_t first = 0; first < width; first += step) {
      kernels<Real>().softmax.weighted_sums(
          {grads + first, width, 1}, read(block_at(block.outcomes, first, step)), dim, out,
          block.rows.size(), level_ == kWordLevel || first > 0 ? Output::kAdd : Output::kSet,
          weights_ahead(params_.layer, level_, block_at(block.outcomes, first + step, step)));
    }
  }

  // Here and below, `grads` is (outcomes, rows).
  void send_to_bias(const SoftmaxGroup& block, Coefficients<Real> grads) const {
    double sums[kSoftmaxBlock] = {};
    for (size_t i = 0; i < block.rows.size(); ++i) {
      const Real* row = grads.data + i * grads.column_stride;
      for (size_t j = 0; j < block.outcomes.size(); ++j) sums[j] += row[j];
    }
    Real* grad_bias = static_cast<Real*>(params_.grad_bias[level_]);
    for (size_t j = 0; j < block.outcomes.size(); ++j) {
      grad_bias[params_.place_of(level_, block.outcomes[j])] = Real(sums[j]);
    }
  }

  void send_to_weight(const SoftmaxGroup& block, Coefficients<Real> grads) const {
    const Rows& weight = params_.layer.weight[level_];
    const int64_t count = std::ssize(block.outcomes);
    const auto destination = [&](int64_t j) {
      return output_row(params_.grad_weight[level_], weight.dtype, weight.dim,
                        params_.place_of(level_, block.outcomes[j]));
    };
    const bool in_place = weight.dtype == kDtypeOf<Real>;
    const Array<Real> unrounded(in_place ? 0 : count * weight.dim);
    Real* out[kSoftmaxBlock];
    for (int64_t j = 0; j < count; ++j) {
      out[j] = in_place ? static_cast<Real*>(destination(j)) : &unrounded[j * weight.dim];
    }

    const int64_t rows = std::ssize(block.rows);
    Output output =
        in_place && rows <= kSoftmaxBlock && can_stream() ? Output::kStream : Output::kSet;
    BlockReader<Real> read(params_.layer.hidden);
    for (int64_t first = 0; first == 0 || first < rows; first += kSoftmaxBlock) {
      kernels<Real>().softmax.weighted_sums(
          {grads.data + first * grads.column_stride, 1, grads.column_stride},
          read(block_at(block.rows, first)), weight.dim, out, count, output,
          RowsAhead(params_.layer.hidden, block_at(block.rows, first + kSoftmaxBlock)));
      output = Output::kAdd;
    }
    if (in_place) return;
    for (int64_t j = 0; j < count; ++j) {
      kernels<Real>().store(out[j], weight.dim, weight.dtype, destination(j));
    }
  }

  const CrossEntropyBackwardParams& params_;
  const Batch& batch_;
  Level level_;
  const std::vector<SoftmaxGroup>& groups_;
  Array<Real> grad_logits_;  // (rows, outcomes) for each group, from its start
  std::vector<int64_t> starts_;
};

template <class Real>
void backward(const CrossEntropyBackwardParams& params, Runtime& runtime) {
  const Batch batch(params.layer, params.targets);
  const Rows& hidden = params.layer.hidden;
  const bool rounds = params.grad_hidden && hidden.dtype != kDtypeOf<Real>;
  const Array<Real> unrounded(rounds ? hidden.count * hidden.dim : 0);
  Real* grad_hidden = rounds ? unrounded.data() : static_cast<Real*>(params.grad_hidden);
  if (grad_hidden) {
    for (int64_t row : batch.ignored()) std::fill_n(grad_hidden + row * hidden.dim, hidden.dim, 0);
  }
  for (Level level : {kClassLevel, kWordLevel}) {
    LevelBackward<Real>(params, batch, level).run(grad_hidden, runtime);
  }
  for_each_range(runtime, unrounded.size(), task_size(1), [&](int64_t begin, int64_t end) {
    kernels<Real>().store(grad_hidden + begin, end - begin, hidden.dtype,
                          output_row(params.grad_hidden, hidden.dtype, 1, begin));
  });
}

}  // namespace

void cross_entropy(const CrossEntropyParams& params, Runtime& runtime) {
  (params.layer.real == Dtype::kFloat64 ? forward<double> : forward<float>)(params, runtime);
}

void cross_entropy_backward(const CrossEntropyBackwardParams& params, Runtime& runtime) {
  (params.layer.real == Dtype::kFloat64 ? backward<double> : backward<float>)(params, runtime);
}

}  // namespace vqcore::cpu
