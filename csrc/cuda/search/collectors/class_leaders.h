// Finds each row's best code within the plain screen's own launch, which suits small searches.
// A thread follows one class of codes, those with the same position modulo the threads that share a
// row, and keeps the class's two least bounds. Then a team refines each row.
#pragma once

#include "cuda/search/best_code.h"
#include "cuda/search/products/plain_bound.h"
#include "cuda/search/screen.h"

namespace vqcore::cuda {

template <class Real>
struct ClassLeaders {
  static constexpr Bound kBound = Bound::kLower;
  static constexpr bool kOneJobABlock = false;

  // Each row's list gets the best code of each split. If it is null, there is one split, whose best
  // code goes straight to the indices.
  CandidateLists lists;

  template <class Product>
  class Epilogue;
};

template <class Real>
template <class Product>
class ClassLeaders<Real>::Epilogue {
  static constexpr int kClasses = Product::kRowThreads, kOwnRows = Product::kOwnRows;

  struct Leaders {
    Real best, second;
    int position;
  };

  // It takes the place of the product's tiles. One of padding spreads the rows over the banks.
  struct Shared {
    Leaders leaders[Product::kRows][kClasses + 1];
  };
  static_assert(sizeof(Shared) <= sizeof(typename Product::Shared));
  static_assert(Product::kRows * kTeam == Product::kThreads);

 public:
  VQ_DEVICE Epilogue(const ClassLeaders& collector, const Job& job)
      : lists_(collector.lists), job_(job) {
#pragma unroll
    for (Leaders& row : leaders_) row = {INFINITY, INFINITY, -1};
  }

  // A NaN fails the comparison and is dropped by fmin.
  template <class Bounds>
  VQ_DEVICE void take(Bounds& bounds, int first_position) {
#pragma unroll
    for (int code = 0; code < Product::kOwnCodes; ++code) {
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
        Leaders& own = leaders_[row];
        const Real bound = bounds.at(row, code);
        const bool leads = bound < own.best;
        own.second = fmin(own.second, leads ? own.best : bound);
        own.best = leads ? bound : own.best;
        own.position = leads ? first_position + Product::own_code(code) : own.position;
      }
    }
  }

  VQ_DEVICE void finish() {
    auto& leaders = shared_memory<Shared>().leaders;
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      leaders[Product::own_row(row)][Product::row_thread()] = leaders_[row];
    }
    __syncthreads();
    if (!job_.has_row(team_in_block())) return;

    const int row = job_.row(team_in_block());
    const int64_t flat = job_.search.flat(job_.problem, row);
    const int best = job_.search.is_masked(flat) ? -1 : choose(row, leaders[team_in_block()]);
    if (member() != 0) return;
    if (lists_.codes) {
      lists_.codes[flat * lists_.capacity + job_.split] = best;
      if (job_.split == 0) lists_.lengths[flat] = job_.splits;
    } else {
      job_.search.indices[flat] = best;
    }
  }

 private:
  // From the least bound of a code that is screened.
  VQ_DEVICE Real threshold(const Leaders* classes) const {
    Real least = INFINITY;
    int position = -1;
    for (int i = 0; i < kClasses; ++i) {
      if (classes[i].best >= least || classes[i].best == -INFINITY) continue;
      least = classes[i].best;
      position = classes[i].position;
    }
    if (position < 0) return INFINITY;
    const Search& search = job_.search;
    const int code = search.order.code_at(position);
    return plain_threshold<Real>(search, job_.problem,
                                 least + plain_bounds_gap(search, job_.problem, code));
  }

  // The best code of this split, or -1. A class whose runner-up is not above the threshold is
  // searched whole, so the worst case is one exact search.
  VQ_DEVICE int choose(int row, const Leaders* classes) const {
    const Search& search = job_.search;
    const Real limit = threshold(classes);
    int candidates = 0, leader = -1;
    for (int i = 0; i < kClasses; ++i) {
      candidates += (classes[i].best <= limit) + (classes[i].second <= limit);
      if (classes[i].best <= limit) leader = classes[i].position;
    }
    if (candidates == 1) return search.order.code_at(leader);
    if (limit == INFINITY) {
      const Vector x = vector_at(search.x, job_.problem, row);
      if (!is_finite_vector<Real>(x)) return -1;
      if (search.embedding.unit_rows && is_zero_vector<Real>(x)) {
        return job_.split == 0 ? first_finite_code(search, job_.problem) : -1;
      }
    }

    const int first = job_.first_tile * Product::kCodes;
    const int end = lesser(job_.end_tile * Product::kCodes, int(search.database.codes.count));
    BestCode<Real> best(search, job_.problem, row);
#pragma unroll 1
    for (int residue = 0; residue < kClasses; ++residue) {
      const Leaders each = classes[residue];
      if (each.best > limit) continue;
      const bool whole = each.second <= limit;
      const int stop = whole ? end : each.position + 1;
#pragma unroll 1
      for (int at = whole ? first + residue : each.position; at < stop; at += kClasses) {
        best.offer(search.order.code_at(at));
      }
    }
    return best.code();
  }

  const CandidateLists& lists_;
  const Job& job_;
  Leaders leaders_[kOwnRows];
};

}  // namespace vqcore::cuda
