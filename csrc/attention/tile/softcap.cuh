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

}  // namespace flash_ext::attention
