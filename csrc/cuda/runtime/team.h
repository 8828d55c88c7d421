// A team is four neighbouring threads that read one row together, a strip at a time. The element
// type is chosen at run time, once a strip, so kernels are compiled for float and double alone.
#pragma once

#include <type_traits>

#include "common/params.h"
#include "cuda/runtime/ptx.h"
#include "cuda/runtime/warp.h"

namespace vqcore::cuda {

constexpr int kTeam = 4;
constexpr int kWarpTeams = kWarp / kTeam;
constexpr int kBlockTeams = kBlock / kTeam;

VQ_DEVICE int member() { return threadIdx.x % kTeam; }
VQ_DEVICE int team_in_block() { return threadIdx.x / kTeam; }
VQ_DEVICE int64_t team_in_grid() { return thread_in_grid() / kTeam; }

// The teams of a warp may diverge, so each names only its own lanes.
VQ_DEVICE unsigned team_lanes() { return 0xfu << (lane() - member()); }

template <class T>
VQ_DEVICE T from_member(T value, int source) {
  return __shfl_sync(team_lanes(), value, lane() - member() + source);
}

template <class T, class Combine>
VQ_DEVICE T team_reduce(T value, Combine combine) {
  value = combine(value, __shfl_xor_sync(team_lanes(), value, 2));
  return combine(value, __shfl_xor_sync(team_lanes(), value, 1));
}

template <class T>
VQ_DEVICE T team_sum(T value) {
  return team_reduce(value, Add{});
}

VQ_DEVICE bool team_all(bool condition) {
  return (__ballot_sync(team_lanes(), condition) & team_lanes()) == team_lanes();
}

// One row, of any element type.
struct Vector {
  const void* data;
  Dtype dtype;
  int64_t dim;
};

VQ_DEVICE Vector vector_at(const Rows& rows, int64_t problem, int64_t index) {
  return {rows.row(problem, index), rows.dtype, rows.dim};
}

template <class T>
struct alignas(lesser<int>(4 * sizeof(T), 16)) Quad {
  T at[4];
};

// A thread's share of kWidth neighbouring columns: four in every 16, and zeros past the row's end.
template <class Real>
struct Strip {
  static constexpr int kSize = 64 / sizeof(Real);
  static constexpr int kWidth = kSize * kTeam;

  Real at[kSize];

  static VQ_DEVICE int column(int i) { return i / 4 * 16 + member() * 4 + i % 4; }
};

template <class Real, class T>
VQ_DEVICE Real widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return ptx::half_to_float(value.bits);
  } else {
    return Real(value);
  }
}

// Like torch, reaches the 16-bit types through float32.
template <class T, class Real>
VQ_DEVICE T narrow(Real value) {
  if constexpr (sizeof(T) == 2) {
    return T(float(value));
  } else {
    return T(value);
  }
}

// with_element_type for the device. Float64 elements meet only float64 arithmetic.
template <class Real, class Function>
VQ_DEVICE void with_elements(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) {
    function(BFloat16{});
  } else if (dtype == Dtype::kFloat16) {
    function(Float16{});
  } else if (sizeof(Real) == 4 || dtype == Dtype::kFloat32) {
    function(float{});
  } else {
    function(Real{});
  }
}

template <class T>
VQ_DEVICE bool has_whole_quads(const T* row, int64_t dim) {
  return reinterpret_cast<uintptr_t>(row) % alignof(Quad<T>) == 0 && dim % 4 == 0;
}

template <class Real>
VQ_DEVICE Real load_element(const Vector& vector, int64_t column) {
  Real value;
  with_elements<Real>(vector.dtype, [&](auto element) {
    value = widen<Real>(static_cast<const decltype(element)*>(vector.data)[column]);
  });
  return value;
}

template <class Real>
VQ_DEVICE void store_element(void* data, Dtype dtype, int64_t index, Real value) {
  with_elements<Real>(dtype, [&](auto element) {
    static_cast<decltype(element)*>(data)[index] = narrow<decltype(element)>(value);
  });
}

// Every load starts before the first is converted, so that they are in flight together.
template <class Real>
VQ_DEVICE Strip<Real> load_strip(const Vector& vector, int64_t start) {
  constexpr int kSize = Strip<Real>::kSize;
  const int width = int(lesser<int64_t>(vector.dim - start, Strip<Real>::kWidth));
  Strip<Real> strip;
  with_elements<Real>(vector.dtype, [&](auto element) {
    using T = decltype(element);
    const T* from = static_cast<const T*>(vector.data) + start;
    if (has_whole_quads(from, vector.dim)) {
      // As one integer, a quad of 16-bit elements stays packed until it is widened.
      using Raw = std::conditional_t<sizeof(T) == 2, uint64_t, Quad<T>>;
      Raw quads[kSize / 4] = {};
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        const int column = Strip<Real>::column(i);
        if (column < width) quads[i / 4] = *reinterpret_cast<const Raw*>(from + column);
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        strip.at[i] = widen<Real>(bit_cast<Quad<T>>(quads[i / 4]).at[i % 4]);
      }
    } else {
      T elements[kSize] = {};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (Strip<Real>::column(i) < width) elements[i] = from[Strip<Real>::column(i)];
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) strip.at[i] = widen<Real>(elements[i]);
    }
  });
  return strip;
}

// Writes into row `row` of a contiguous array of `dim` columns.
template <class Real>
VQ_DEVICE void store_strip(void* data, Dtype dtype, int64_t dim, int64_t row, int64_t start,
                           const Strip<Real>& strip) {
  const int width = int(lesser<int64_t>(dim - start, Strip<Real>::kWidth));
  with_elements<Real>(dtype, [&](auto element) {
    using T = decltype(element);
    T* to = static_cast<T*>(data) + row * dim + start;
    const bool whole_quads = has_whole_quads(to, dim);
#pragma unroll
    for (int i = 0; i < Strip<Real>::kSize; i += 4) {
      const int column = Strip<Real>::column(i);
      if (column >= width) break;
      const Quad<T> quad{{narrow<T>(strip.at[i]), narrow<T>(strip.at[i + 1]),
                          narrow<T>(strip.at[i + 2]), narrow<T>(strip.at[i + 3])}};
      if (whole_quads) {
        *reinterpret_cast<Quad<T>*>(to + column) = quad;
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (column + j < width) to[column + j] = quad.at[j];
        }
      }
    }
  });
}

template <class Real>
VQ_DEVICE Strip<Real> strip_of(Real value) {
  Strip<Real> strip;
#pragma unroll
  for (Real& element : strip.at) element = value;
  return strip;
}

// False if either holds a NaN or an infinity.
template <class Real>
VQ_DEVICE bool are_finite_and_equal(const Vector& a, const Vector& b) {
  for (int64_t start = 0; start < a.dim; start += Strip<Real>::kWidth) {
    const Strip<Real> left = load_strip<Real>(a, start), right = load_strip<Real>(b, start);
    bool equal = true;
#pragma unroll
    for (int i = 0; i < Strip<Real>::kSize; ++i) equal &= left.at[i] - right.at[i] == 0;
    if (!team_all(equal)) return false;
  }
  return true;
}

template <class Real>
VQ_DEVICE bool is_finite_vector(const Vector& vector) {
  return are_finite_and_equal<Real>(vector, vector);
}

// A vector with no columns is read as zeros.
template <class Real>
VQ_DEVICE bool is_zero_vector(const Vector& vector) {
  return are_finite_and_equal<Real>(vector, {vector.data, vector.dtype, 0});
}

}  // namespace vqcore::cuda
