// The factor that normalizes a row which a team holds in its registers.
#pragma once

#include "common/reduce.cuh"
#include "norm/statistics.cuh"

namespace flash_ext {

template <int kVectors>
FLASH_EXT_DEVICE float sum_of_squares(const Vector (&values)[kVectors], float factor) {
  float sum = 0.0f;
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    const Vector scaled = make_vector([&](int i) { return values[k][i] * factor; });
    sum += dot(scaled, scaled);
  }
  return sum;
}

// A shrunk sum is reduced beside the plain one. repair_overflow would cost the kernel its occupancy.
template <class T, int kVectors>
FLASH_EXT_DEVICE float rstd_of(const NormProblem& p, const Vector (&values)[kVectors], TeamReducer& team) {
  const float squares = sum_of_squares(values, 1.0f);
  if constexpr (std::is_same_v<T, __half>) return statistics_of(p, 0.0f, team.sum(squares)).rstd;
  Floats<2> sums = {squares, squares * kShrink * kShrink};
  if (isinf(squares)) sums[1] = sum_of_squares(values, kShrink);
  sums = team.reduce<Sum>(sums);
  const float rstd = statistics_of(p, 0.0f, sums[0]).rstd;
  return rstd != 0.0f ? rstd : rstd_from_shrunk(p, sums[1]);
}

}  // namespace flash_ext
