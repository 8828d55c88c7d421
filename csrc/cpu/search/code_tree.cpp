#include "cpu/search/code_tree.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace vqcore::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Cells of up to this many codes are sorted by one thread.
constexpr int64_t kTaskCodes = 2048;

// An entry has its code's index in the low half, and in the high half a key that it is sorted by.
uint64_t keyed(uint64_t entry, float key) {
  const uint32_t bits = bit_cast<uint32_t>(key);
  return uint64_t(bits ^ (uint32_t(int32_t(bits) >> 31) | 1u << 31)) << 32 | uint32_t(entry);
}

// std::nth_element for distinct entries, without the branches that it would mispredict.
void select(uint64_t* first, uint64_t* nth, uint64_t* last) {
  for (int tries = 0; last - first > 4 && tries < 48; ++tries) {
    const uint64_t a = first[0], b = first[(last - first) / 2], c = last[-1];
    const uint64_t pivot = greater(lesser(a, b), lesser(greater(a, b), c));
    uint64_t* boundary = first;
    for (uint64_t* at = first; at < last; ++at) {
      const uint64_t entry = *at;
      *at = *boundary, *boundary = entry;
      boundary += entry < pivot;
    }
    if (boundary == nth) return;
    (boundary < nth ? first : last) = boundary;
  }
  std::nth_element(first, nth, last);
}

struct Cell {
  uint64_t *first, *last;
  std::array<float, kMaxTreeDim> low, high;
};

// Cuts its longest side, at a power of two of its codes: so every aligned run of them is a cell.
std::array<Cell, 2> halve(const Codes<float>& codes, const Cell& cell) {
  int64_t axis = 0;
  for (int64_t i = 1; i < codes.dim; ++i) {
    if (cell.high[i] - cell.low[i] > cell.high[axis] - cell.low[axis]) axis = i;
  }
  float low = kInfinity, high = -kInfinity;
  for (uint64_t* entry = cell.first; entry < cell.last; ++entry) {
    const float key = codes[uint32_t(*entry)][axis];
    *entry = keyed(*entry, key);
    low = lesser(low, key), high = greater(high, key);
  }
  uint64_t* middle = cell.first + std::bit_floor(uint64_t(cell.last - cell.first - 1));
  select(cell.first, middle, cell.last);
  std::array<Cell, 2> halves{cell, cell};
  halves[0].last = halves[1].first = middle;
  halves[0].low[axis] = low, halves[1].high[axis] = high;
  halves[0].high[axis] = halves[1].low[axis] = codes[uint32_t(*middle)][axis];
  return halves;
}

void sort_cell(const Codes<float>& codes, const Cell& cell, int64_t leaf_size) {
  if (cell.last - cell.first <= leaf_size) return;
  for (const Cell& half : halve(codes, cell)) sort_cell(codes, half, leaf_size);
}

}  // namespace

bool CodeTree::suits(int64_t rows, int64_t codes, int64_t dim) {
  if (dim > kMaxTreeDim || rows < 1024) return false;
  // The codes that a row must visit double with each dimension.
  return codes >= (32 * kernel_table().lanes) << greater<int64_t>(dim - 3, 0);
}

CodeTree::CodeTree(const Screen<float>& screen, Runtime& runtime) : lanes_(kernel_table().lanes) {
  const Codes<float>& codes = boxes_.codes = codes_of<float>(screen.codes);
  std::vector<uint64_t> order;
  order.reserve(codes.count);
  Cell whole{};
  whole.low.fill(kInfinity), whole.high.fill(-kInfinity);
  for (int64_t code = 0; code < codes.count; ++code) {
    if (screen.biases[code] == kNeverRefine) continue;
    order.push_back(code);
    for (int64_t i = 0; i < codes.dim; ++i) {
      whole.low[i] = lesser(whole.low[i], codes[code][i]);
      whole.high[i] = greater(whole.high[i], codes[code][i]);
    }
  }
  // The screen's scale takes the typical distance between codes to about 1.
  if (order.empty() || std::abs(std::ilogb(screen.transform.scale)) > 20) return;

  whole.first = order.data(), whole.last = order.data() + order.size();
  for (std::vector<Cell> cells{whole}; !cells.empty();) {
    std::vector<Cell> halves(2 * cells.size());
    for_each_task(runtime, int64_t(cells.size()), [&](int64_t i) {
      if (cells[i].last - cells[i].first <= kTaskCodes) return sort_cell(codes, cells[i], lanes_);
      std::ranges::copy(halve(codes, cells[i]), &halves[2 * i]);
    });
    std::erase_if(halves, [](const Cell& half) { return !half.first; });
    cells = std::move(halves);
  }
  fill_leaves(order);
  fill_nodes(ceil_div(int64_t(order.size()), lanes_));
}

// Lanes with no code are infinitely far away.
void CodeTree::fill_leaves(const std::vector<uint64_t>& order) {
  const int64_t count = int64_t(order.size()), dim = boxes_.codes.dim;
  indices_ = Array<int32_t>(round_up(count, lanes_));
  leaves_ = Array<float>(indices_.size() * dim);
  for (int64_t first = 0; first < count; first += lanes_) {
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      const bool is_present = first + lane < count;
      const int32_t code = indices_[first + lane] = is_present ? int32_t(order[first + lane]) : 0;
      for (int64_t i = 0; i < dim; ++i) {
        leaves_[first * dim + i * lanes_ + lane] = is_present ? boxes_.codes[code][i] : kInfinity;
      }
    }
  }
  boxes_.leaves = leaves_.data(), boxes_.indices = indices_.data();
}

void CodeTree::fill_nodes(int64_t leaves) {
  const int64_t dim = boxes_.codes.dim, size = 2 * dim * lanes_;
  nodes_ = Array<float>((2 * ceil_div(leaves, lanes_) + kMaxTreeLevels) * size);
  std::fill(nodes_.begin(), nodes_.end(), kInfinity);
  float* level = nodes_.data();
  const float* below = leaves_.data();
  int64_t children = leaves;
  do {
    // A leaf's codes are both the lows and the highs of their boxes.
    const int64_t to_highs = boxes_.levels ? dim * lanes_ : 0, stride = dim * lanes_ + to_highs;
    for (int64_t child = 0; child < children; ++child) {
      for (int64_t i = 0; i < dim; ++i) {
        const float* lows = below + child * stride + i * lanes_;
        float low = kInfinity, high = -kInfinity;
        for (int64_t lane = 0; lane < lanes_ && lows[lane] < kInfinity; ++lane) {
          low = lesser(low, lows[lane]), high = greater(high, lows[to_highs + lane]);
        }
        float* own = level + child / lanes_ * size + i * lanes_ + child % lanes_;
        own[0] = low, own[dim * lanes_] = high;
      }
    }
    below = boxes_.nodes[boxes_.levels++] = level;
    children = ceil_div(children, lanes_);
    level += children * size;
  } while (children > 1);
}

}  // namespace vqcore::cpu
