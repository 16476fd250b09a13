// What the general tier does to scores before the softmax: softcap, then ALiBi and bias, then the masks.
#pragma once

#include "attention/tile/bias.cuh"
#include "attention/tile/mask.cuh"
#include "attention/tile/softcap.cuh"

namespace flash_ext::attention {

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
