// Chooses a symmetric group's scale. Errors are counted in whole ticks, so that their sum is exact in any
// order and the choice is the reference's.
#pragma once

#include "common/reduce.cuh"
#include "int4/format.cuh"

namespace flash_ext {

constexpr float kTicksPerStep = 256.0f;
constexpr float kSmallestSearchedScale = 0x1p-100f;  // Far below it, fp32 cannot hold a unit's ticks.
constexpr int kStretches = 16;

// A step is a byte's worth of ticks, so the lowest byte is the distance from the nearest code.
FLASH_EXT_DEVICE uint32_t squared_miss(float value, float ticks_per_unit) {
  const int miss =
      static_cast<int8_t>(__float_as_uint(__fadd_rn(__fmul_rn(value, ticks_per_unit), kIntegerMagic)));
  return miss * miss;
}

// Over a team of up to 512 threads, in digits whose sums fp32 holds exactly.
FLASH_EXT_DEVICE double exact_sum(TeamReducer& team, uint64_t value) {
  const auto digit = [&](int place) {
    return static_cast<float>(static_cast<uint32_t>(value >> 15 * place) & 0x7fff);
  };
  const Floats<3> sums = team.reduce<Sum>(Floats<3>{digit(0), digit(1), digit(2)});
  return sums[0] + 0x1p15 * sums[1] + 0x1p30 * sums[2];
}

// The best of `plain` and of the candidates that leave every value within half a step of a code. All threads
// call `misses_of_group` equally often, so it may hold a barrier.
template <class AsStored, class MissesOfGroup>
FLASH_EXT_DEVICE float scale_of_least_error(float plain, float low, float high, AsStored as_stored,
                                            MissesOfGroup misses_of_group) {
  const float to_the_end_codes = fmaxf(__fdiv_rn(high, 7.0f), __fdiv_rn(low, -8.0f));
  const float tightest = fmaxf(__fdiv_rn(high, 7.5f), __fdiv_rn(low, -8.5f));
  float best = plain;
  double least_error = 0.0;
#pragma unroll 1
  for (int i = -2; i < kStretches; ++i) {
    const bool is_plain = i == -2;
    const float stretched = __fmul_rn(tightest, 1.0f + (1 + 3 * i) / 256.0f);
    const float scale = is_plain ? plain : as_stored(i == -1 ? to_the_end_codes : stretched);
    const double misses = misses_of_group(__fmul_rn(__frcp_rn(scale), kTicksPerStep));
    const double error = __dmul_rn(misses, __dmul_rn(scale, scale));
    const bool reaches = high < __fmul_rn(7.5f, scale) && low > __fmul_rn(-8.5f, scale);
    if (is_plain || (reaches && error < least_error)) best = scale, least_error = error;
  }
  return plain >= kSmallestSearchedScale ? best : plain;
}

}  // namespace flash_ext
