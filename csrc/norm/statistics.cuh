// What the norm kernels need to know about a whole row.
//
// With n = (x - mean) * rstd and g = dout * (weight + weight_offset):
//   out = n * (weight + weight_offset) + shift
//   dx = (g - mean_g - n * mean_gn) * rstd
// Without centering, mean and mean_g are 0.
#pragma once

#include "common/vector.cuh"
#include "norm/norm.h"

namespace flash_ext {

struct alignas(16) RowStatistics {
  float mean, rstd, mean_g, mean_gn;
};

// A row of several tiles is measured by a kernel of its own, since no team sees all of it.
struct WideRows : NormProblem {
  Rows residual, dout;  // either may be absent
  RowStatistics* statistics;
};

inline int64_t statistics_floats(const RowSpace& space, int tiles) {
  return tiles > 1 ? int64_t{space.count} * (sizeof(RowStatistics) / sizeof(float)) : 0;
}

Status measure_wide_rows(const WideRows& rows, cudaStream_t stream);

FLASH_EXT_DEVICE float sum_of(const Vector& vector) {
  return ((vector[0] + vector[1]) + (vector[2] + vector[3])) +
         ((vector[4] + vector[5]) + (vector[6] + vector[7]));
}

FLASH_EXT_DEVICE float dot(const Vector& a, const Vector& b) {
  float sum = a[0] * b[0];
#pragma unroll
  for (int i = 1; i < kVectorSize; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// x - mean, except that the padding after the row stays 0.
template <class T>
FLASH_EXT_DEVICE Vector center(const Vector& x, float mean, const Row<T>& row, int column) {
  return make_vector([&](int i) { return x[i] - (row.holds(column, i) ? mean : 0.0f); });
}

// The sum is normalized as it is stored, so that backward and an unfused model see the same values.
template <class T>
FLASH_EXT_DEVICE Vector add_residual(const Vector& x, const Row<T>& row, const RawVector<T>& raw) {
  const Vector residual = row.unpack(raw);
  return row.rounded(make_vector([&](int i) { return x[i] + residual[i]; }));
}

FLASH_EXT_DEVICE Vector weighted(const Vector& values, const Vector& weight, float weight_offset) {
  return make_vector([&](int i) { return values[i] * (weight[i] + weight_offset); });
}

// From a row's sums of c * c, g * c and g, where c = x - mean.
FLASH_EXT_DEVICE RowStatistics statistics_of(const NormProblem& problem, float mean, float sum_cc,
                                             float sum_gc = 0.0f, float sum_g = 0.0f) {
  const float per_element = __fdividef(1.0f, problem.space.width);
  const float rstd = rsqrtf(sum_cc * per_element + problem.eps);
  return {mean, rstd, problem.centered ? sum_g * per_element : 0.0f, sum_gc * rstd * per_element};
}

// In bf16 and fp32, a finite row's sum of squares can overflow, which leaves an rstd of 0. That of the row
// times kShrink cannot.
constexpr float kShrink = 0x1p-80f;

FLASH_EXT_DEVICE float rstd_from_shrunk(const NormProblem& p, float shrunk_cc) {
  return rsqrtf(shrunk_cc * __fdividef(1.0f, p.space.width) + p.eps * kShrink * kShrink) * kShrink;
}

// An overflow is rare, so each thread measures that row again in fp64, alone, which needs no barrier.
template <class T>
FLASH_EXT_DEVICE void repair_overflow(RowStatistics& statistics, const NormProblem& p, const Rows* residual,
                                      const Rows* dout, uint32_t row) {
  if (std::is_same_v<T, __half> || statistics.rstd != 0.0f) return;
  const RowIndex index = p.space.locate(row);
  double sum_cc = 0.0, sum_gc = 0.0;
#pragma unroll 1
  for (int column = 0; column < p.space.width; ++column) {
    const auto element = [&](const Rows& rows) {
      const DType dtype = kTypeVaries<T> ? rows.dtype : kDTypeOf<T>;
      return rows.data != nullptr ? load_element(rows.start(index), column, dtype) : 0.0f;
    };
    float c = element(p.x) - statistics.mean;
    if (residual != nullptr) c = Row<T>(*residual, index, 0).rounded(Vector{c + element(*residual)})[0];
    if (isinf(c)) return;
    sum_cc += double{c} * c;
    if (dout != nullptr) sum_gc += double{c} * (element(*dout) * (element(p.weight) + p.weight_offset));
  }
  statistics.rstd = rstd_from_shrunk(p, sum_cc * kShrink * kShrink);
  statistics.mean_gn = sum_gc * statistics.rstd * __fdividef(1.0f, p.space.width);
}

}  // namespace flash_ext
