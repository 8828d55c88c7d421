#include "cpu/k_means/auction.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

namespace vqcore::cpu {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Rows that keep pushing each other out raise by more each time, so that such a war is short.
constexpr float kRaiseGrowth = 1.0625f;

constexpr int64_t kBidsPerPoll = 1 << 18;

}  // namespace

Auction::Auction(int64_t rows, int64_t capacity, std::vector<double> opening_prices)
    : capacity_(capacity),
      prices_(std::move(opening_prices)),
      held_(prices_.size()),
      bidders_(rows) {
  if (capacity < 1 || prices_.size() < 2) throw std::invalid_argument("an auction needs a choice");
}

void Auction::check(const Lists& lists) const {
  const auto are_under = [](const auto* values, int64_t count, size_t limit) {
    return std::all_of(values, values + count, [=](int64_t at) { return size_t(at) < limit; });
  };
  if (lists.width < 1 || !are_under(lists.rows, lists.count, bidders_.size()) ||
      !are_under(lists.clusters, lists.count * lists.width, prices_.size())) {
    throw std::invalid_argument("a list names a row or a cluster that the auction does not have");
  }
}

std::vector<int64_t> Auction::bid(const Lists& lists, double least_raise,
                                  const std::function<void()>& poll) {
  check(lists);
  const float first_raise = std::max(float(least_raise), std::numeric_limits<float>::min());
  choices_.reserve(choices_.size() + lists.count * lists.width);
  for (int64_t i = 0; i < lists.count; ++i) {
    Bidder& bidder = bidders_[lists.rows[i]];
    bidder = {int64_t(choices_.size()), int32_t(lists.width), std::max(bidder.raise, first_raise),
              kInfinity};
    for (int64_t at = i * lists.width; at < (i + 1) * lists.width; ++at) {
      choices_.push_back({lists.clusters[at], lists.costs[at]});
    }
    if (size_t(lists.width) < prices_.size()) {
      bidder.unlisted = choices_.back().cost + prices_[choices_.back().cluster];
    }
  }

  std::vector<int64_t> stuck;
  for (int64_t i = 0, bids = 0; i < lists.count; ++i) {
    bool is_stuck = false;
    int64_t row = lists.rows[i];
    while (row >= 0 && !is_stuck) {
      row = place(row, is_stuck);
      if (++bids % kBidsPerPoll == 0) poll();
    }
    if (is_stuck) stuck.push_back(row);
  }
  std::sort(stuck.begin(), stuck.end());
  return stuck;
}

int64_t Auction::place(int64_t row, bool& is_stuck) {
  Bidder& bidder = bidders_[row];
  const Choice* choices = &choices_[bidder.first_choice];
  double least = kInfinity, second = bidder.unlisted;
  int32_t cluster = 0;
  for (const Choice* choice = choices; choice < choices + bidder.choices; ++choice) {
    const double value = choice->cost + prices_[choice->cluster];
    second = std::min(second, std::max(least, value));
    cluster = value < least ? choice->cluster : cluster;
    least = std::min(least, value);
  }
  is_stuck = !(least < kInfinity && least <= bidder.unlisted + bidder.raise);
  if (is_stuck) return row;

  Bid bid{prices_[cluster] + std::max(second - least, 0.0) + bidder.raise, row};
  bidder.raise *= kRaiseGrowth;
  std::vector<Bid>& held = held_[cluster];
  if (int64_t(held.size()) < capacity_) {
    held.push_back(bid);
    if (int64_t(held.size()) == capacity_) std::make_heap(held.begin(), held.end(), std::greater{});
    return -1;
  }
  if (bid > held.front()) {
    std::pop_heap(held.begin(), held.end(), std::greater{});
    std::swap(bid, held.back());
    std::push_heap(held.begin(), held.end(), std::greater{});
  }
  prices_[cluster] = std::max(prices_[cluster], bid.amount);
  return bid.row;
}

std::vector<int64_t> Auction::settle(const Lists& lists) {
  check(lists);
  std::vector<int64_t> stuck;
  for (int64_t i = 0; i < lists.count; ++i) {
    const int32_t *first = lists.clusters + i * lists.width, *end = first + lists.width;
    const int32_t* free = std::find_if(
        first, end, [&](int32_t cluster) { return int64_t(held_[cluster].size()) < capacity_; });
    free == end ? stuck.push_back(lists.rows[i]) : held_[*free].push_back({0, lists.rows[i]});
  }
  return stuck;
}

std::vector<int64_t> Auction::sizes() const {
  std::vector<int64_t> sizes;
  for (const std::vector<Bid>& held : held_) sizes.push_back(int64_t(held.size()));
  return sizes;
}

std::vector<int64_t> Auction::labels() const {
  std::vector<int64_t> labels(bidders_.size(), -1);
  for (size_t cluster = 0; cluster < held_.size(); ++cluster) {
    for (const Bid& bid : held_[cluster]) labels[bid.row] = int64_t(cluster);
  }
  return labels;
}

}  // namespace vqcore::cpu
