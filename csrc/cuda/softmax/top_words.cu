// Each row's k likeliest words. No word is likelier than its class, so a row opens its likeliest
// classes first, and then every other that is not behind its k-th word. In each of the two rounds,
// the rows that open a class share its products.
#include "cuda/runtime/ops.h"
#include "cuda/softmax/softmax.h"

namespace vqcore::cuda {
namespace {

// Rows are searched in slabs, whose scratch stays under this unless one row needs more.
constexpr int64_t kSlabBytesPerMultiprocessor = 1 << 20;

enum Round : int { kFirstRound, kSecondRound, kRounds };

// A word or a class, or none if the index is -1.
template <class Real>
struct Choice {
  Real log_prob;
  int64_t index;

  VQ_DEVICE bool beats(const Choice& other) const {
    return index >= 0 &&
           (other.index < 0 || ranks_before(log_prob, index, other.log_prob, other.index));
  }

  static VQ_DEVICE Choice none() { return {0, -1}; }
};

// The best of the choices that kLanes neighbouring lanes hold.
template <int kLanes, class Real>
VQ_DEVICE Choice<Real> best_of_lanes(Choice<Real> best, unsigned lanes) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    const Choice<Real> other{__shfl_xor_sync(lanes, best.log_prob, step),
                             __shfl_xor_sync(lanes, best.index, step)};
    if (other.beats(best)) best = other;
  }
  return best;
}

// The warp's best of choice_at(0 .. count - 1) among those behind `last`, which may be none.
template <class Real, class ChoiceAt>
VQ_DEVICE Choice<Real> best_behind(const Choice<Real>& last, int64_t count, ChoiceAt choice_at) {
  Choice<Real> best = Choice<Real>::none();
  for (int64_t i = lane(); i < count; i += kWarp) {
    const Choice<Real> choice = choice_at(i);
    if (choice.beats(best) && (last.index < 0 || last.beats(choice))) best = choice;
  }
  return best_of_lanes<kWarp>(best, kWholeWarp);
}

// One slab of n rows.
template <class Real>
struct WordSearch {
  SoftmaxLayer layer;
  SoftmaxGroups groups;
  int64_t k;
  int* visits;            // (kRounds, G) how many rows open each class
  int* visitors;          // (G, n) those rows, in an order that does not reach the result
  Real* class_log_probs;  // (n, G)
  Real* word_log_probs;   // (n, V) in sorted order; set only for the classes that a row opened
  Choice<Real>* leaders;  // (n, G) each open class's best word
  Choice<Real>* heads;    // (n, G) its best word that has not been taken yet

  VQ_DEVICE int64_t rows() const { return layer.hidden.count; }

  VQ_DEVICE void open(Round round, int64_t row, int64_t number) const {
    visitors[number * rows() + atomicAdd(&visits[round * groups.classes + number], 1)] = int(row);
  }

  // Calls take(i, word) for the k best words of the row's open classes, by merging the classes.
  // The whole warp calls it. Returns the k-th, which is none if there are too few.
  template <class Take>
  VQ_DEVICE Choice<Real> merge(int64_t row, Take take) const {
    // A class's head is touched only by the lane with its number modulo 32.
    Choice<Real>* own_heads = heads + row * groups.classes;
    for (int64_t number = lane(); number < groups.classes; number += kWarp) {
      own_heads[number] = leaders[row * groups.classes + number];
    }
    for (int64_t i = 0;; ++i) {
      const Choice<Real> word = best_behind(Choice<Real>::none(), groups.classes,
                                            [&](int64_t number) { return own_heads[number]; });
      take(i, word);
      if (word.index < 0 || i + 1 == k) return word;
      const int64_t number = groups.labels[word.index];
      const Span words = groups.members(number);
      const Real* log_probs = word_log_probs + row * groups.words + words.first;
      const Choice<Real> next = best_behind(word, words.size, [&](int64_t place) {
        return Choice<Real>{log_probs[place], groups.outcome(words, place)};
      });
      if (lane() == number % kWarp) own_heads[number] = next;
    }
  }
};

// A block finds the log-probabilities of one softmax for a tile of rows: of the classes if
// `visits` is null, and else of one class's words, for the rows that opened it.
template <class Element, class Real = RealOf<Element>>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    score_kernel(WordSearch<Real> search, const int* visits) {
  using Shared = RowTileShared<Element>;
  Shared& shared = shared_memory<Shared>();
  const SoftmaxGroups& groups = search.groups;
  const int64_t tiles = ceil_div(search.rows(), Shared::kRows), number = blockIdx.x / tiles;
  const int64_t start = blockIdx.x % tiles * Shared::kRows;
  const int64_t remaining = (visits ? visits[number] : search.rows()) - start;
  if (remaining <= 0) return;
  const int count = int(lesser<int64_t>(remaining, Shared::kRows));
  if (threadIdx.x < Shared::kRows) {
    const int64_t place = start + threadIdx.x;
    shared.rows[threadIdx.x] = int(threadIdx.x) >= count ? -1
                               : visits ? search.visitors[number * search.rows() + place]
                                        : place;
  }
  __syncthreads();

  const Span outcomes = groups.outcomes(visits ? kWordLevel : kClassLevel, number);
  const bool has_row = team_in_block() < count;
  const int64_t row = has_row ? shared.rows[team_in_block()] : 0;
  Real* scores = visits ? search.word_log_probs + row * groups.words + outcomes.first
                        : search.class_log_probs + row * groups.classes;
  RunningSoftmax<Real> softmax;
  for (int64_t first = 0; first < outcomes.size; first += Shared::kColumns) {
    const Span columns = outcomes.part(first, Shared::kColumns);
    shared.tile.compute(
        search.layer, groups, [&](int i) { return shared.rows[i]; }, count, columns);
    if (!has_row) continue;
    const Real* logits = shared.tile.logits.at[team_in_block()];
    softmax.take(logits, int(columns.size));
    for (int i = member(); i < columns.size; i += kTeam) scores[first + i] = logits[i];
  }
  if (!has_row) return;

  // Each thread reads back only what it wrote.
  const Normalizer<Real> normalizer = softmax.finish();
  const Real of_class = visits ? search.class_log_probs[row * groups.classes + number] : 0;
  Choice<Real> best = Choice<Real>::none();
  for (int64_t i = member(); i < outcomes.size; i += kTeam) {
    const Choice<Real> choice{of_class + normalizer.log_prob(scores[i]), i};
    scores[i] = choice.log_prob;
    if (choice.beats(best)) best = choice;
  }
  best = best_of_lanes<kTeam>(best, team_lanes());
  if (visits && member() == 0) {
    search.leaders[row * groups.classes + number] = {best.log_prob,
                                                     groups.outcome(outcomes, best.index)};
  }
}

