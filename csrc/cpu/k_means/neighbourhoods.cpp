#include "cpu/k_means/neighbourhoods.h"

#include <cmath>

#include "common/bound.h"
#include "common/philox.h"
#include "cpu/k_means/groups.h"

namespace vqcore::cpu {
namespace {

// A group measures and packs codes for itself, which this many rows pay for.
constexpr int64_t kGroupRows = 2048, kLongestTask = 4 * kGroupRows;
constexpr int64_t kMinPivots = 8, kMaxPivots = 256;
constexpr int64_t kMinCodes = 2048;

// Each ball has twice the codes of the one before. Fewer rows than this go on to the next, since
// packing a ball costs about what they would save.
constexpr int64_t kSmallestBall = 64;
constexpr size_t kRowsPerBall = 96;

constexpr int64_t kCentreSample = 64;

// Places that are spread evenly over [0, count), but follow no period of the rows.
int64_t spread(int64_t i, int64_t places, int64_t count) {
  return int64_t((double(i) + philox_uniform(0, 0, i)) / double(places) * double(count - 1));
}

int64_t pivots_for(int64_t rows) { return lesser(rows / kGroupRows, kMaxPivots); }

}  // namespace

// One thread's rows, all near one centre.
template <class Real>
class Neighbourhoods<Real>::Group {
 public:
  Group(const Neighbourhoods& owner, Index<Real>& all, const Request& request)
      : x_(owner.x_),
        codes_(codes_of<Real>(owner.codes_)),
        runtime_(owner.runtime_),
        all_(all),
        request_(request),
        margin_(reported_margin<Real>(x_.dim)) {}

