// Where empty clusters go, for every device and option. cpu/k_means/refill.cpp and
// cuda/k_means/refill.h only supply the queue of rows.
#pragma once

#include "common/inline.h"

namespace vqcore {

// A row's claim to an empty cluster, or 0 for none. Equal rows must have equal claims, or none:
// that is how a queue finds a row's copies.
VQ_INLINE double refill_claim(double weight, double distance) { return weight > 0 ? distance : 0; }

struct Claimant {
  double claim;
  int64_t row;
};

// The empty clusters, lowest first, take the rows with the greatest claims, and never two equal
// ones.
//   next_empty(from)              the lowest empty cluster from that one on, or at least k
//   queue.front()                 the greatest claim left, with its lowest row; 0 if none is left
//   queue.drop_with_copies(front) takes out that row and those equal to it
template <class NextEmpty, class Queue, class Move>
VQ_INLINE void refill_empty_clusters(int64_t k, NextEmpty next_empty, Queue& queue, Move move) {
  for (int64_t cluster = next_empty(0); cluster < k; cluster = next_empty(cluster + 1)) {
    const Claimant front = queue.front();
    if (front.claim == 0) return;
    move(cluster, front.row);
    queue.drop_with_copies(front);
  }
}

}  // namespace vqcore
