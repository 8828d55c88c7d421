// Random draws by weight.
#pragma once

#include <algorithm>

#include "cpu/memory.h"

namespace vqcore::cpu {

// Draws indices in proportion to their mass; always 0 if there is no mass.
class Lottery {
 public:
  explicit Lottery(int64_t count) : running_(count) {}

  template <class Mass>
  void set(Mass mass) {
    double total = 0;
    for (int64_t i = 0; i < running_.size(); ++i) running_[i] = total += mass(i);
  }

  int64_t draw(double uniform) const {
    const double target = uniform * running_[running_.size() - 1];
    return (std::upper_bound(running_.begin(), running_.end(), target) - running_.begin()) %
           running_.size();
  }

 private:
  Array<double> running_;
};

}  // namespace vqcore::cpu
