// Each row's k likeliest words. No word is likelier than its class, so rows open their classes
// from the likeliest down, and stop at the first that is behind their k-th word. They do so in
// rounds, so that all the rows that open a class in a round share one reading of its weights.
#include "cpu/runtime/ops.h"
#include "cpu/softmax/softmax.h"

namespace vqcore::cpu {
namespace {

// Rows searched together. This bounds the memory, at a few words for each row and class.
constexpr int64_t kSearchRows = 4096;

// The most classes a row opens in the first round, and the factor from one round to the next.
constexpr int64_t kFirstQuota = 2, kQuotaGrowth = 4;

template <class Real>
struct Candidate {
  Real log_prob;
  int64_t index;

  bool operator<(const Candidate& other) const {
    return ranks_before(log_prob, index, other.log_prob, other.index);
  }
};

template <class Real>
class WordSearch {
 public:
  WordSearch(const SoftmaxLayer& layer, const WordClasses& classes, int64_t k, Runtime& runtime)
      : layer_(layer),
        classes_(classes),
        k_(k),
        width_(std::ssize(classes.occupied())),
        runtime_(runtime),
        class_log_probs_(layer.hidden.count * width_),
        rows_(layer.hidden.count) {}

  void run(Real* log_probs, int64_t* words) {
    score_classes();
    for (int64_t quota = kFirstQuota; open_classes(quota);) quota *= kQuotaGrowth;
    for_each_range(runtime_, rows_.size(), task_size(50 * k_), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        std::vector<Candidate<Real>>& best = rows_[row].best;
        std::sort_heap(best.begin(), best.end());
        for (int64_t i = 0; i < k_; ++i) {
          log_probs[row * k_ + i] = best[i].log_prob;
          words[row * k_ + i] = best[i].index;
        }
      }
    });
  }

 private:
  struct Row {
    std::vector<Candidate<Real>> closed;   // classes, by their place among the occupied ones
    std::vector<Candidate<Real>> opening;  // those taken from `closed` for this round
    std::vector<Candidate<Real>> best;     // words: a heap of at most k, the last of them on top
    std::mutex mutex;                      // for `best`, which ends the same in any order
  };

  void score_classes() {
    std::vector<int64_t> all(rows_.size());
    std::iota(all.begin(), all.end(), 0);
    for_each_row_block(runtime_, {{all, {}}}, [&](int64_t, int64_t first) {
      const Indices block = block_at(all, first);
      compute_logits(layer_, kClassLevel, block, classes_.occupied(),
                     &class_log_probs_[first * width_], width_);
      for (int64_t row : block) {
        Real* values = &class_log_probs_[row * width_];
        const auto [peak, log_sum] = kernels<Real>().softmax.normalizer(values, width_);
        rows_[row].closed.resize(width_);
        for (int64_t place = 0; place < width_; ++place) {
          values[place] = values[place] - peak - log_sum;
          rows_[row].closed[place] = {values[place], place};
        }
      }
    });
  }

  void choose_classes(Row& row, int64_t quota) const {
    if (std::ssize(row.best) == k_) {
      const Real floor = row.best.front().log_prob;
      std::erase_if(row.closed, [=](const auto& closed) { return closed.log_prob < floor; });
    }
    const auto end = row.closed.begin() + lesser<int64_t>(quota, row.closed.size());
    std::partial_sort(row.closed.begin(), end, row.closed.end());
    row.opening.assign(row.closed.begin(), end);
    row.closed.erase(row.closed.begin(), end);
  }

  // One round. False if no row had a class left that could win.
  bool open_classes(int64_t quota) {
    for_each_range(runtime_, rows_.size(), task_size(4 * width_), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) choose_classes(rows_[row], quota);
    });
    std::vector<std::vector<int64_t>> visitors(width_);
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      for (const Candidate<Real>& opened : rows_[row].opening)
        visitors[opened.index].push_back(row);
    }
    std::vector<SoftmaxGroup> groups;
    for (int64_t place = 0; place < width_; ++place) {
      groups.push_back({visitors[place], classes_.words(classes_.occupied()[place])});
    }

    for_each_row_block(runtime_, groups, [&](int64_t place, int64_t first) {
      const Indices block = block_at(groups[place].rows, first), words = groups[place].outcomes;
      const Array<Real> logits(block.size() * words.size());
      compute_logits(layer_, kWordLevel, block, words, logits.data(), words.size());
      for (size_t i = 0; i < block.size(); ++i) {
        offer(rows_[block[i]], class_log_probs_[block[i] * width_ + place], words,
              &logits[i * words.size()]);
      }
    });
    return std::ranges::any_of(visitors, [](const auto& rows) { return !rows.empty(); });
  }

  void offer(Row& row, Real class_log_prob, Indices words, const Real* logits) const {
    const auto [peak, log_sum] = kernels<Real>().softmax.normalizer(logits, words.size());
    const std::lock_guard lock(row.mutex);
    for (size_t j = 0; j < words.size(); ++j) {
      const Candidate<Real> word{class_log_prob + (logits[j] - peak - log_sum), words[j]};
      if (std::ssize(row.best) == k_) {
        if (!(word < row.best.front())) continue;
        std::pop_heap(row.best.begin(), row.best.end());
        row.best.pop_back();
      }
      row.best.push_back(word);
      std::push_heap(row.best.begin(), row.best.end());
    }
  }

  const SoftmaxLayer& layer_;
  const WordClasses& classes_;
  int64_t k_, width_;
  Runtime& runtime_;
  Array<Real> class_log_probs_;  // (rows, occupied classes)
  std::vector<Row> rows_;
};

template <class Real>
void search(const TopWordsParams& params, Runtime& runtime) {
  const WordClasses classes(params.layer);
  const Rows& hidden = params.layer.hidden;
  for (int64_t first = 0; first < hidden.count; first += kSearchRows) {
    SoftmaxLayer part = params.layer;
    part.hidden.data = hidden.row(0, first);
    part.hidden.count = lesser(kSearchRows, hidden.count - first);
    WordSearch<Real>(part, classes, params.k, runtime)
        .run(static_cast<Real*>(params.log_probs) + first * params.k,
             params.words + first * params.k);
  }
}

}  // namespace

void top_words(const TopWordsParams& params, Runtime& runtime) {
  (params.layer.real == Dtype::kFloat64 ? search<double> : search<float>)(params, runtime);
}

}  // namespace vqcore::cpu
