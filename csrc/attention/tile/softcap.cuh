// Scores become tanh(score * factor).
#pragma once

#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

// It is promised to 11 bits, too few for a logit of 30. Hopper's has 16, to which the tests hold it. Other
// GPUs do without.
FLASH_EXT_DEVICE float hardware_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Scores>
FLASH_EXT_DEVICE void cap_scores(Scores& scores, float factor) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  scores.for_each([&](float& x, int, int) { x = hardware_tanh(x * factor); });
#else
  float largest = 0.f;
  scores.for_each([&](float& x, int, int) {
    x *= factor;
    largest = fmaxf(largest, fabsf(x));
  });
  if (__any_sync(kWholeWarp, largest > 0.5f)) {
    scores.for_each(
        [](float& x, int, int) { x = 1.f - 2.f * fast_reciprocal(1.f + fast_exp2(2.f / kLn2 * x)); });
  } else {
    // A minimax fit, within a rounding of fp32. It keeps small logits exact under a cap far above them.
    scores.for_each([](float& x, int, int) {
      const float u = x * x;
      x = fmaf(x * u, fmaf(fmaf(fmaf(0.01725542f, u, -0.05305229f), u, 0.13325979f), u, -0.3333315f), x);
    });
  }
#endif
}

// The same for forward's plain kernel, which the unit that makes tanh and the exponentials would hold back. A
// quarter of the scores take a series instead, as accurate as that unit, unless they lie too far out.
template <class Scores>
FLASH_EXT_DEVICE void cap_scores_on_both_units(Scores& scores, float factor) {
  constexpr float kReach = 0.35f;
  constexpr int kEvery = 4;
  float arguments[Scores::kRows][ceil_div(int{Scores::kCols}, kEvery)], largest = 0.f;
  scores.for_each([&](float& score, int r, int c) {
    const float x = score * factor, u = x * x;
    if (c % kEvery == 0) {
      arguments[r][c / kEvery] = x, largest = fmaxf(largest, u);
      score = x * fmaf(fmaf(0.12404672f, u, -0.33294815f), u, 1.f);
    } else {
      score = hardware_tanh(x);
    }
  });
  if (__builtin_expect(!__any_sync(kWholeWarp, largest > kReach * kReach), true)) return;
  scores.for_each([&](float& score, int r, int c) {
    const float x = arguments[r][c / kEvery];
    if (c % kEvery == 0 && x * x > kReach * kReach) score = hardware_tanh(x);
  });
}

}  // namespace flash_ext::attention
