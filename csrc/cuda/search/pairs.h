// The two kinds of pair in common/distance.h, summed by a team to the same bits as on the CPU.
// A whole team makes each call, with the same arguments.
#pragma once

#include "common/distance.h"
#include "cuda/runtime/team.h"

namespace vqcore::cuda {

template <class Real>
struct TeamInOrder {
  Vector row, code;
  double row_scale = 1, code_scale = 1;  // of products and norms

  VQ_DEVICE double squared_distance() const {
    return sum(row, code, [](double a, double b) { return (a - b) * (a - b); });
  }

  VQ_DEVICE double dot() const {
    return sum(row, code, [&](double a, double b) { return (a * row_scale) * (b * code_scale); });
  }
  VQ_DEVICE double row_norm() const { return norm(row, row_scale); }
  VQ_DEVICE double code_norm() const { return norm(code, code_scale); }

  VQ_DEVICE TeamInOrder rescaled() const {
    if constexpr (sizeof(Real) == 4) {
      return *this;
    } else {
      return {row, code, rescaling(peak(row)), rescaling(peak(code))};
    }
  }

 private:
  // A step takes a quad from each member, and no wider load. The chain of additions sets the pace,
  // and whole strips, inlined for every sum of every metric, would double the time to compile.
  static constexpr int kStep = 4 * kTeam;

  // Zeros past the vector's end.
  static VQ_DEVICE Quad<double> load_quad(const Vector& vector, int64_t start) {
    const int64_t first = start + 4 * member();
    const int width = int(lesser<int64_t>(vector.dim - first, 4));
    Quad<double> quad;
    with_elements<Real>(vector.dtype, [&](auto element) {
      const auto* from = static_cast<const decltype(element)*>(vector.data);
#pragma unroll
      for (int i = 0; i < 4; ++i) quad.at[i] = i < width ? widen<double>(from[first + i]) : 0;
    });
    return quad;
  }

  // The running sum passes from member to member, which keeps it in index order.
  static VQ_DEVICE double add_in_order(double total, const Quad<double>& terms) {
#pragma unroll 1
    for (int turn = 0; turn < kTeam; ++turn) {
      total = from_member(total + terms.at[0] + terms.at[1] + terms.at[2] + terms.at[3], turn);
    }
    return total;
  }

  template <class Term>
  static VQ_DEVICE double sum(const Vector& a, const Vector& b, Term term) {
    double total = 0;
#pragma unroll 1
    for (int64_t start = 0; start < a.dim; start += kStep) {
      Quad<double> terms = load_quad(a, start);
      const Quad<double> other = load_quad(b, start);
#pragma unroll
      for (int i = 0; i < 4; ++i) terms.at[i] = term(terms.at[i], other.at[i]);
      total = add_in_order(total, terms);
    }
    return total;
  }

  static VQ_DEVICE double norm(const Vector& vector, double scale) {
    double total = 0;
#pragma unroll 1
    for (int64_t start = 0; start < vector.dim; start += kStep) {
      Quad<double> terms = load_quad(vector, start);
#pragma unroll
      for (double& term : terms.at) term = (term * scale) * (term * scale);
      total = add_in_order(total, terms);
    }
    return sqrt(total);
  }

  static VQ_DEVICE double peak(const Vector& vector) {
    double largest = 0;
#pragma unroll 1
    for (int64_t start = 0; start < vector.dim; start += kStep) {
      const Quad<double> values = load_quad(vector, start);
#pragma unroll
      for (double value : values.at) largest = greater(largest, fabs(value));
    }
    return team_reduce(largest, Greatest{});
  }
};

// Member m holds lanes 4m to 4m + 3 of a sum in lanes.
template <class T>
VQ_DEVICE T fold_lanes(T (&lanes)[4]) {
  static_assert(kDistanceLanes == 4 * kTeam);
#pragma unroll
  for (T& sum : lanes) sum = team_sum(sum);
  return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

template <class Real>
VQ_DEVICE double norm_in_lanes(const Vector& vector) {
  double lanes[4] = {};
  for (int64_t start = 0; start < vector.dim; start += Strip<Real>::kWidth) {
    const Strip<Real> strip = load_strip<Real>(vector, start);
#pragma unroll
    for (int i = 0; i < Strip<Real>::kSize; ++i) {
      lanes[i % 4] = fma(double(strip.at[i]), double(strip.at[i]), lanes[i % 4]);
    }
  }
  return sqrt(fold_lanes(lanes));
}

// For operands below float64. A norm serves many pairs, so it is given, if the metric uses norms.
struct TeamInLanes {
  Vector row, code;
  double given_row_norm = NAN, given_code_norm = NAN;

  VQ_DEVICE double squared_distance() const {
    const float total =
        sum<float>([](float a, float b, float lane) { return lane + (a - b) * (a - b); });
    return is_trusted_distance(total) ? total : TeamInOrder<float>{row, code}.squared_distance();
  }

  VQ_DEVICE double dot() const {
    return sum<double>([](double a, double b, double lane) { return fma(a, b, lane); });
  }
  VQ_DEVICE double row_norm() const { return given_row_norm; }
  VQ_DEVICE double code_norm() const { return given_code_norm; }
  VQ_DEVICE TeamInLanes rescaled() const { return *this; }

 private:
  template <class T, class AddTerm>
  VQ_DEVICE T sum(AddTerm add_term) const {
    T lanes[4] = {};
    for (int64_t start = 0; start < row.dim; start += Strip<float>::kWidth) {
      const Strip<float> a = load_strip<float>(row, start), b = load_strip<float>(code, start);
#pragma unroll
      for (int i = 0; i < Strip<float>::kSize; ++i) {
        lanes[i % 4] = add_term(a.at[i], b.at[i], lanes[i % 4]);
      }
    }
    return fold_lanes(lanes);
  }
};

// The squared distance that ops report, and that losses and seeding sum.
template <class Real>
VQ_DEVICE double reported_squared_distance(const Vector& row, const Vector& code) {
  using Pair = std::conditional_t<sizeof(Real) == 8, TeamInOrder<Real>, TeamInLanes>;
  return Pair{row, code}.squared_distance();
}

}  // namespace vqcore::cuda
