// The arithmetic of format version 1. Stored bytes depend on every rounding here, so each operation is
// spelled out and none may be fused or approximated.
#pragma once

#include <cfloat>

#include "common/vector.cuh"

namespace flash_ext {

constexpr int kCodeBits = 4;
constexpr float kSymmetricZeroCode = 8.0f, kLargestCode = 15.0f;

// Adding 2^23 + 2^22 to a small float rounds it to an integer, ties to even, in the low bits. That is several
// times as fast as the conversion instructions.
constexpr float kIntegerMagic = 12582912.0f;

// Above this scale a group's range may overflow fp32, so its values are halved while they are worked on.
constexpr float kHugeScale = 0x1p120f;

FLASH_EXT_DEVICE float largest_finite(DType dtype) {
  return dtype == DType::kFloat16 ? 65504.0f : dtype == DType::kBFloat16 ? 0x1.fep127f : FLT_MAX;
}

struct GroupCoding {
  float scale, offset;  // as stored; NaN for a group that is not finite
  float zero_code;      // the code of a value equal to the offset
};

// Widens {-minimum, maximum}. A NaN or an infinity makes the maximum +inf.
FLASH_EXT_DEVICE void widen_bounds(Floats<2>& bounds, float low, float high) {
  const bool finite = low >= -FLT_MAX && high <= FLT_MAX;
  bounds = {fmaxf(bounds[0], -low), finite ? fmaxf(bounds[1], high) : INFINITY};
}

// A scale of a few subnormal units may round so far down that `steps` of it miss the group's extent by over
// half a step. Then it is rounded up. From 16 units on, that cannot happen.
FLASH_EXT_DEVICE float reaching_scale(float scale, float extent, float steps, DType dtype) {
  const float unit = dtype == DType::kFloat16 ? 0x1p-24f : dtype == DType::kBFloat16 ? 0x1p-133f : 0x1p-149f;
  if (scale >= 16.0f * unit) return scale;
  const float rounded = __fmul_rn(rintf(__fdiv_rn(scale, unit)), unit);
  return 2.0f * extent > (2.0f * steps + 1.0f) * rounded ? rounded + unit : rounded;
}

// `high` is +inf when the group holds a NaN or an infinity. The scale still has to be rounded to `dtype`.
FLASH_EXT_DEVICE GroupCoding coding_for(float low, float high, bool symmetric, DType dtype) {
  const float zero_code = symmetric ? kSymmetricZeroCode : 0.0f;
  if (high > FLT_MAX) return {NAN, NAN, zero_code};
  if (symmetric) {
    constexpr float kSteps = kLargestCode - kSymmetricZeroCode;
    const float extent = fmaxf(fabsf(low), fabsf(high));
    return {reaching_scale(__fdiv_rn(extent, kSteps), extent, kSteps, dtype), 0.0f, zero_code};
  }
  low = __fadd_rn(low, 0.0f), high = __fadd_rn(high, 0.0f);  // -0 becomes 0, whichever came first.
  const float extent = __fsub_rn(high, low), shrink = extent > FLT_MAX ? 0.5f : 1.0f;
  const float scale = __fdiv_rn(__fsub_rn(high * shrink, low * shrink), kLargestCode * shrink);
  return {reaching_scale(scale, extent, kLargestCode, dtype), low, zero_code};
}

// A NaN gets the bits that PyTorch gives it on a CPU, which the GPU's conversions would not keep.
FLASH_EXT_DEVICE void store_parameter(void* array, uint32_t group, DType dtype, float value) {
  if (value == value) {
    store_element(array, group, dtype, value);
  } else if (dtype == DType::kFloat32) {
    static_cast<uint32_t*>(array)[group] = 0x7fc00000u;
  } else {
    static_cast<uint16_t*>(array)[group] = dtype == DType::kFloat16 ? 0x7e00 : 0x7fc0;
  }
}

// For steps that lie within the codes' range. Any others spoil their own code and the later ones.
FLASH_EXT_DEVICE uint32_t round_to_word(const Vector& steps, float zero_code) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const uint32_t bits = __float_as_uint(__fadd_rn(steps[i], kIntegerMagic + zero_code));
    word += (bits - __float_as_uint(kIntegerMagic)) << (kCodeBits * i);
  }
  return word;
}

// A value's code less the zero code, before it is rounded.
FLASH_EXT_DEVICE float steps_to(float value, const GroupCoding& coding) {
  const float shrink = coding.scale > kHugeScale ? 0.5f : 1.0f;
  const float distance = __fsub_rn(__fmul_rn(value, shrink), __fmul_rn(coding.offset, shrink));
  const float quotient = coding.scale > 0.0f ? __fdiv_rn(distance, coding.scale * shrink) : 0.0f;
  return fminf(fmaxf(quotient, -coding.zero_code), kLargestCode - coding.zero_code);
}

FLASH_EXT_DEVICE uint32_t encode(const Vector& values, const GroupCoding& coding) {
  return round_to_word(make_vector([&](int i) { return steps_to(values[i], coding); }), coding.zero_code);
}

// Far from fp32's underflow and overflow, and stored with all the precision of its type.
FLASH_EXT_DEVICE bool is_ordinary(float scale, DType dtype) {
  return scale >= (dtype == DType::kFloat16 ? 0x1p-14f : 0x1p-60f) && scale <= 0x1p60f;
}

// The same word as `encode` in a third of the instructions. With an ordinary scale no code is out of range,
// and one correction of the product with `inverse`, the rounded 1 / scale, gives the rounded quotient.
FLASH_EXT_DEVICE uint32_t encode_ordinary(const Vector& values, const GroupCoding& coding, float inverse) {
  const Vector steps = make_vector([&](int i) {
    const float distance = __fsub_rn(values[i], coding.offset), estimate = __fmul_rn(distance, inverse);
    return fmaf(fmaf(-estimate, coding.scale, distance), inverse, estimate);
  });
  return round_to_word(steps, coding.zero_code);
}

// The values of a word's codes, saturated at +-limit. `Scale` is the type that the scale was stored in.
template <class Scale>
FLASH_EXT_DEVICE Vector decode(uint32_t word, const GroupCoding& coding, float limit) {
  const uint32_t code_bytes[2] = {word & 0x0f0f0f0fu, word >> kCodeBits & 0x0f0f0f0fu};
  const Vector steps = make_vector([&](int i) {
    const uint32_t bits = __byte_perm(code_bytes[i % 2], __float_as_uint(kIntegerMagic), 0x7650 + i / 2);
    return __uint_as_float(bits) - (kIntegerMagic + coding.zero_code);
  });
  const float scale = coding.scale, offset = coding.offset;
  if (16.0f * fabsf(scale) + fabsf(offset) < fminf(limit, kHugeScale)) {
    // The product with a 16-bit scale is exact, so there fusing changes nothing.
    return make_vector([&](int i) {
      return sizeof(Scale) == 2 ? fmaf(steps[i], scale, offset)
                                : __fadd_rn(__fmul_rn(steps[i], scale), offset);
    });
  }
  const bool huge = fabsf(scale) > kHugeScale;
  const float shrink = huge ? 0.5f : 1.0f, grow = huge ? 2.0f : 1.0f;
  return make_vector([&](int i) {
    const float value = __fadd_rn(__fmul_rn(steps[i], scale * shrink), __fmul_rn(offset, shrink)) * grow;
    return fabsf(value) > limit ? copysignf(limit, value) : value;
  });
}

}  // namespace flash_ext