  void search(std::span<const int64_t> rows) {
    const std::vector<Real> centre = mean_of_some(rows);
    measure_balls(centre.data());
    waiting_.resize(edges_.size() + 1);
    const RowReader<Real> read(x_);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i + 6 < rows.size()) read.prefetch(rows[i + 6]);
      const double offset = std::sqrt(distance(read(rows[i]), centre.data()) * margin_);
      const Member member{rows[i], offset, request_.reach(rows[i])};
      // With nothing known, a ball that reaches a little past the row finds a near code.
      const bool is_known = member.reach < kNoLimit;
      waiting_[ball_that_proves(member, is_known ? member.reach : offset * offset / 16, 0)]
          .push_back(member);
    }
    for (size_t ball = 0; ball < edges_.size(); ++ball) {
      std::vector<Member>&own = waiting_[ball], &next = waiting_[ball + 1];
      own.size() < kRowsPerBall ? void(next.insert(next.end(), own.begin(), own.end()))
                                : search_ball(ball);
    }
    run(all_, waiting_.back(), [&](const Member& member, const Answer<Real>& answer) {
      request_.found(member.row, answer);
    });
  }

 private:
  struct Member {
    int64_t row;
    double offset;  // at least its length from the centre
    double reach;
  };

  // Infinite where it is not a number.
  double distance(const Real* a, const Real* b) const {
    return lesser(kNoLimit, kernels<Real>().reported_distance(a, b, x_.dim));
  }

  std::vector<Real> mean_of_some(std::span<const int64_t> rows) const {
    const int64_t size = int64_t(rows.size()), count = lesser(size, kCentreSample);
    const RowReader<Real> read(x_);
    std::vector<double> mean(x_.dim);
    for (int64_t i = 0; i < count; ++i) {
      const Real* row = read(rows[i * size / count]);
      kernels<Real>().accumulate(row, nullptr, 1 / double(count), x_.dim, mean.data());
    }
    return {mean.begin(), mean.end()};
  }

  void measure_balls(const Real* centre) {
    from_centre_.resize(codes_.count);
    for (int64_t code = 0; code < codes_.count; ++code) {
      from_centre_[code] = distance(codes_[code], centre);
    }
    // Any edges are right, so they are taken from a sample.
    constexpr int64_t kStep = 8;
    std::vector<double> sorted(codes_.count / kStep);
    for (size_t i = 0; i < sorted.size(); ++i) sorted[i] = from_centre_[i * kStep];
    auto end = sorted.end();
    for (int64_t size = codes_.count / 2; size >= kSmallestBall; size /= 2) {
      std::nth_element(sorted.begin(), sorted.begin() + size / kStep, end);
      end = sorted.begin() + size / kStep;
      edges_.insert(edges_.begin(), *end);
    }
    for (const double edge : edges_) {
      radii_.push_back(std::sqrt(lesser(0x1p1000, edge) / margin_) * (1 - 0x1p-40) - 0x1p-140);
    }
  }

  // At most the squared length from the row to any code outside the ball.
  double clearance(const Member& member, size_t ball) const {
    const double length = radii_[ball] - member.offset;
    return length > 0 ? length * length : 0;
  }

  bool proves(const Member& member, double best, size_t ball) const {
    return best * margin_ * margin_ < clearance(member, ball);
  }

  size_t ball_that_proves(const Member& member, double best, size_t ball) const {
    while (ball < edges_.size() && !proves(member, best, ball)) ++ball;
    return ball;
  }

  void search_ball(size_t ball) {
    // In the order of their indices, so that ties fall as they do among all codes.
    std::vector<int64_t> inside(codes_.count + 1);
    int64_t count = 0;
    for (int64_t code = 0; code < codes_.count; ++code) {
      inside[count] = code;
      count += from_centre_[code] < edges_[ball];
    }
    if (count == 0) inside[count++] = 0;
    const Array<Real> values(count * x_.dim);
    for (int64_t i = 0; i < count; ++i) std::copy_n(codes_[inside[i]], x_.dim, &values[i * x_.dim]);
    Index<Real> index(rows_of(values.data(), count, x_.dim), runtime_);

    run(index, waiting_[ball], [&](Member member, Answer<Real> answer) {
      // The runner-up's bound belongs to the nearest code, so that must have been found.
      const double found = answer.best.distance;
      member.reach = lesser(member.reach, found);
      if (!proves(member, request_.wants_runner_up ? found : member.reach, ball)) {
        return waiting_[ball_that_proves(member, member.reach, ball + 1)].push_back(member);
      }
      if (answer.best.index >= 0) answer.best.index = inside[answer.best.index];
      answer.radius = lesser(answer.radius, clearance(member, ball));
      request_.found(member.row, answer);
    });
  }

  template <class Found>
  void run(Index<Real>& index, const std::vector<Member>& members, Found found) const {
    if (runtime_.interrupted()) throw Interrupted{};
    const Member* next = members.data();
    Queue queue(index, x_, {.bounds_runner_up = request_.wants_runner_up},
                [&](int64_t, const Answer<Real>& answer) { found(*next++, answer); });
    for (const Member& member : members) {
      queue.add(member.row, request_.wants_runner_up ? kNoLimit : member.reach * margin_);
    }
    queue.flush();
  }

  const Rows& x_;
  const Codes<Real> codes_;
  Runtime& runtime_;
  Index<Real>& all_;
  const Request& request_;
  const double margin_;
  std::vector<double> from_centre_;           // (codes) reported distances
  std::vector<double> edges_;                 // a ball holds the codes under its edge
  std::vector<double> radii_;                 // at most the length to any code outside it
  std::vector<std::vector<Member>> waiting_;  // for each ball, and then for all the codes
};

template <class Real>
Neighbourhoods<Real>::Neighbourhoods(const Rows& x, const Rows& codes, Runtime& runtime)
    : x_(x), codes_(codes), runtime_(runtime) {
  if (codes.count < kMinCodes || pivots_for(x.count) < kMinPivots) return;
  if (sizeof(Real) == 4 && CodeTree::suits(x.count, codes.count, x.dim)) return;
  // Balls are up to twice as large as needed, and grouping a row costs about what 1024 codes do.
  const double cost = 1.5 * estimate_share_searched() + 1024 / double(codes.count);
  if (cost < 0.8) relative_cost_ = cost;
}

