// Hides scores. They are replaced and not added to, so that a NaN in a hidden key goes too.
#pragma once

#include <cmath>
#include <type_traits>

#include "attention/tile/score_tile.cuh"

namespace flash_ext::attention {

// Applies the band and the key ranges.
template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void mask_by_ranges(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile,
                                     bool crosses_begin, bool crosses_end) {
  const Block& block = tile.block;
  const KeyRanges& key_ranges = tile.options.key_ranges;
  const FragmentCoords coords = tile.coords();
  Range seen[kHeight / 8];  // counted from this thread's first column
#pragma unroll
  for (int r = 0; r < scores.kRows; ++r) {
    seen[r] = block.band.seen_by(tile.row(r));
    // A key of padding scores 0, which may be far above every real one.
    if (!ScoreTile::kRowsAreQueries && coords.row(r) != tile.real_row(r)) seen[r].end = 0;
  }
  if (ScoreTile::kRowsAreQueries && key_ranges.data != nullptr) {
    const KeyRanges own{opaque(key_ranges.data + block.row_origin * key_ranges.batch_stride), 0};
#pragma unroll
    for (int r = 0; r < scores.kRows; ++r) seen[r] = seen[r] & own.at(tile.real_row(r));
  }
#pragma unroll
  for (Range& range : seen) range = {range.begin - coords.first_col, range.end - coords.first_col};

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

template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void mask_by_bits(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile) {
  static_assert(kWidth <= 128, "a thread's columns must fit a word");
  constexpr int kBytes = mask_word_bytes(kWidth);
  using Word = std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  const MaskTable& table = tile.mask;
  uint32_t visible[kHeight / 8];
  if (table.varies_along_cols) {
    const auto words_of = [&](int head) {
      return opaque(reinterpret_cast<const Word*>(table.bits) +
                    table.first_word(tile.block.sequence, head, tile.col / kWidth));
    };
    const Word* const words = words_of(tile.head_of(0));
#pragma unroll
    for (int r = 0; r < scores.kRows; ++r) {
      const Word* const own = r == 0 || tile.pairing.shift == 0 ? words : words_of(tile.head_of(r));
      visible[r] = own[table.word_of(tile.row(r), threadIdx.x)];
    }
  } else {
#pragma unroll
    for (int r = 0; r < scores.kRows; ++r) {
      visible[r] = *tile.template row_of<uint8_t>(tile.options.mask, r) != 0 ? ~0u : 0u;
    }
  }
  scores.for_each([&](float& score, int r, int c) {
    if ((visible[r] >> c & 1) == 0) score = -INFINITY;
  });
}

// Most tiles lie inside every mask, and pay for one branch.
template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void apply_masks(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile) {
  const bool crosses_end = tile.col + kWidth > tile.clear.end, crosses_begin = tile.col < tile.clear.begin;
  if (!(crosses_end | crosses_begin | tile.masked)) return;
  if (tile.masked) mask_by_bits(scores, tile);
  if (crosses_end || crosses_begin) mask_by_ranges(scores, tile, crosses_begin, crosses_end);
}

}  // namespace flash_ext::attention
