// Hides the scores that lie outside the band.
#pragma once

#include <cmath>

#include "attention/model/band.h"
#include "attention/tile/fragment.cuh"

namespace flash_ext::attention {

// `clear` is what every row of the warp sees. Most tiles lie inside it, and pay for two comparisons.
// Scores are replaced and not added to, so that a NaN in a hidden key goes too.
template <int kHeight, int kWidth>
FLASH_EXT_DEVICE void mask_scores(Fragment<kHeight, kWidth>& scores, const Band& band, Range clear,
                                  int warp_row, int tile_col) {
  if (tile_col + kWidth > clear.end) {
    const auto coords = FragmentCoords::of_warp(warp_row, tile_col);
    scores.for_each([&](float& score, int r, int c) {
      if (coords.col_step(c) >= band.seen_by(coords.row(r)).end - coords.first_col) score = -INFINITY;
    });
  }
  if (tile_col < clear.begin) {
    const auto coords = FragmentCoords::of_warp(warp_row, tile_col);
    scores.for_each([&](float& score, int r, int c) {
      if (coords.col_step(c) < band.seen_by(coords.row(r)).begin - coords.first_col) score = -INFINITY;
    });
  }
}

}  // namespace flash_ext::attention
