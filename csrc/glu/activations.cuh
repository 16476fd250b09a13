// The activations and their derivatives. Each is x * cdf(x), and the lower tail of cdf is computed directly
// (never as 1 minus the upper), so results keep their relative accuracy down to the subnormal numbers.
#pragma once

#include "common/element.cuh"

namespace flash_ext {

struct Activated {
  float value, derivative;
};

constexpr float kLog2E = 1.44269504f;

// x * sigmoid(z), given z(x) and x * dz/dx.
FLASH_EXT_DEVICE Activated sigmoid_gate(float x, float z, float x_times_slope) {
  const float decay = exp2f(-kLog2E * fabsf(z));
  const float upper = fast_reciprocal(1.0f + decay), lower = decay * upper;
  const float cdf = z < 0.0f ? lower : upper;
  return {x * cdf, cdf + x_times_slope * lower * upper};
}

struct Silu {
  static FLASH_EXT_DEVICE Activated at(float x) { return sigmoid_gate(x, x, x); }
};

struct GeluTanh {
  static FLASH_EXT_DEVICE Activated at(float x) {
    constexpr float kLinear = 1.59576912f;  // 2 * sqrt(2 / pi)
    constexpr float kCubic = 0.044715f * kLinear;
    // The gate is fully open or shut long before 16, and a finite slope avoids inf * 0.
    const float bounded = fminf(fmaxf(x, -16.0f), 16.0f), square = bounded * bounded;
    return sigmoid_gate(x, x * (kLinear + kCubic * square), bounded * (kLinear + 3.0f * kCubic * square));
  }
};

struct Gelu {
  static FLASH_EXT_DEVICE Activated at(float x) {
    constexpr float kDensityAtZero = 0.39894228f;
    // The normal tail over exp(-x^2 / 2), as a polynomial in t: a minimax fit for |x| up to 15, with a
    // relative error of 4e-7 in fp32. erfcf takes twice the instructions, which would bound the kernel.
    constexpr float kTail[] = {0.0353797004f, -0.136026546f, 0.140760764f, -0.00491192006f,
                               0.105618015f,  0.109603621f,  0.124914922f, 0.124661557f};
    const float t = fast_reciprocal(1.0f + 0.3125f * fabsf(x));
    float polynomial = kTail[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) polynomial = fmaf(polynomial, t, kTail[i]);
    const float bell = exp2f(-0.5f * kLog2E * x * x), tail = polynomial * t * bell;
    const float cdf = x < 0.0f ? tail : 1.0f - tail;
    return {x * cdf, cdf + kDensityAtZero * x * bell};
  }
};

}  // namespace flash_ext
