// What the general tier does to scores before the softmax: softcap, then ALiBi and bias, then the masks.
#pragma once

#include "attention/tile/bias.cuh"
#include "attention/tile/mask.cuh"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

// Scores become tanh(score * factor). The hardware's tanh has 11 bits, too few for a logit of 30.
template <class Scores>
FLASH_EXT_DEVICE void cap_scores(Scores& scores, float factor) {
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
}

// It first multiplies the scores by `factor`.
template <class Scores, class ScoreTile>
FLASH_EXT_DEVICE void add_alibi(Scores& scores, const ScoreTile& tile, float factor) {
  const FragmentCoords coords = tile.coords();
  float slopes[Scores::kRows], first_distances[Scores::kRows];
  scores.for_each([&](float& score, int r, int c) {
    if (c == 0) {
      // Transposing the matrix only changes the sign of this distance.
      const AlibiRow row = tile.alibi_of(r);
      slopes[r] = row.slope, first_distances[r] = static_cast<float>(row.diagonal - coords.first_col);
    }
    score = fmaf(-slopes[r], fabsf(first_distances[r] - coords.col_step(c)), score * factor);
  });
}

// The steps after the cap.
template <class Scores, class ScoreTile, class BiasSource = BiasInMemory>
FLASH_EXT_DEVICE void add_and_mask(Scores& scores, const ScoreTile& tile, const BiasSource& bias = {}) {
  const Options& options = tile.options;
  const bool has_alibi = options.slopes.data != nullptr;
  if (has_alibi) add_alibi(scores, tile, options.to_logits);
  if (options.bias.data != nullptr) bias.add_to(scores, tile, has_alibi ? 1.f : options.to_logits);
  apply_masks(scores, tile);
}

// Leaves scores that need only Params::scale to be logits.
template <Tier kTier, class Scores, class ScoreTile, class BiasSource = BiasInMemory>
FLASH_EXT_DEVICE void apply_options(Scores& scores, const ScoreTile& tile, const BiasSource& bias = {}) {
  if constexpr (kTier == Tier::kPlain) {
    apply_masks(scores, tile);
  } else {
    if (tile.options.cap_factor != 0.f) cap_scores(scores, tile.options.cap_factor);
    add_and_mask(scores, tile, bias);
  }
}

}  // namespace flash_ext::attention
