// Puts a row's neighbours in their exact order: by defining distance, and then by index.
#include "cpu/neighbours.h"

#include <algorithm>
#include <queue>
#include <tuple>
#include <vector>

namespace vqcore::cpu {
namespace {

bool comes_first(const Neighbour& a, const Neighbour& b) {
  return a.low < b.low || (a.low == b.low && a.index < b.index);
}

}  // namespace

template <class Real>
void order_exactly(const Screen<Real>& screen, const Real* row, Neighbour* list, int64_t count,
                   int64_t k, bool is_nearly_sorted) {
  if (is_nearly_sorted) {
    for (Neighbour* next = list + 1; next < list + count; ++next) {
      for (Neighbour* at = next; at > list && at->low < at[-1].low; --at) std::swap(*at, at[-1]);
    }
  } else {
    std::sort(list, list + count, comes_first);
  }

  // Only within a run of overlapping intervals is the order in doubt.
  for (int64_t begin = 0, end; begin < lesser(count, k); begin = end) {
    double high = list[begin].high;
    for (end = begin + 1; end < count && list[end].low <= high; ++end) {
      high = greater(high, list[end].high);
    }
    if (end == begin + 1) continue;
    with_metric<Real>(screen.metric, [&]<class Metric>(TypeOf<Metric>) {
      for (Neighbour* each = list + begin; each < list + end; ++each) {
        if (each->low == each->high) continue;
        const InOrder<Real> pair{row, screen.codes[each->index], screen.codes.dim};
        each->low = each->high = Metric::distance(pair);
      }
    });
    std::sort(list + begin, list + end, comes_first);
  }
}

int64_t insert_copies(const int32_t* next_copy, Neighbour* list, int64_t count, int64_t k) {
  const auto has_copy = [&](const Neighbour& each) { return next_copy[each.index] >= 0; };
  if (std::none_of(list, list + count, has_copy)) return count;

  // Different codes that tie share a rank, and their copies interleave by index.
  using Entry = std::tuple<int64_t, int64_t, int64_t>;  // rank, index, place of the original
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> waiting;
  const std::vector<Neighbour> originals(list, list + count);
  for (int64_t place = 0, rank = 0; place < count; ++place) {
    rank += place > 0 && list[place].low > list[place - 1].high;
    waiting.emplace(rank, list[place].index, place);
  }
  for (count = 0; count < k && !waiting.empty(); ++count) {
    const auto [rank, index, place] = waiting.top();
    waiting.pop();
    list[count] = {originals[place], index};
    if (next_copy[index] >= 0) waiting.emplace(rank, next_copy[index], place);
  }
  return count;
}

template void order_exactly(const Screen<float>&, const float*, Neighbour*, int64_t, int64_t, bool);
template void order_exactly(const Screen<double>&, const double*, Neighbour*, int64_t, int64_t,
                            bool);

}  // namespace vqcore::cpu
