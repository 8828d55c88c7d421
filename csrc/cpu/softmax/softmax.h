// What the hierarchical softmax's loss and its search share: classes, blocks of rows, logits.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "common/softmax_params.h"
#include "cpu/k_means/groups.h"

namespace vqcore::cpu {

using Indices = std::span<const int64_t>;

// A multiple of every register tile, and few enough rows to stay in the second cache.
constexpr int64_t kSoftmaxBlock = 48;

// Empty past the end.
inline Indices block_at(Indices all, int64_t first, int64_t size = kSoftmaxBlock) {
  const Indices rest = all.subspan(lesser<int64_t>(first, all.size()));
  return rest.first(lesser<int64_t>(size, rest.size()));
}

inline Indices members_of(const Groups& groups, int64_t group) {
  return {groups.members(group), size_t(groups.size(group))};
}

inline void require_index(int64_t value, int64_t limit, const char* name, int64_t place) {
  if (value >= 0 && value < limit) return;
  throw InvalidArgument(std::string(name) + " must be from 0 to " + std::to_string(limit - 1) +
                        ", got " + std::to_string(value) + " at position " + std::to_string(place));
}

// The words of each class, and the classes that have any.
class WordClasses {
 public:
  explicit WordClasses(const SoftmaxLayer& layer)
      : words_(layer.weight[kWordLevel].count, layer.weight[kClassLevel].count, [&](int64_t word) {
          const int64_t number = layer.word_class[word], limit = layer.weight[kClassLevel].count;
          if (uint64_t(number) >= uint64_t(limit)) require_index(number, limit, "word_class", word);
          return number;
        }) {
    for (int64_t number = 0; number < layer.weight[kClassLevel].count; ++number) {
      (words_.size(number) ? occupied_ : empty_).push_back(number);
    }
  }

  Indices words(int64_t number) const { return members_of(words_, number); }
  Indices occupied() const { return occupied_; }
  Indices empty() const { return empty_; }

 private:
  Groups words_;
  std::vector<int64_t> occupied_, empty_;
};

// Rows that have a softmax over the same outcomes.
struct SoftmaxGroup {
  Indices rows, outcomes;
};

// Calls task(group, first row) for each block of each group's rows. Blocks of rows, and not whole
// classes, keep the threads balanced when a few classes have most of the targets.
template <class Task>
void for_each_row_block(Runtime& runtime, const std::vector<SoftmaxGroup>& groups, Task task) {
  std::vector<std::pair<int64_t, int64_t>> blocks;
  for (int64_t group = 0; group < std::ssize(groups); ++group) {
    for (int64_t first = 0; first < std::ssize(groups[group].rows); first += kSoftmaxBlock) {
      blocks.emplace_back(group, first);
    }
  }
  for_each_task(runtime, blocks.size(),
                [&](int64_t i) { task(blocks[i].first, blocks[i].second); });
}

// Lists up to a block of a matrix's rows, as Real. Each list lasts until the next.
template <class Real>
class BlockReader {
 public:
  explicit BlockReader(const Rows& rows) : read_(rows, kSoftmaxBlock) {}

  RowList<Real> operator()(Indices block) {
    for (size_t i = 0; i < block.size(); ++i) rows_[i] = read_(block[i], i);
    return {rows_, std::ssize(block)};
  }

 private:
  RowReader<Real> read_;
  const Real* rows_[kSoftmaxBlock];
};

// Up to a block of a matrix's rows, as a Lookahead that lasts as long as this does.
class RowsAhead {
 public:
  RowsAhead(const Rows& matrix, Indices block)
      : ahead_{rows_, std::ssize(block), matrix.dim * element_size(matrix.dtype)} {
    for (size_t i = 0; i < block.size(); ++i) rows_[i] = matrix.row(0, block[i]);
  }
  RowsAhead(const RowsAhead&) = delete;

  operator const Lookahead&() const { return ahead_; }

 private:
  const void* rows_[kSoftmaxBlock];
  Lookahead ahead_;
};

// The class level's weights are in the cache already.
inline RowsAhead weights_ahead(const SoftmaxLayer& layer, Level level, Indices outcomes) {
  return {layer.weight[level], level == kWordLevel ? outcomes : Indices{}};
}

// out[i * stride + j] is the logit of outcomes[j] for rows[i], of at most a block.
template <class Real>
void compute_logits(const SoftmaxLayer& layer, Level level, Indices rows, Indices outcomes,
                    Real* out, int64_t stride) {
  if (outcomes.empty()) return;
  BlockReader<Real> read_hidden(layer.hidden), read_weights(layer.weight[level]);
  const RowList<Real> hidden = read_hidden(rows);
  const Real* bias = static_cast<const Real*>(layer.bias[level]);
  // The kernel reads a register tile of weights at a time. Converting them reads the whole block.
  const int64_t lead = layer.weight[level].dtype == kDtypeOf<Real> ? 6 : kSoftmaxBlock;
  for (int64_t first = 0; first < std::ssize(outcomes); first += kSoftmaxBlock) {
    const Indices block = block_at(outcomes, first);
    const RowsAhead ahead = weights_ahead(layer, level, block_at(outcomes, first + lead));
    kernels<Real>().softmax.dot_products(hidden, read_weights(block), layer.hidden.dim, out + first,
                                         stride, ahead);
    if (!bias) continue;
    Real biases[kSoftmaxBlock];
    for (size_t j = 0; j < block.size(); ++j) biases[j] = bias[block[j]];
    for (size_t i = 0; i < rows.size(); ++i) {
      for (size_t j = 0; j < block.size(); ++j) out[i * stride + first + j] += biases[j];
    }
  }
}

}  // namespace vqcore::cpu
