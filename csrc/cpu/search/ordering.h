// Orders neighbours by their defining distances, computing as few of those as it can.
#pragma once

#include <algorithm>

#include "cpu/search/neighbours.h"

namespace vqcore::cpu {

// Moves the k nearest to the front, in order, with ties to the lowest index. `define` gives a
// neighbour's defining distance, and those that needed it are left with intervals of one point.
// The budget is that of order_exactly.
template <class Define>
int64_t order_by_defining(Neighbour* list, int64_t count, int64_t k, bool is_nearly_sorted,
                          Define define, int64_t budget = INT64_MAX) {
  const auto comes_first = [](const Neighbour& a, const Neighbour& b) {
    return a.low < b.low || (a.low == b.low && a.index < b.index);
  };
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
    budget -= std::count_if(list + begin, list + end,
                            [](const Neighbour& each) { return each.low != each.high; });
    if (budget < 0) return -1;
    for (Neighbour* each = list + begin; each < list + end; ++each) {
      if (each->low != each->high) each->low = each->high = define(*each);
    }
    std::sort(list + begin, list + end, comes_first);
  }
  return budget;
}

}  // namespace vqcore::cpu