template <class Real>
double Neighbourhoods<Real>::estimate_share_searched() const {
  const int64_t pivots = pivots_for(x_.count), samples = std::clamp<int64_t>(pivots / 2, 6, 24);
  const Codes<Real> codes = codes_of<Real>(codes_);
  const auto distance = kernels<Real>().reported_distance;
  std::atomic<int64_t> within{0};
  for_each_task(runtime_, samples, [&](int64_t sample) {
    const RowReader<Real> read(x_, 2);
    const Real* row = read(spread(2 * sample + 1, 2 * samples + 1, x_.count), 0);
    double to_pivot = kNoLimit, to_code = kNoLimit;
    for (int64_t i = 0; i < pivots; ++i) {
      to_pivot = lesser(to_pivot, distance(row, read(spread(i, pivots, x_.count), 1), x_.dim));
    }
    std::vector<double> distances(codes.count);
    for (int64_t code = 0; code < codes.count; ++code) {
      distances[code] = distance(row, codes[code], x_.dim);
      to_code = lesser(to_code, distances[code]);
    }
    // A group's mean is nearer than its pivot.
    const double radius = 0.85 * std::sqrt(to_pivot) + std::sqrt(to_code);
    within += std::count_if(distances.begin(), distances.end(),
                            [&](double each) { return !(each > radius * radius); });
  });
  return double(within) / double(samples * codes.count);
}

template <class Real>
void Neighbourhoods<Real>::search(std::span<const int64_t> rows, const Request& request) const {
  const int64_t count = int64_t(rows.size()), pivots = pivots_for(count), dim = x_.dim;
  Index<Real> all(codes_, runtime_);
  const auto search_each = [&](Index<Real>& index, bool runner_up, auto radius, auto found) {
    for_each_range(runtime_, count, index.task_rows(x_), [&](int64_t begin, int64_t end) {
      Queue queue(index, x_, {.bounds_runner_up = runner_up},
                  [&](int64_t, const Answer<Real>& answer) { found(begin++, answer); });
      for (int64_t i = begin; i < end; ++i) queue.add(rows[i], radius(rows[i]));
      queue.flush();
    });
  };
  const auto no_limit = [](int64_t) { return kNoLimit; };
  if (pivots < kMinPivots) {
    return search_each(
        all, request.wants_runner_up, no_limit,
        [&](int64_t i, const Answer<Real>& answer) { request.found(rows[i], answer); });
  }

  const Array<Real> values(pivots * dim);
  const RowReader<Real> read(x_);
  for (int64_t i = 0; i < pivots; ++i) {
    std::copy_n(read(rows[spread(i, pivots, count)]), dim, &values[i * dim]);
  }
  Index<Real> pivot_index(rows_of(values.data(), pivots, dim), runtime_);
  const Array<int32_t> nearest_pivot(count);
  search_each(pivot_index, false, no_limit, [&](int64_t i, const Answer<Real>& answer) {
    nearest_pivot[i] = int32_t(greater<int64_t>(answer.best.index, 0));
  });
  const Groups groups(count, pivots, [&](int64_t i) { return nearest_pivot[i]; });

  std::vector<std::span<const int64_t>> tasks;
  for (int64_t pivot = 0; pivot < pivots; ++pivot) {
    const int64_t size = groups.size(pivot), parts = ceil_div(size, kLongestTask);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t* members = groups.members(pivot);
      tasks.emplace_back(members + size * part / parts, members + size * (part + 1) / parts);
    }
  }
  for_each_task(runtime_, int64_t(tasks.size()), [&](int64_t task) {
    std::vector<int64_t> members;
    for (const int64_t i : tasks[task]) members.push_back(rows[i]);
    Group(*this, all, request).search(members);
  });
}

template class Neighbourhoods<float>;
template class Neighbourhoods<double>;

}  // namespace vqcore::cpu
