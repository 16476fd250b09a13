// A softcap for forward's plain kernel, which the unit that makes both tanh and the exponentials would hold
// back. A quarter of the scores take a series instead, as accurate as that unit, unless they lie too far out.
#pragma once

#include "attention/sm90/wgmma.cuh"
#include "attention/tile/softcap.cuh"

namespace flash_ext::attention::sm90 {

template <int kCols>
FLASH_EXT_DEVICE void cap_on_both_units(Accumulator<kCols>& scores, float factor) {
  constexpr float kReach = 0.35f;
  constexpr int kEvery = 4;
  const auto series = [](float x) { return x * fmaf(fmaf(0.12404672f, x * x, -0.33294815f), x * x, 1.f); };
  float largest = 0.f;
  scores.for_each(
      [&](float& score, int, int c) { largest = c % kEvery == 0 ? fmaxf(largest, fabsf(score)) : largest; });
  // A score gets the same bits in both branches, whatever its neighbours are.
  if (__builtin_expect(__any_sync(kWholeWarp, largest * factor > kReach), false)) {
    scores.for_each([&](float& score, int, int c) {
      const float x = score * factor, by_hardware = hardware_tanh(x);
      score = c % kEvery == 0 && fabsf(x) <= kReach ? series(x) : by_hardware;
    });
  } else {
    scores.for_each([&](float& score, int, int c) {
      score = c % kEvery == 0 ? series(score * factor) : hardware_tanh(score * factor);
    });
  }
}

}  // namespace flash_ext::attention::sm90
