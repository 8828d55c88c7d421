#include <atomic>
#include <utility>

#include "cpu/runtime/ops.h"
#include "cpu/search/index.h"

namespace vqcore::cpu {
namespace {

template <class Real>
void find_pairs(const WithinParams& params, Runtime& runtime) {
  const Rows& x = params.x;
  const int64_t codes = params.database.codes.count, blocks = ceil_div(x.count, kBlockRows);
  Index<Real> index(params.database, 0, params.metric, x.count, runtime);
  const double met = lesser(double(params.first_row + x.count / 2) / double(codes), 1.0);
  index.expect_pairs(x, double(x.count) * met, params.radius);

  std::vector<std::vector<Pair>> found(blocks);
  std::atomic<int64_t> room{params.max_pairs};
  for_each_task(runtime, blocks, [&](int64_t task) {
    if (room < 0) return;
    const int64_t block = blocks - 1 - task, first = block * kBlockRows;  // the longest first
    const int count = int(lesser<int64_t>(kBlockRows, x.count - first));
    const RowReader<Real> read(x, count);
    const Real* rows[kBlockRows];
    for (int r = 0; r < count; ++r) rows[r] = read(first + r, r);
    index.find_pairs(params.metric, rows, count, params.radius, params.first_row + first, room,
                     found[block]);
  });
  if (room < 0) return;

  const Pairs out = params.allocate(params.max_pairs - room);
  for (int64_t block = 0, at = 0; block < blocks; ++block) {
    for (const Pair& pair : std::exchange(found[block], {})) {
      out.rows[at] = block * kBlockRows + pair.row;
      out.indices[at] = pair.code;
      static_cast<Real*>(out.distances)[at++] = Real(pair.distance);
    }
  }
}

}  // namespace

void within(const WithinParams& params, Runtime& runtime) {
  if (params.x.count == 0) return void(params.allocate(0));
  with_working_type(params.x.dtype, params.database.codes.dtype,
                    [&]<class Real>(Real) { find_pairs<Real>(params, runtime); });
}

}  // namespace vqcore::cpu