// This and the next two take one warp a row. It opens two classes, or more if they lack k words.
template <class Real>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    open_likeliest_kernel(WordSearch<Real> search) {
  const SoftmaxGroups& groups = search.groups;
  const int64_t row = warp_in_grid(), first = row * groups.classes;
  if (row >= search.rows()) return;
  for (int64_t number = lane(); number < groups.classes; number += kWarp) {
    search.leaders[first + number] = Choice<Real>::none();
  }
  Choice<Real> last = Choice<Real>::none();
  for (int64_t opened = 0, words = 0; opened < 2 || words < search.k; ++opened) {
    last = best_behind(last, groups.classes, [&](int64_t number) {
      return Choice<Real>{search.class_log_probs[first + number],
                          groups.members(number).size ? number : -1};
    });
    if (last.index < 0) return;
    if (lane() == 0) search.open(kFirstRound, row, last.index);
    words += groups.members(last.index).size;
  }
}

template <class Real>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    open_contenders_kernel(WordSearch<Real> search) {
  const SoftmaxGroups& groups = search.groups;
  const int64_t row = warp_in_grid(), first = row * groups.classes;
  if (row >= search.rows()) return;
  const Real floor = search.merge(row, [](int64_t, const Choice<Real>&) {}).log_prob;
  for (int64_t number = lane(); number < groups.classes; number += kWarp) {
    const bool is_closed = search.leaders[first + number].index < 0 && groups.members(number).size;
    if (is_closed && !(search.class_log_probs[first + number] < floor)) {
      search.open(kSecondRound, row, number);
    }
  }
}

template <class Real>
__global__ void __launch_bounds__(kBlock, kSoftmaxBlocks)
    write_words_kernel(WordSearch<Real> search, Real* log_probs, int64_t* words) {
  const int64_t row = warp_in_grid();
  if (row >= search.rows()) return;
  search.merge(row, [&](int64_t i, const Choice<Real>& word) {
    if (lane() > 0) return;
    log_probs[row * search.k + i] = word.log_prob;
    words[row * search.k + i] = word.index;
  });
}

template <class Element>
void search_slabs(const TopWordsParams& params, const SoftmaxGroups& groups, Runtime& runtime) {
  using Real = RealOf<Element>;
  using Shared = RowTileShared<Element>;
  const Rows& hidden = params.layer.hidden;
  const int64_t classes = groups.classes;
  const int64_t row_bytes = groups.words * sizeof(Real) +
                            classes * (sizeof(int) + sizeof(Real) + 2 * sizeof(Choice<Real>));
  const int64_t budget = kSlabBytesPerMultiprocessor * current_device().multiprocessors;
  const int64_t slab = lesser(hidden.count, greater<int64_t>(1, budget / row_bytes));
  WordSearch<Real> search{};
  search.layer = params.layer;
  search.groups = groups;
  search.k = params.k;
  const Workspace workspace = allocate(
      runtime, array(search.visits, kRounds * classes), array(search.visitors, classes * slab),
      array(search.class_log_probs, slab * classes),
      array(search.word_log_probs, slab * groups.words), array(search.leaders, slab * classes),
      array(search.heads, slab * classes));

  void* stream = runtime.stream();
  for (int64_t first = 0; first < hidden.count; first += slab) {
    const int64_t rows = lesser(slab, hidden.count - first), blocks = ceil_div(rows, kBlockWarps);
    search.layer.hidden.data = hidden.row(0, first);
    search.layer.hidden.count = rows;
    const auto score = [&](int64_t softmaxes, const int* visits) {
      launch(score_kernel<Element>, softmaxes * ceil_div(rows, Shared::kRows), kBlock,
             sizeof(Shared), stream, search, visits);
    };
    fill_bytes(search.visits, 0, kRounds * classes * sizeof(int), stream);
    score(1, nullptr);
    launch(open_likeliest_kernel<Real>, blocks, kBlock, 0, stream, search);
    score(classes, search.visits + kFirstRound * classes);
    launch(open_contenders_kernel<Real>, blocks, kBlock, 0, stream, search);
    score(classes, search.visits + kSecondRound * classes);
    launch(write_words_kernel<Real>, blocks, kBlock, 0, stream, search,
           static_cast<Real*>(params.log_probs) + first * params.k,
           params.words + first * params.k);
  }
}

}  // namespace

void top_words(const TopWordsParams& params, Runtime& runtime) {
  const SoftmaxSort sort(params.layer, nullptr, runtime);
  with_product_type(params.layer, [&](auto element) {
    search_slabs<decltype(element)>(params, sort.groups(), runtime);
  });
}

}  // namespace vqcore::cuda
