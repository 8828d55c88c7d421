// Each row's nearest centroid, kept up to date as the centroids move.
//
// A row keeps a lower bound on its distance to all centroids but its own (Hamerly 2010). A move of
// theirs lowers the bound by at most its length. A few long moves would wear every bound down, so
// rows are searched against those centroids, and only the short moves are charged.
#pragma once

#include "cpu/k_means/neighbourhoods.h"

namespace vqcore::cpu {

template <class Real>
class Labels {
 public:
  // The bounds must be one float a row.
  Labels(const AssignParams& params, Runtime& runtime);

  void update();

 private:
  struct Moves {
    std::vector<double> lengths;  // (k) upper bounds; 0 for a centroid that stood still
    std::vector<int64_t> far;     // the centroids that are searched, in index order
    double longest = 0, longest_of_rest = 0;
    double full_share = 1;  // of the rows, that are expected to search all centroids
  };

  Moves measure_moves() const;
  int64_t choose_far_count(const std::vector<double>& descending, double& full_share) const;
  void follow(const Moves& moves);
  void search_all();
  void search_nearby(const std::vector<int64_t>& rows);
  void take(int64_t row, const Answer<Real>& answer);

  double distance_to_own(int64_t row, const RowReader<Real>& read) const;
  bool is_beyond(double bound, double distance) const;
  float bound_from(double distance) const;

  const Rows x_;
  const Real *centroids_, *previous_;
  const int64_t k_;
  Runtime& runtime_;
  const double margin_;
  const Neighbourhoods<Real> neighbourhoods_;
  int64_t* labels_;
  double* distances_;
  float* bounds_;  // Euclidean, not squared
};

}  // namespace vqcore::cpu
