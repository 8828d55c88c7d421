#include "cpu/search/collect.h"

#include <algorithm>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"

namespace vqcore::cpu {
namespace {

template <class Real>
bool collect_range(const Screen<Real>& screen, int64_t begin, int64_t end, Query<Real>* queries,
                   int count, Wanted wanted, int64_t budget, Upcoming upcoming) {
  const Collectors<Real>& collectors = kernels<Real>().collectors;
  const auto search = wanted.k > 1       ? collectors.best_k[int(screen.metric)]
                      : wanted.runner_up ? collectors.best_and_runner_up
                                         : collectors.best[int(screen.metric)];
  const Sweep<Real> sweep{screen, begin, end, count, upcoming, screen_scratch(screen.codes.dim)};
  const Array<char> memory(wanted.k > 1 ? candidate_bytes(sweep, wanted.k) : 0);
  return search(sweep, {queries, wanted.k, budget, memory.data()});
}

// `found` has each part's answer, `stride` apart. Their lists lie side by side in `list`.
template <class Real>
void merge_parts(const Screen<Real>& screen, const Query<Real>* found, int64_t parts, int stride,
                 int64_t k, Neighbour* list, Query<Real>& query) {
  int64_t length = 0;
  for (int64_t part = 0; part < parts; ++part) {
    const Query<Real>& own = found[part * stride];
    if (own.best.index >= 0) list[length++] = own.best;
    for (int64_t i = 0; i < own.found; ++i) list[length++] = own.neighbours[i];
  }
  order_exactly(screen, query.row, list, length, k, false);
  if (k > 1) {
    query.found = lesser(length, k);
    std::copy_n(list, query.found, query.neighbours);
    return;
  }
  for (int64_t part = 0; part < parts && length > 0; ++part) {
    if (found[part * stride].best.index == list->index) query = found[part * stride];
  }
}

}  // namespace

template <class Real>
bool collect(const Screen<Real>& screen, Query<Real>* queries, int count, Wanted wanted,
             int64_t budget, Upcoming upcoming, Runtime& runtime) {
  const int64_t codes = screen.codes.count, k = wanted.k;
  if (wanted.parts == 1) {
    return collect_range(screen, 0, codes, queries, count, wanted, budget, upcoming);
  }

  const int64_t size = round_up(ceil_div(codes, wanted.parts), kCodePadding);
  const int64_t parts = ceil_div(codes, size), each = lesser(k, size);
  const Array<Query<Real>> found(parts * count);
  const Array<Neighbour> lists(count * parts * each);
  std::atomic<bool> finished{true};
  for_each_range(runtime, codes, size, [&](int64_t begin, int64_t end) {
    const int64_t part = begin / size;
    Query<Real>* own = &found[part * count];
    for (int r = 0; r < count; ++r) {
      own[r] = {queries[r].row, queries[r].radius, &lists[(r * parts + part) * each]};
    }
    if (!collect_range(screen, begin, end, own, count, wanted, budget / parts, {})) {
      finished = false;
    }
  });
  for (int r = 0; r < count && finished; ++r) {
    merge_parts(screen, &found[r], parts, count, k, &lists[r * parts * each], queries[r]);
  }
  return finished;
}

template bool collect(const Screen<float>&, Query<float>*, int, Wanted, int64_t, Upcoming,
                      Runtime&);
template bool collect(const Screen<double>&, Query<double>*, int, Wanted, int64_t, Upcoming,
                      Runtime&);

}  // namespace vqcore::cpu
