// Hides scores. They are replaced and not added to, so that a NaN in a hidden key goes too.
#pragma once

#include <cmath>
#include <type_traits>

#include "attention/tile/score_tile.cuh"

namespace flash_ext::attention {

// Applies the band and the key ranges.
template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void mask_by_ranges(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile,
                                     bool crosses_begin, bool crosses_end, float hidden) {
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
      if (coords.col_step(c) >= seen[r].end) score = hidden;
    });
  }
  if (crosses_begin) {
    scores.for_each([&](float& score, int r, int c) {
      if (coords.col_step(c) < seen[r].begin) score = hidden;
    });
  }
  if (!ScoreTile::kRowsAreQueries && key_ranges.data != nullptr) {
    const Range* const of_query = key_ranges.data + block.col_origin * key_ranges.batch_stride;
    scores.for_each([&](float& score, int r, int c) {
      const Range keys = of_query[tile.real_col(c)];
      if ((coords.row(r) < keys.begin) | (coords.row(r) >= keys.end)) score = hidden;
    });
  }
}

// These two clear the bits of this thread's hidden columns, in a word for each of its rows.
template <int kWidth, int kRows, class ScoreTile>
FLASH_EXT_DEVICE void hide_entries(uint32_t (&visible)[kRows], const ScoreTile& tile) {
  constexpr int kBytes = mask_word_bytes(kWidth);
  using Word = std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  const MaskBits& bits = tile.mask.bits;
  if (bits.data != nullptr) {
    const auto words_of = [&](int head) {
      return opaque(reinterpret_cast<const Word*>(bits.data) +
                    bits.first_word(tile.block.sequence, head, tile.col / kWidth));
    };
    const Word* const words = words_of(tile.head_of(0));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Word* const own = r == 0 || tile.pairing.shift == 0 ? words : words_of(tile.head_of(r));
      visible[r] &= own[bits.word_of(tile.row(r), threadIdx.x)];
    }
  } else {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (*tile.template row_of<uint8_t>(tile.options.mask, r) == 0) visible[r] = 0;
    }
  }
}

template <int kWidth, int kRows, class ScoreTile>
FLASH_EXT_DEVICE void hide_blocks(uint32_t (&visible)[kRows], const ScoreTile& tile) {
  constexpr int kRun = BlockMask::kRun;
  // Of each byte this thread has two bits, which one product gathers in the highest.
  const auto own_bits = [&](uint32_t word) {
    return (word >> threadIdx.x % 4 * 2 & 0x03030303u) * 0x01041040u >> 24;
  };
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll 1  // There are no registers for more.
    for (int step = -(tile.col % kRun); step < kWidth; step += kRun) {
      const uint64_t hidden = ~tile.options.block_mask.template run_at<ScoreTile::kRowsAreQueries>(
          tile.block.sequence, tile.head_of(r), tile.real_row(r),
          min_of(tile.col + step, tile.block.band.cols - 1));
      const uint32_t own = own_bits(hidden) | own_bits(hidden >> 32) << 8;
      visible[r] &= ~(step < 0 ? own >> -step / 4 : own << step / 4);
    }
  }
}

template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void mask_by_bits(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile, float hidden) {
  static_assert(kWidth <= 128, "a thread's columns must fit a word");
  uint32_t visible[kHeight / 8];
#pragma unroll
  for (uint32_t& word : visible) word = ~0u;
  if (tile.masked & Tile::kByBlocks) hide_blocks<kWidth>(visible, tile);
  if (tile.masked & Tile::kByEntries) hide_entries<kWidth>(visible, tile);
  scores.for_each([&](float& score, int r, int c) {
    if ((visible[r] >> c & 1) == 0) score = hidden;
  });
}

// Most tiles lie inside every mask, and pay for one branch.
template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void apply_masks(Fragment<kHeight, kWidth>& scores, const ScoreTile& tile,
                                  float hidden = -INFINITY) {
  const bool crosses_end = tile.col + kWidth > tile.clear.end, crosses_begin = tile.col < tile.clear.begin;
  if (!(crosses_end | crosses_begin | tile.masked)) return;
  if (tile.masked) mask_by_bits(scores, tile, hidden);
  if (crosses_end || crosses_begin) mask_by_ranges(scores, tile, crosses_begin, crosses_end, hidden);
}

}  // namespace flash_ext::attention
