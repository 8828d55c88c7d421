// The words of each class and the rows whose target is in it, from one counting sort. Cluster c
// holds class c's words, cluster G + c its rows, and cluster 2G the rows that are ignored.
#pragma once

#include "common/softmax_params.h"
#include "cuda/k_means/clusters.h"

namespace vqcore::cuda {

// The rows or the outcomes of one softmax, in increasing order: a range of the sorted members at
// the word level, and of all rows or all classes at the class level.
struct Span {
  Level level;
  int64_t first, size;

  VQ_DEVICE Span part(int64_t start, int64_t most) const {
    return {level, first + start, greater<int64_t>(0, lesser(size - start, most))};
  }
};

struct SoftmaxGroups {
  Clusters sorted;        // of V words followed by N rows
  const int64_t* labels;  // (V + N) their clusters
  int64_t classes, words;

  VQ_DEVICE int64_t ignored_cluster() const { return 2 * classes; }
  VQ_DEVICE int64_t all_rows() const { return sorted.count - words; }
  VQ_DEVICE int64_t kept_rows() const {
    return all_rows() - sorted.clusters[ignored_cluster()].size;
  }

  VQ_DEVICE Span members(int64_t cluster) const {
    return {kWordLevel, sorted.clusters[cluster].first_member, sorted.clusters[cluster].size};
  }

  // Those of a class's rows. The ignored rows are class G, and have none.
  VQ_DEVICE Span outcomes(Level level, int64_t number) const {
    if (number == classes) return {level, 0, 0};
    return level == kClassLevel ? Span{level, 0, classes} : members(number);
  }

  // -1 past the end, and for a class with no words.
  VQ_DEVICE int64_t outcome(const Span& span, int64_t i) const {
    if (i >= span.size) return -1;
    if (span.level == kWordLevel) return sorted.members[span.first + i];
    return sorted.clusters[span.first + i].size ? span.first + i : -1;
  }

  // -1 past the end, and for an ignored row among all rows.
  VQ_DEVICE int64_t row(const Span& span, int64_t i) const {
    if (i >= span.size) return -1;
    if (span.level == kWordLevel) return sorted.members[span.first + i] - words;
    return labels[words + span.first + i] == ignored_cluster() ? -1 : span.first + i;
  }

  // Where a word's class is among the classes, or the word among its class's words.
  VQ_DEVICE int64_t place(Level level, int64_t word) const {
    return level == kClassLevel ? labels[word] : sorted.rank(labels[word], word, word);
  }

  // Work is dealt by tiles of `side` members, so a large cluster gets many blocks. The host knows
  // only a bound on their number.
  struct Tile {
    int64_t cluster, start;  // -1 past the last tile; `start` may be past the cluster's end
  };

  VQ_INLINE int64_t max_tiles(int side) const { return sorted.max_runs() * (kRunLength / side); }

  VQ_DEVICE Tile tile(int64_t index, int side) const {
    const int64_t run = index / (kRunLength / side);
    if (Counter(run) >= sorted.cursors[1]) return {-1, 0};
    const int64_t cluster = sorted.run_clusters[run];
    return {cluster, index * side - sorted.clusters[cluster].first_run * kRunLength};
  }

  // Empty unless it is a tile of rows.
  VQ_DEVICE Span rows_of(const Tile& tile, int side) const {
    return tile.cluster < classes ? Span{} : members(tile.cluster).part(tile.start, side);
  }
};

// Owns what the groups point to. A class or target that is out of range is a device assert.
class SoftmaxSort {
 public:
  // Without `targets` it sorts the words alone.
  SoftmaxSort(const SoftmaxLayer& layer, const SoftmaxTargets* targets, Runtime& runtime);

  const SoftmaxGroups& groups() const { return groups_; }

 private:
  ClusterSummer sorter_;
  Workspace labels_;
  SoftmaxGroups groups_;
};

}  // namespace vqcore::cuda
