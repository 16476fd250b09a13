// Hides scores. They are replaced and not added to, so that a NaN in a hidden key goes too.
#pragma once

#include <cmath>

#include "attention/tile/score_tile.cuh"

namespace flash_ext::attention {

// Applies the band and the key ranges. Most tiles lie inside both, and pay for two comparisons.
template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void mask_by_ranges(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile) {
  const bool crosses_end = tile.col + kWidth > tile.clear.end, crosses_begin = tile.col < tile.clear.begin;
  if (!crosses_end && !crosses_begin) return;

  const Block& block = tile.block;
  const KeyRanges& key_ranges = tile.options.key_ranges;
  const FragmentCoords coords = tile.coords();
  Range seen[kHeight / 8];  // counted from this thread's first column
#pragma unroll
  for (int r = 0; r < scores.kRows; ++r) {
    Range range = block.band.seen_by(coords.row(r));
    if constexpr (ScoreTile::kRowsAreQueries) {
      if (key_ranges.data != nullptr) range = range & key_ranges.of(block.row_origin, tile.real_row(r));
    } else if (coords.row(r) != tile.real_row(r)) {
      range.end = 0;  // A key of padding scores 0, which may be far above every real one.
    }
    seen[r] = {range.begin - coords.first_col, range.end - coords.first_col};
  }

  if (crosses_end) {
    scores.for_each([&](float& score, int r, int c) {
      if (coords.col_step(c) >= seen[r].end) score = -INFINITY;
    });
  }
  if (crosses_begin) {
    scores.for_each([&](float& score, int r, int c) {
      if (coords.col_step(c) < seen[r].begin) score = -INFINITY;
    });
  }
  if (!ScoreTile::kRowsAreQueries && key_ranges.data != nullptr) {
    const Range* const of_query = key_ranges.data + block.col_origin * key_ranges.batch_stride;
    scores.for_each([&](float& score, int r, int c) {
      const Range keys = of_query[tile.real_col(c)];
      if ((coords.row(r) < keys.begin) | (coords.row(r) >= keys.end)) score = -INFINITY;
    });
  }
}

template <class Scores, class ScoreTile>
FLASH_EXT_DEVICE void mask_by_entries(Scores& scores, const ScoreTile& tile) {
  if (!tile.masked) return;
  tile.template with_entries<uint8_t>(scores, tile.options.mask, [](float& score, uint8_t visible) {
    if (!visible) score = -INFINITY;
  });
}

}  // namespace flash_ext::attention
